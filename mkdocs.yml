site_name: Opwright
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
hooks: [docs/repository_links.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
nav:
  - index.md
  - Ops:
      - tutorial.md
      - language.md
      - recurrences.md
      - attention.md
      - state.md
      - updates.md
      - pytorch.md
      - library.md
  - Devices:
      - cuda.md
      - opencl.md
      - device.md
      - operators.md
      - kernels.md
      - registering.md
  - Models:
      - compile.md
      - sparse.md
      - distributed.md
      - graph.md
      - graph-large-models.md
  - Reference:
      - api.md
      - command-line.md
      - settings.md
      - coming-from.md
      - limits.md
      - performance.md
      - architecture.md
      - contributing.md

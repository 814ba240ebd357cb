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
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - Ops:
      - tutorial.md
      - language.md
      - state.md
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
      - coming-from.md
      - limits.md
      - performance.md
      - architecture.md

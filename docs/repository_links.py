"""A hook for MkDocs. The pages link as they would in a clone, so the site needs the README and the files linked to."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"\[([^]]*)\]\(\.\./([^)#]+)\)")


def on_files(files: Files, config: Any) -> Files:
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    home = re.sub(r"\]\((?!\w+:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    pages = "".join(page.content_string for page in files.documentation_pages())
    for path in sorted({path for _, path in _LINK.findall(pages) if (_ROOT / path).is_file()}):
        files.append(File.generated(config, f"repository/{path}.txt", abs_src_path=str(_ROOT / path)))
    return files


def on_page_markdown(markdown: str, **context: Any) -> str:
    """A folder has no page, so a link to one becomes its text."""
    return _LINK.sub(lambda m: m[1] if (_ROOT / m[2]).is_dir() else f"[{m[1]}](repository/{m[2]}.txt)", markdown)

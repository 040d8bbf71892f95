"""MkDocs hooks: the pages that lie outside docs/, and the links to them."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
# A file's path in the repository, and its page.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
    "data/README.md": "demo-data.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, page in OUTSIDE.items():
        text = (ROOT / path).read_text(encoding="utf-8")
        text = text if path.endswith(".md") else f"# Licence\n\n```text\n{text}\n```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    path = next((path for path, own in OUTSIDE.items() if own == name), f"docs/{name}")
    return relinked(markdown, path)


def relinked(markdown: str, path: str) -> str:
    """Turn the links of the file at `path`, which work in the repository, into the site's."""

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        return OUTSIDE.get(target) or posixpath.relpath(target, "docs")

    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", on_site, markdown)

"""Gathers the site's pages in build/docs: those of docs/, the README and its neighbours, the
examples, and a page of docstrings for each public module.

Links are written for the plain files, and are pointed at the site's pages here.
"""

import os
import re
import shutil
from pathlib import Path

import griffe

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = CHECKOUT / "build" / "docs"
RENAMED = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "examples": "examples/index.md",
}
LINK = re.compile(r'(\]\(|<img src=")(?!\w+:)([^)#"\s]+)')


class DoctestExamples(griffe.Extension):
    """Griffe shows `>>>` lines as code only under the heading "Examples". See mkdocs.yml."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def page_of(path):
    name = path.resolve().relative_to(CHECKOUT).as_posix()
    return PAGES / RENAMED.get(name, re.sub(r"\.py$", ".md", name.removeprefix("docs/")))


def relinked(path):
    def relink(match):
        return match[1] + os.path.relpath(page_of(path.parent / match[2]), page_of(path).parent)

    text = path.read_text()
    if path.name == "reference.md":
        text = re.sub(r"`sl\.(\w+)`", r"[`sl.\1`][shardloader.\1]", text)
    # Odd parts are fenced code, in which `](` is no link.
    parts = re.split(r"(?ms)(^```.*?^```)", text)
    return "".join(part if n % 2 else LINK.sub(relink, part) for n, part in enumerate(parts))


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(CHECKOUT / "docs", PAGES)
    for path in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]:
        page_of(path).write_text(relinked(path))

    (PAGES / "examples").mkdir()
    listing = "# Examples\n\nEach is a whole program, in the folder `examples/`.\n\n"
    for path in sorted(CHECKOUT.glob("examples/*.py")):
        page_of(path).write_text(f"# {path.name}\n\n````py\n{path.read_text()}````\n")
        listing += f"- [{path.name}]({path.stem}.md)\n"
    page_of(CHECKOUT / "examples").write_text(listing)

    # The navigation says which modules are public, and each one's `__all__` which names.
    (PAGES / "api").mkdir()
    for module in re.findall(r"api/([\w.]+)\.md", (CHECKOUT / "mkdocs.yml").read_text()):
        (PAGES / "api" / f"{module}.md").write_text(f"::: {module}\n")


if __name__ == "__main__":
    main()

"""MkDocs hooks that add to the site what lies outside docs/: the README and its neighbours, the
examples, and a page of docstrings for each public module.

Links are written for the plain files, and are pointed at the site's pages here.
"""

import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

CHECKOUT = Path(__file__).resolve().parents[1]
PAGE_OF = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "examples": "examples/index.md",
}
PATH_OF = {page: path for path, page in PAGE_OF.items()}
LINK = re.compile(r'(\]\(|<img src=")(?!\w+:)([^)#"\s]+)')


class DoctestExamples(griffe.Extension):
    """Griffe shows `>>>` lines as code only under the heading "Examples"."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def on_files(files, config):
    pages = {page: (CHECKOUT / path).read_text() for path, page in PAGE_OF.items() if "." in path}
    listing = ["# Examples\n\nEach is a whole program, in the folder `examples/`.\n"]
    for path in sorted(CHECKOUT.glob("examples/*.py")):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n````py\n{path.read_text()}````\n"
        listing.append(f"- [{path.name}]({path.name})")
    pages["examples/index.md"] = "\n".join(listing)
    # The navigation says which modules are public, and each one's `__all__` which names.
    for module in re.findall(r"api/([\w.]+)\.md", str(config.nav)):
        pages[f"api/{module}.md"] = f"::: {module}\n"
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    if here.startswith("examples/") and here != "examples/index.md":
        return markdown
    in_checkout = here if here.startswith("examples/") else PATH_OF.get(here, f"docs/{here}")

    def relink(match):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(in_checkout), match[2]))
        if path.startswith("examples/"):
            path = path.removesuffix(".py") + ".md"
        target = PAGE_OF.get(path, path.removeprefix("docs/"))
        return match[1] + posixpath.relpath(target, posixpath.dirname(here) or ".")

    if here == "reference.md":
        markdown = re.sub(r"`sl\.(\w+)`", r"[`sl.\1`][shardloader.\1]", markdown)
    # Odd parts are fenced code, in which `](` is no link.
    parts = re.split(r"(?ms)(^```.*?^```)", markdown)
    return "".join(part if n % 2 else LINK.sub(relink, part) for n, part in enumerate(parts))

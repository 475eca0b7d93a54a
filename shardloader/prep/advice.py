"""The flags that prep's errors advise, in a form that can be pasted."""

import re
import shlex
from collections.abc import Iterable

from shardloader.wording import option


def flag(keyword: str, value: str | int | bool) -> str:
    """The flag that sets this keyword of `prepare`."""
    name = keyword.replace("_", "-")
    if isinstance(value, bool):
        return _both(f"--{name}" if value else f"--no-{name}", f"{keyword}={value}")
    return _both(_shell(name, str(value)), f"{keyword}={value!r}")


def names_flag(keyword: str, names: Iterable[str]) -> str:
    """The flag that takes a list of fields. A long list is left to the user."""
    listed = [" ".join(name.split()) for name in names]
    if len(listed) > 30:
        listed = [*listed[:3], "..."]
    cells = ['"' + n.replace('"', '""') + '"' if re.search('[,"]', n) else n for n in listed]
    return _both(_shell(keyword, ",".join(cells)), f"{keyword}={listed}")


def type_flag(field: str, kind: str = "text") -> str:
    return _both(_shell("type", _pair(field, kind)), f"types={ {field: kind} }")


def fill_flag(field: str, value: str | None = None) -> str:
    """Without a value, it has the word VALUE for the user to replace."""
    code = "VALUE" if value is None else repr(value)
    return _both(_shell("fill", _pair(field, value or "VALUE")), f"fill={{{field!r}: {code}}}")


def _pair(field: str, value: str) -> str:
    # Names match whatever their spaces, so one with a line end needs no escape.
    return " ".join(field.split()).replace("=", r"\=") + "=" + value


def _shell(name: str, value: str) -> str:
    # A bare point or comma would pass for the punctuation of the message.
    quoted = f"'{value}'" if value in (".", ",") else shlex.quote(value)
    return f"--{name}{'=' if value.startswith('-') else ' '}{quoted}"


def _both(in_shell: str, in_python: str) -> str:
    """A caller of `prepare` is also given the keyword."""
    return option(f"{in_shell} ({in_python})", in_shell)

"""Opens what earlier releases stored. Nothing else knows their formats, or the names in them.

`pickle.loads` imports each module that a pickle names, and asks it for an attribute. `ImportHook`
supplies the modules that are gone. One that still exists, but has lost a name, calls
`add_old_names`. Both look the name up in `names.py`, which is imported only then.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """The last finder on `sys.meta_path`, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith("shardloader.") and _names().was_module(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        add_old_names(module.__name__)


def add_old_names(module: str) -> None:
    """Have a module answer for the names that old pickles expect in it."""
    vars(sys.modules[module])["__getattr__"] = partial(_old_name, module)


def _old_name(module: str, name: str) -> Any:
    if not name.startswith("__") and (found := _names().today(module, name)):
        return found
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _names() -> Any:
    return importlib.import_module(f"{__name__}.names")

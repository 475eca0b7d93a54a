"""Opens the pickles of release 0.1.0. Nothing else knows the names that those hold.

`pickle.loads` imports each module that a pickle names, and asks it for an attribute. So an import
hook supplies the modules that are gone, and has the others answer for the names they have lost.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that released pickles may name. `names.py` says what they held.
_MODULES = """
    batchify.arrays batchify.structures columns.column columns.datasets
    formats.histograms formats.info formats.manifest formats.numpy_dataset
    gluon.loading gluon.mode gluon.twins
    loader.dataset_loader loader.fields loader.pipe loader.sources
    loader.engine loader.engine.feed loader.engine.job loader.engine.runs
    loader.files loader.files.opening loader.files.planner loader.files.window
    loader.plan loader.plan.position loader.plan.ranks loader.plan.windows
    loader.recipes loader.recipes.buckets loader.recipes.budget loader.recipes.packed
    loader.recipes.rows
    loader.shards loader.shards.assembly loader.shards.census loader.shards.corpus
    loader.shards.loading loader.shards.planner loader.shards.shard
    pipes.blame pipes.cursor pipes.packing pipes.pipe pipes.runs
    pipes.stages.chunked pipes.stages.indexed pipes.stages.sampling pipes.stages.source
    service.actors.jobs service.parcels workers workers.failures workers.pickling
"""
_HOOKED = frozenset(f"shardloader.{module}" for module in _MODULES.split())


class ImportHook:
    """A finder for `sys.meta_path`, and the loader of the modules that it finds."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKED:
            return None
        others = (finder for finder in sys.meta_path if type(finder).__module__ != __name__)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        spec = spec or ModuleSpec(name, None, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_released, module.__name__)
        spec: Any = module.__spec__
        if spec.loader_state:  # it still exists
            spec.loader = module.__loader__ = spec.loader_state
            spec.loader.exec_module(module)


def _released(module: str, name: str) -> Any:
    if not name.startswith("__"):
        names = importlib.import_module(f"{__name__}.names")
        if found := names.today(module.removeprefix("shardloader."), name):
            return found
    raise AttributeError(f"module {module!r} has no attribute {name!r}")

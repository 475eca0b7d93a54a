"""Loaders in accelerate and in the `Trainer` of transformers."""

from typing import TYPE_CHECKING, Any

from shardloader.huggingface.accelerator import prepare
from shardloader.huggingface.packing import check_packing

if TYPE_CHECKING:
    from shardloader.huggingface.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "check_packing", "prepare"]


def __getattr__(name: str) -> Any:
    """`prepare` does without transformers, which takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardloader.huggingface import trainer

    return getattr(trainer, name)

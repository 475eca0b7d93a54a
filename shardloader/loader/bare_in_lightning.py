"""Refusals for a loader that Lightning is given without `shardloader.lightning.DataModule`."""

import sys
from typing import Any

from shardloader.errors import ConfigError
from shardloader.loader.cursor import LoaderCursor
from shardloader.plan.steps.stages import check_one_size


def check_lightning(cursor: LoaderCursor) -> None:
    """Call this from `sampler.set_epoch`. Lightning tells a loader nothing else, so its trainer is
    looked for among the callers."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("lightning.", "pytorch_light")):
        if hasattr(trainer := frame.f_locals.get("trainer"), "fit_loop"):
            steps = cursor.spec.options.steps
            if steps and trainer.training and trainer.lightning_module.automatic_optimization:
                check_one_size(cursor.stream.position, steps)
            if fault := _fault(cursor, trainer):
                raise ConfigError(f"{fault}; give the loader to shardloader.lightning.DataModule")
            return
        frame = frame.f_back


def _fault(cursor: LoaderCursor, trainer: Any) -> str | None:
    if trainer.training and trainer.fit_loop.restarting and not cursor.stream.position.splits:
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.current.processed and not progress.is_last_batch:
            return "Lightning has not restored the loader, and would replay the start of the epoch"
    try:
        length = cursor.length()
    except TypeError:
        return None
    if trainer.training:
        expected, limit = [trainer.num_training_batches], trainer.limit_train_batches
        if len(trainer.fit_loop._combined_loader.flattened) > 1:
            return None  # its count is not this loader's
    else:
        rank, total = cursor.total(cursor.stream.epoch)
        if rank.tail == "repeat" and total % rank.world_size:
            return (
                "the ranks repeat a batch to stay level, and Lightning would count its rows twice"
            )
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return None
        expected, limit = trainer.num_val_batches, trainer.limit_val_batches
    wanted = min(length, limit) if isinstance(limit, int) else int(length * limit)
    if wanted not in expected and (isinstance(limit, int) or limit == 1 or length < min(expected)):
        return (
            "the loader's epochs differ in length and Lightning reads len() once, so it would cut "
            "longer ones short and not validate after shorter ones"
        )
    return None

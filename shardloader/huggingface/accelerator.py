"""A loader as accelerate's `accumulate`, `gather_for_metrics` and `save_state` need it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import accelerate
import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device

from shardloader.errors import ConfigError
from shardloader.integrations.loader_view import LoaderView, Step, require_names, without_filling
from shardloader.loader.dataset_loader import DatasetLoader


def prepare(accelerator: Any, loader: DatasetLoader, *, allow_changes: bool = False) -> "Prepared":
    """Make a loader work with an `Accelerator`, in place of `accelerator.prepare(loader)`.

    Inside a loop over the result, `gather_for_metrics` gives each row once, and `accumulate`
    syncs at the epoch's last batch. `save_state` and `load_state` include the position; prepare
    the same loaders in the same order before loading.

    Args:
        accelerator: The `accelerate.Accelerator`.
        loader: A loader from `sl.load`. With `tail="uneven"` a short rank repeats a batch after
            all, since every rank must take part in each gather.
        allow_changes: Whether `load_state` accepts what the loader's `load_state_dict` does with
            this flag, such as a changed mix.

    Returns:
        What to iterate over: tensors on the accelerator's device. It has the loader's methods.

    Raises:
        ConfigError: `gradient_accumulation_steps` does not match the loader's `steps`.

    Example:
        >>> from accelerate import Accelerator
        >>> from shardloader.huggingface import prepare
        >>> train = prepare(Accelerator(), sl.load("train", 64, shuffle=True))
        >>> for epoch in range(train.epoch, 3):
        ...     for batch in train: ...
    """
    if isinstance(loader, Prepared):
        return loader
    if not isinstance(loader, DatasetLoader):
        raise ConfigError(
            f"prepare takes a loader from sl.load, not {loader!r:.80}; give anything else to "
            "accelerator.prepare"
        )
    check_version(accelerator)
    check_ranks(accelerator, loader)
    rank, world_size = place(accelerator)
    given = loader
    if world_size > 1 and LoaderView(loader).ranks.tail == "uneven":
        loader = LoaderView(loader).for_evaluation(rank, world_size, "repeat")
    else:
        LoaderView(loader).set_up_for_training(world_size)
    name = "gradient_accumulation_steps"
    LoaderView(loader).check_accumulation(world_size, name, getattr(accelerator, name))
    if not isinstance(accelerator.gather_for_metrics, _GatherForMetrics):
        accelerator.gather_for_metrics = _GatherForMetrics(accelerator)
    # States are matched by their order, so a loader that is prepared again must not add one.
    prepared: dict[DatasetLoader, Prepared] = accelerator.gather_for_metrics.prepared
    if loader not in prepared:
        if loader is not given:
            LoaderView(loader).move_to(LoaderView(given).next_start())
        prepared[loader] = Prepared(accelerator, loader)
        accelerator.register_for_checkpointing(prepared[loader])
    prepared[loader]._allow_changes = allow_changes
    return prepared[loader]


class Prepared:
    """A loader whose loops the accelerator knows of."""

    def __init__(self, accelerator: Any, loader: DatasetLoader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self._allow_changes = False

    def state_dict(self) -> dict[str, Any]:
        return LoaderView(self._loader).state_at(None)

    def load_state_dict(self, state: Any, *, allow_changes: bool = False) -> None:
        self._loader.load_state_dict(state, allow_changes=allow_changes or self._allow_changes)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        if LoaderView(self._loader).has_steps:
            # A loop begins a step. This count says when to update, and may be from before it.
            accelerator.step = 0
        moves = accelerator.device_placement and accelerator.device.type in ("cuda", "xpu")
        steps = LoaderView(self._loader).steps(device=accelerator.device if moves else None)
        for step in announced(accelerator, steps):
            if accelerator.device_placement:
                yield send_to_device(step.batch, accelerator.device, accelerator.non_blocking)
            else:
                yield step.batch

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._loader.close()


def place(accelerator: Any) -> tuple[int, int]:
    """The rank and world size among the processes that read different data."""
    config = getattr(accelerator, "parallelism_config", None)
    if getattr(config, "sp_size", 1) > 1:
        raise ConfigError(
            "DeepSpeed's sequence parallelism (sp_size) passes batches between its ranks and makes "
            "several steps of each, which a loader's positions and epochs cannot follow; use "
            "cp_size, or an ordinary dataset"
        )
    alike = getattr(config, "non_data_parallel_size", 1)
    if accelerator.distributed_type == accelerate.DistributedType.DEEPSPEED:
        settings = accelerator.state.deepspeed_plugin.deepspeed_config
        alike = max(alike, settings.get("tensor_parallel", {}).get("autotp_size", 1))
    return accelerator.process_index // alike, accelerator.num_processes // alike


def check_ranks(accelerator: Any, loader: DatasetLoader) -> None:
    """Processes that share a model's layers must have the same batches."""
    (rank, world_size), own = place(accelerator), LoaderView(loader).ranks
    alike = accelerator.num_processes // world_size
    if alike > 1 and not own._automatic and (own.world_size or 1) > world_size:
        raise ConfigError(
            f"the loader is split among {own.world_size} ranks, but groups of {alike} processes "
            f"share the model and need the same batches; pass ranks=sl.Ranks(process_index // "
            f"{alike}, {world_size}), which here is sl.Ranks({rank}, {world_size})"
        )


def gather_rows(accelerator: Any, step: Step, data: Any, as_objects: bool = False) -> Any:
    """All ranks' rows of `data`, which was made from this step's batch, without repeated ones."""
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        as_objects = True
    data = without_filling(step._replace(batch=data, remade=True)).batch
    if accelerator.num_processes == 1:
        return data
    # Processes that share a model's layers have the same batch, and one speaks for them.
    alike = accelerator.num_processes // place(accelerator)[1]
    counts = not step.repeated and accelerator.process_index % alike == 0
    if as_objects:
        return gather_object(data if counts else [])
    return recursively_apply(partial(_gather_tensor, accelerator, counts), data)


def _gather_tensor(accelerator: Any, counts: bool, tensor: Any) -> Any:
    tensor = torch.atleast_1d(tensor)[: None if counts else 0]
    shapes = accelerator.gather(torch.tensor([tensor.shape], device=tensor.device)).tolist()
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise ConfigError(
            f"gather_for_metrics got the shapes {shapes} from the ranks, and only their rows may "
            "differ; call accelerator.pad_across_processes(tensor, dim=1) first"
        )
    most = max(shape[0] for shape in shapes) or 1
    padding = tensor.new_zeros(most - len(tensor), *tensor.shape[1:])
    parts = accelerator.gather(torch.cat([tensor, padding])).split(most)
    return torch.cat([part[: shape[0]] for part, shape in zip(parts, shapes, strict=True)])


class _GatherForMetrics:
    """Replaces an accelerator's method, which needs batches of one size on all ranks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._original = accelerator, accelerator.gather_for_metrics
        self.prepared: dict[DatasetLoader, Prepared] = {}

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if isinstance(loop := self._accelerator.gradient_state.active_dataloader, _Loop):
            return gather_rows(self._accelerator, loop.step, input_data, use_gather_object)
        return self._original(input_data, use_gather_object)


# All that is private to accelerate is below.


class _Loop:
    """What accelerate reads of the data loader that is being iterated."""

    step: Step
    end_of_dataloader, remainder = False, 0


def check_version(accelerator: Any) -> None:
    names = ["_add_dataloader", "_remove_dataloader", "active_dataloader"]
    require_names(accelerate, accelerator.gradient_state, names)


def announced(accelerator: Any, steps: Iterator[Step]) -> Iterator[Step]:
    """The steps, with this loop as the accelerator's active one until it is left."""
    state, loop = accelerator.gradient_state, _Loop()
    state._add_dataloader(loop)
    try:
        for step in steps:
            loop.step, loop.end_of_dataloader = step, step.last
            yield step
    finally:
        state._remove_dataloader(loop)

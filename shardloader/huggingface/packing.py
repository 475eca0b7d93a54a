"""A test of whether a model keeps the documents of a packed line apart."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from shardloader.collate.causal import LABELS, CausalLM
from shardloader.collate.padding import ATTENTION_MASK
from shardloader.columns.layout import IGNORED
from shardloader.errors import ConfigError

_LENGTH = 4  # of each of the two documents
# Rounding in float32 changes an output by far less than this share of it.
_LEAST_LEAK = 1e-5


def check_packing(model: Any, batch: Mapping[str, Any] | None = None) -> None:
    """Refuse a model in which the documents of a packed line would influence each other.

    It runs the model twice on a line of two short documents, without gradients or dropout. Only
    the first document differs, so the outputs for the second must not. `Trainer` does this itself.
    If the model is sharded, every rank must make the call.

    Args:
        model: A model that is called as `model(**batch)`, on its device.
        batch: A batch of the loader, whose keys the model is then given. By default they are those
            of `sl.CausalLM()` with `Packed` or `Concat`. A batch with one document a line passes.

    Raises:
        ConfigError: The first document changes the outputs for the second.

    Example:
        >>> from shardloader.huggingface import check_packing
        >>> loader = sl.load("corpus", sl.Concat(2048, 8), batch_transform=sl.CausalLM())
        >>> check_packing(model, next(iter(loader)))
    """
    batch = dict(batch or _line(np.zeros(2 * _LENGTH, np.int64), flatten=False))
    if "position_ids" not in batch and any(str(key).endswith("_segment") for key in batch):
        raise segments_unused()
    mask: Any = batch.get(ATTENTION_MASK)
    if getattr(mask, "ndim", 0) == 2:
        restarts = batch.get("position_ids", mask)[:, 1:] == 0
        if not (restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)).any():
            return
    probe(model, batch, type(model).__name__)


def segments_unused() -> ConfigError:
    return ConfigError(
        "the lines of this batch hold several documents, but the model does not take the "
        "<field>_segment that tells them apart; load with batch_transform=sl.CausalLM(), or use "
        "sl.Buckets or sl.Budget"
    )


def probe(model: Any, inputs: Mapping[str, Any], name: str, remedy: str = "") -> None:
    """`inputs` has the keys that the model is given. Errors call the model by `name`."""
    if getattr(inputs.get(ATTENTION_MASK), "ndim", 0) > 2:
        return  # the user has built a mask for each pair of tokens
    # Ids that lie close together may be reserved ones, whose embeddings are alike.
    vocabulary = _vocabulary(model)
    ids = np.linspace(vocabulary // 16, vocabulary // 2, 3 * _LENGTH).astype(np.int64)
    first, other, second = ids.reshape(-1, 3).T
    with torch.no_grad(), _evaluating(model):
        one, two = (_outputs(model, inputs, np.append(own, second)) for own in (first, other))
    change = (one - two).abs().mean(-1) / one.abs().mean().clamp(min=1e-30)
    if (leak := float(change.max())) > _rounding(model, one):
        raise ConfigError(
            f"{name} does not keep packed documents apart: another first document changed the "
            f"outputs for the second by {leak:.2%}. Give it one document a line, with sl.Buckets "
            f"or sl.Budget and without flatten=True{remedy}"
        )


def _line(ids: Any, flatten: bool) -> dict[str, Any]:
    """The batch of two documents. Only the second has labels."""
    places = np.arange(2 * _LENGTH)[None]
    packed = {"ids": ids[None], "ids_segment": places // _LENGTH + 1}
    line = CausalLM(flatten=flatten)(packed | {"ids_position": places % _LENGTH})
    line[LABELS][:, :_LENGTH] = IGNORED
    return line


def _outputs(model: Any, inputs: Mapping[str, Any], ids: Any) -> Any:
    """The outputs for each token of the second document, or else its loss."""
    line = _line(ids, flatten=True)
    line[ATTENTION_MASK] = np.ones_like(line["input_ids"])
    line["seq_idx"] = (np.arange(len(ids), dtype=np.int32) // _LENGTH)[None]
    line["shift_labels"] = np.roll(line[LABELS], -1)
    required, given = _required(model), {}
    for key, value in inputs.items():
        if key in line and key != "use_cache":
            given[key] = line[key]
        elif not hasattr(value, "shape"):
            given |= {key: value} if key in required or np.isscalar(value) else {}
        elif value.shape[:2] == inputs["input_ids"].shape[:2]:  # such as token_type_ids
            given[key] = value[:1, [0] * len(ids)]
        elif key in required:
            given[key] = value[:1]
    devices = (own.device for own in model.parameters() if own.device.type != "meta")
    device = getattr(model, "device", None) or next(devices, None)
    arrays = {key: value for key, value in given.items() if hasattr(value, "shape")}
    result = model(**given | {key: torch.as_tensor(v, device=device) for key, v in arrays.items()})
    parts = result.values() if isinstance(result, Mapping) else result
    tensors = [result] if torch.is_tensor(result) else list(filter(torch.is_tensor, parts))
    for tensor in tensors:
        if tensor.shape[:2] == (1, len(ids)):
            return tensor[0, _LENGTH:].reshape(_LENGTH, -1).float()
    return tensors[0].reshape(1, -1).float()


def _inner(model: Any) -> Any:
    """The model inside DDP, DeepSpeed or `torch.compile`."""
    inner = [model._modules[name] for name in ("module", "_orig_mod") if name in model._modules]
    return _inner(inner[0]) if inner else model


def _required(model: Any) -> Collection[str]:
    parameters = inspect.signature(_inner(model).forward).parameters.values()
    return [own.name for own in parameters if own.default is own.empty]


def _vocabulary(model: Any) -> int:
    with suppress(AttributeError, NotImplementedError):
        return int(_inner(model).get_input_embeddings().num_embeddings)
    tables = (own for own in model.modules() if isinstance(own, torch.nn.Embedding))
    return next((table.num_embeddings for table in tables), 32)


def _rounding(model: Any, outputs: Any) -> float:
    """How far outputs may differ without a leak. In a mixture of experts, the other tokens decide
    the shapes of the products, and so their rounding."""
    dtypes = {own.dtype for own in model.parameters() if own.is_floating_point()}
    # Under mixed precision the parameters are wide, and the outputs show what they were made in.
    narrow = (torch.float16, torch.bfloat16)
    dtypes |= {dtype for dtype in narrow if torch.equal(outputs.to(dtype).float(), outputs)}
    if outputs.is_cuda and torch.get_float32_matmul_precision() != "highest":
        dtypes.add(torch.float16)
    return max([_LEAST_LEAK, *(2 * torch.finfo(own).eps for own in dtypes if own in narrow)])


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode

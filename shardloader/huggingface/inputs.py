"""What the `Trainer` gives a model of a loader's batch."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from shardloader.collate.causal import LABELS
from shardloader.collate.padding import ATTENTION_MASK
from shardloader.collate.spec import VALID, BatchSpec
from shardloader.columns.layout import IGNORED
from shardloader.errors import ConfigError
from shardloader.huggingface.packing import probe, segments_unused
from shardloader.plan.recipes.lines import Lines

# Models take these through **kwargs, so their signatures do not list them.
_UNLISTED_KEYS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("seq_idx", "shift_labels", "use_cache"),
)
_NARROW_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32


class ModelInputs:
    """Turns the batches of one loader into a model's arguments. The full form has no `spec`."""

    def __init__(self, trainer: Any, spec: BatchSpec | None) -> None:
        self._trainer, self._spec = trainer, spec
        self._labels = {*trainer.label_names, LABELS}
        trainer._set_signature_columns_if_needed()
        self._listed = set(trainer._signature_columns) - {"label", "label_ids"}
        self._keys = None
        if trainer.args.remove_unused_columns:
            self._keys = self._listed | set(trainer.label_names)
            if "kwargs" in self._keys:
                self._keys.update(_UNLISTED_KEYS)
            if trainer.compute_loss_func or trainer.label_smoother:
                self._keys.add(LABELS)

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError(
                f"the Trainer needs each batch as a dict of the model's arguments, not as a "
                f"{type(batch).__name__}; return one from batch_transform or batchify_fn"
            )
        keys, inputs = self._keys, {}
        if keys and "kwargs" in keys and ATTENTION_MASK not in batch:
            keys = keys | {"position_ids"}  # nothing else tells the documents of a line apart
        for name, value in batch.items():
            # The default collator does both of these for ordinary datasets.
            renamed = name in ("label", "label_ids") and LABELS not in batch
            key = LABELS if renamed and name not in self._labels else name
            narrow = getattr(value, "dtype", None) in _NARROW_INTEGERS
            if narrow and (
                key in self._labels or (key == "input_ids" and value.dtype != torch.int32)
            ):
                value = value.long()
            if key == LABELS and getattr(value, "dtype", None) == torch.int64:
                value = self._without_padding(batch, name, value)
            if key != VALID and (keys is None or key in keys):  # its filler is gone
                inputs[key] = value
        if not inputs:
            raise ConfigError(
                f"the model takes none of the batch's keys ({', '.join(batch)}); rename them, "
                'as in sl.load(..., fields={"input_ids": "ids"})'
            )
        packed = "position_ids" in inputs and ATTENTION_MASK not in batch
        if packed and self._listed & {"use_cache", "kwargs"}:
            inputs.setdefault("use_cache", False)  # with a cache, the positions are not looked at
        unmasked = ATTENTION_MASK in self._listed and ATTENTION_MASK not in batch
        padded = "input_ids_length" in batch and "input_ids" in inputs
        if unmasked and padded and (real := self._real(batch, "input_ids")) is not None:
            inputs[ATTENTION_MASK] = real.long()
        return inputs

    def _without_padding(self, batch: Mapping[str, Any], name: str, labels: Any) -> Any:
        """A negative pad is one that the user's loss passes over."""
        pad = self._spec.field(name).pad if self._spec else None
        if (pad is not None and pad < 0) or (real := self._real(batch, name)) is None:
            return labels
        return labels.masked_fill(~real.reshape(*real.shape, *[1] * (labels.ndim - 2)), IGNORED)

    def _real(self, batch: Mapping[str, Any], name: str) -> Any:
        """Which places of a field the loader has not padded, or None if the batch does not say."""
        spec, shape = self._spec, batch[name].shape[:2]
        if spec is None or spec.causal or spec.collate_fn or len(shape) < 2:
            return None
        field = spec.field(name)
        copies = [f for f in spec.fields.values() if f.stored_name == field.stored_name]
        masks = [
            own.mask for own in (field, *copies) if own.mask and own.pad_side == field.pad_side
        ]
        for key in (f"{name}_segment", *masks):
            if key in batch and batch[key].shape == shape:
                return batch[key] != 0
        if (lengths := batch.get(f"{name}_length")) is None or lengths.shape != shape[:1]:
            return None
        real = torch.arange(shape[1], device=lengths.device) < lengths[:, None]
        if field.pad_side == "right" and (batch[name][~real] == field._pad).all():
            return real
        # An item's field may have taken its side from the tokens, which only the workers know.
        left = real.flip(1)
        return (
            left if field.pad_side == "left" or (batch[name][~left] == field._pad).all() else real
        )

    def check_packing(self, batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """It goes by keys and settings alone, so all ranks call the model, or none."""
        trainer, spec = self._trainer, self._spec
        lines = spec is not None and isinstance(spec.recipe, Lines)
        flat = bool(spec and (spec.causal or spec.collate_fn)) and ATTENTION_MASK not in batch
        if "position_ids" in batch and "input_ids" in inputs:
            if lines or flat or "cu_seq_lens_q" in batch:
                sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
                model = trainer.model_wrapped if sharded else trainer.model
                remedy = "; if they are meant to see each other, pass check_packing=False"
                probe(model, inputs, type(trainer.model).__name__, remedy)
        elif lines and (segments := {key for key in batch if str(key).endswith("_segment")}):
            own_loss = type(trainer).compute_loss is not transformers.Trainer.compute_loss
            taken = segments & (inputs.keys() if own_loss else self._listed)
            if not taken and getattr(inputs.get(ATTENTION_MASK), "ndim", 0) <= 2:
                raise segments_unused()

    def weight(self, inputs: Mapping[str, Any], rows: int) -> int:
        """How many terms the mean loss of a batch has: its labels that count, or else its rows."""
        labels = inputs.get("shift_labels", inputs.get(LABELS))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return rows
        if "shift_labels" not in inputs and labels.ndim > 1 and self._shifts_labels():
            labels = labels[..., 1:]
        return int((labels.long() != IGNORED).sum())

    def _shifts_labels(self) -> bool:
        model = self._trainer.model
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            return False
        generates = getattr(model, "can_generate", bool)()
        return bool(generates or getattr(self._trainer, "_loss_shifts_labels", False))

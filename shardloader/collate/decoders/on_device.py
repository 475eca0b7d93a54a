"""What `Image(on_device=True)` needs of a loader, and what it changes in a batch."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.encoded_images import EncodedImages
from shardloader.collate.decoders.image import Image
from shardloader.columns.column import Column, Ints
from shardloader.columns.layout import BYTES
from shardloader.errors import ConfigError
from shardloader.wording import install_hint


def is_on_device(decoder: Decoder) -> TypeGuard[Image]:
    return isinstance(decoder, Image) and decoder.on_device


def check_on_device(
    decoders: Mapping[str, Decoder], output: str, device: Any, transforms: bool
) -> None:
    """Refuse the settings with which a field cannot be decoded on the device."""
    if not (names := [name for name, decoder in decoders.items() if is_on_device(decoder)]):
        return
    field = f"field {names[0]!r} is decoded with on_device=True"
    if output != "torch" or device is None:
        raise ConfigError(f'{field}, which needs output="torch" and a device, such as "cuda"')
    if transforms:
        raise ConfigError(
            f"{field}, so it has no pixels yet when a transform or batch_transform runs; "
            "change the batch in your training loop, or leave on_device out"
        )
    if importlib.import_module("torch").device(device).type not in ("cuda", "cpu"):
        raise ConfigError(f'{field}, which works on "cuda" and "cpu", but not on {device!r}')
    try:
        from torchcodec.decoders import decode_jpeg  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:  # the last two: built for another torch
        raise ConfigError(
            f"{field}, which needs a build of torchcodec 1.0 or later that fits your torch "
            f"({error}); {install_hint('device-image')}"
        ) from error


def defer(
    batch: dict[str, Any],
    batch_stats: Ints,
    decoders: Mapping[str, Decoder],
    columns: Mapping[str, Column],
    rows: Ints,
    locate: Callable[[Ints], str],
) -> None:
    """Replace the batch's lists of encoded rows with one value for each field, and count its bytes.
    `columns` hold the same `rows` of the window, and `locate` says where those are stored."""
    for name, decoder in decoders.items():
        if is_on_device(decoder):
            for place, row in enumerate(columns[name]):
                row.name = f"{locate(rows[place : place + 1])}: {row.name}"
            batch[name] = EncodedImages(decoder, batch[name])
            batch_stats[BYTES] += batch[name].nbytes

"""`Image(on_device=True)`: what it needs of a loader, and how a batch's JPEG files get to the
device that decodes them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.batch_memory import batch_memory
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.device_resize import resize_all
from shardloader.collate.decoders.image import EncodedRow, Image
from shardloader.collate.decoders.image_files import ImageFile
from shardloader.columns.column import Column, Ints, offsets_of
from shardloader.columns.layout import BYTES
from shardloader.errors import ConfigError, DataError
from shardloader.outputs.deferred import Deferred
from shardloader.wording import install_hint, without_or_skip

#: The most pixels that are decoded in one call, counting each image as large as the largest. This
#: is 256 images of 512 x 512, and takes up to 9 bytes a pixel on a GPU. A larger image goes alone.
GROUP_PIXELS = 1 << 26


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
    import torch

    if torch.device(device).type not in ("cuda", "cpu"):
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


class EncodedImages(Deferred):
    """`rows` are the batch's values of one field, with None for filler, in a list for each line if
    the recipe has lines."""

    def __init__(self, image: Image, rows: Sequence[Any]) -> None:
        self._image = image
        self._shape = np.shape(table := np.array(rows, object))
        files: dict[int, EncodedRow] = {}
        decoded: dict[int, NDArray[np.uint8]] = {}
        for place, row in enumerate(table.ravel().tolist()):
            if row is not None and row.pixels is not None:
                decoded[place] = row.pixels
            elif row is not None:
                files[place] = row
        # Images of like size are decoded together, and so lie together.
        places = sorted(files, key=lambda place: max(files[place].crop.shape))
        ordered = [files[place] for place in places]
        self._places = np.array([*places, *decoded], np.int64)
        self._names = [row.name for row in ordered]
        self._crops = crops = [row.crop for row in ordered]
        self._sides = np.array([crop.shape for crop in crops], np.int64)
        self._boxes = np.array([crop.starts + crop.lengths for crop in crops], np.float64)
        self._mirrored = np.array([crop.mirrored for crop in crops], bool)
        # One array holds the files, and then the pixels of the rows that a worker has decoded.
        parts: list[Any] = [row.data for row in ordered]
        parts += [pixels.reshape(-1) for pixels in decoded.values()]
        self._offsets = offsets_of(list(map(len, parts)))
        self._data = batch_memory(int(self._offsets[-1]))
        memory = self._data.data
        for part, start in zip(parts, self._offsets.tolist(), strict=False):
            memory[start : start + len(part)] = part

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def build(self, device: Any) -> Any:
        import torch

        shape, files = self._image._type.shape, len(self._names)
        places = torch.as_tensor(self._places, device=device)
        result = torch.zeros((*self._shape, *shape), dtype=torch.uint8, device=device)
        rows = result.view(-1, *shape)
        if files < len(self._places):
            pixels = self._data[self._offsets[files] :].reshape(-1, *shape)
            rows[places[files:]] = torch.as_tensor(pixels, device=device)
        for group in self._groups():
            rows[places[group]] = self._decoded(group, device)
        return result

    def _groups(self) -> Iterator[slice]:
        start = 0
        while len(sides := self._sides[start:]):
            largest = np.maximum.accumulate(np.maximum(sides, self._image._sides))
            pixels: Ints = largest.prod(axis=1) * np.arange(1, len(sides) + 1)
            count = max(int(pixels.searchsorted(GROUP_PIXELS, "right")), 1)
            yield slice(start, start + count)
            start += count

    def _decoded(self, group: slice, device: Any) -> Any:
        import torch
        from torchcodec.decoders import decode_jpeg

        offsets = self._offsets[group.start : group.stop + 1]
        data = torch.from_numpy(self._data[offsets[0] : offsets[-1]])
        try:
            # It works on the current stream, and waits for that before and after. So the files
            # may be dropped when it returns, and the pixels need no event of their own.
            images = decode_jpeg(data.split(np.diff(offsets).tolist()), mode="RGB", device=device)
        except RuntimeError as error:
            pixels = np.stack([self._on_host(file) for file in range(group.start, group.stop)])
            logging.getLogger("shardloader").warning(
                f"{len(pixels)} images were decoded on the CPU, which is slow, since the decoder "
                f"of {device} refused them: {error}"
            )
            return torch.as_tensor(pixels, device=device)
        settings = self._sides[group], self._boxes[group], self._mirrored[group]
        resized = resize_all(images, *settings, self._image._sides)
        return resized if self._image.channels_first else resized.permute(0, 2, 3, 1)

    def _on_host(self, file: int) -> NDArray[np.uint8]:
        data = self._data[self._offsets[file] : self._offsets[file + 1]].tobytes()
        out = np.empty(self._image._type.shape, np.uint8)
        try:
            self._image._fill(out, ImageFile(data), self._crops[file])
        except DataError as error:
            raise DataError(
                f"{self._names[file]}: {without_or_skip(error)}; with on_device=True "
                "this damage shows too late for the row to be skipped"
            ) from None
        return out

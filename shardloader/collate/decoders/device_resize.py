"""Crops, resizes and flips many images of unlike sizes in a few calls of torch.

Every call hands the GIL to the trainer's thread, and may wait long to get it back. So nothing is
done for a single image: the crops are copied into one padded block, and the antialiased bilinear
filter is a product with a matrix of weights along each axis.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Sides of the block are multiples of this, which tensor cores need, and which keeps its sizes few.
_ALIGNMENT = 16


def resize_all(
    images: list[Any],
    sides: NDArray[np.int64],
    boxes: NDArray[np.float64],
    mirrored: NDArray[np.bool_],
    size: tuple[int, int],
) -> Any:
    """One `uint8` tensor of (images, 3, *size), from tensors of (3, height, width).

    `sides` has each one's (height, width), and `boxes` the (top, left, height, width) to keep. The
    list is emptied, so that the memory of the images is free once they are copied."""
    import torch

    device = images[0].device
    # For each image and axis: the pixels that the filter reads, and where the box lies in them.
    steps = boxes[:, 2:] / size
    radii = np.maximum(steps, 1)
    firsts = np.maximum(boxes[:, :2] - radii, 0).astype(np.int64)
    counts = np.minimum(np.ceil(boxes[:, :2] + boxes[:, 2:] + radii), sides).astype(int) - firsts
    starts = boxes[:, :2] - firsts
    starts[mirrored, 1] += boxes[mirrored, 3]
    steps[mirrored, 1] *= -1
    height, width = (-(-counts.max(axis=0) // _ALIGNMENT) * _ALIGNMENT).tolist()

    # These copies wait for the stream, so they go before any work is queued on it.
    lines = torch.as_tensor(_line_starts(sides, firsts, counts, height), device=device)
    table = np.stack([starts, steps, radii, counts]).T.astype(np.float32, order="C")
    down, across = torch.as_tensor(table, device=device)

    # torch has no public call that joins tensors of unlike shapes. The zeros pad the last line.
    flat = torch._utils._flatten_dense_tensors([*images, images[0].new_zeros(width)])
    images.clear()
    block = flat.unfold(0, width, 1)[lines]  # [images, 3 * height, width]
    del flat
    # Half precision holds every pixel exactly, and moves a result by less than one level.
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    block = block.to(dtype)
    block = block @ _weights(across, size[1], width, radii[:, 1].max(), dtype).mT
    # With the channels between rows and columns, one matrix serves all three.
    block = block.view(len(sides), height, 3 * size[1])
    block = _weights(down, size[0], height, radii[:, 0].max(), dtype) @ block
    return block.round_().to(torch.uint8).view(-1, size[0], 3, size[1]).transpose(1, 2)


def _line_starts(
    sides: NDArray[np.int64], firsts: NDArray[np.int64], counts: NDArray[np.int64], height: int
) -> NDArray[np.int64]:
    """Where each line of the block begins among all pixels, by image, then row, then channel.
    Padding repeats the last row, and runs on into the next line; its weights are zero."""
    planes = sides.prod(axis=1, keepdims=True)
    rows = firsts[:, :1] + np.minimum(np.arange(height), counts[:, :1] - 1)
    red = 3 * (planes.cumsum(axis=0) - planes) + rows * sides[:, 1:] + firsts[:, 1:]
    return np.stack([red, red + planes, red + 2 * planes], axis=2).reshape(len(sides), -1)


def _weights(table: Any, size: int, padded: int, greatest_radius: float, dtype: Any) -> Any:
    """The filter along one axis, as [images, size, padded]. Only the few weights around each
    center are worked out, since the others are zero."""
    import torch

    start, step, radius, count = table.T[:, :, None, None]
    taps, device = min(2 * math.ceil(greatest_radius) + 1, padded), table.device
    # Here the middle of pixel i is at i.
    centers = start - 0.5 + step * torch.arange(0.5, size, device=device)[:, None]
    places = (centers - radius).ceil_().clamp_(0, padded - taps).long()
    places = places + torch.arange(taps, device=device)
    weights = (radius - (places - centers).abs_()).clamp_(min=0) * (places < count)
    weights /= weights.sum(dim=2, keepdim=True)
    matrix = torch.zeros((len(table), size, padded), dtype=dtype, device=device)
    return matrix.scatter_(2, places, weights.to(dtype))

"""A training loop that copies each batch behind queued work, and compares the copies at the end.

It never waits for the GPU on the way, so memory that is reused too early shows in the copies.
"""

import numpy as np
import torch

from gpu_checks.data import arrays_of


class Trainer:
    def __init__(self, device):
        self.device, self.on_gpu = device, device.type == "cuda"
        self._matrix = torch.eye(4096 if self.on_gpu else 2, device=device)

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def queue_work(self, products):
        """Each product takes a large GPU a few milliseconds."""
        for _ in range(products):
            self._matrix @ self._matrix

    def copy(self, batch):
        """For a pinned batch, this is the user's own asynchronous copy."""
        return [tensor.to(self.device, non_blocking=True, copy=True) for tensor in arrays_of(batch)]

    def consume(self, batches, expected, products=2):
        """The products are queued about 32 times an epoch."""
        copies, every = [], max(1, len(expected) // 32)
        for number, batch in enumerate(batches):
            self.queue_work(products * (number % every == 0))
            copies.append(self.copy(batch))
        self.compare(copies, expected)

    def compare(self, copies, expected):
        self.wait()
        for number, (tensors, arrays) in enumerate(zip(copies, expected, strict=True)):
            for tensor, array in zip(tensors, arrays, strict=True):
                got = tensor.cpu().numpy()
                dtype = np.int32 if array.dtype == np.uint16 else array.dtype
                assert got.dtype == dtype, f"batch {number} has {got.dtype} for {array.dtype}"
                assert np.array_equal(got, array), f"batch {number} has other values"

    def placed(self, batches, pin_memory=False, device=None):
        """Passes batches on, and checks that they are where these options of a loader put them."""
        place = self.device if device else torch.device("cpu")
        pinned = pin_memory and not device and self.on_gpu
        for batch in batches:
            for tensor in arrays_of(batch):
                assert tensor.device == place, f"a tensor is on {tensor.device}"
                assert not pinned or tensor.is_pinned(), "a tensor is not pinned"
            yield batch

    def ways(self):
        """The options that send batches to the device, and those that leave that to the user."""
        return [{"device": str(self.device)}, {"pin_memory": True}]

"""Checks of JAX arrays."""

import os
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np

from gpu_checks.data import arrays_of


def check(case, **options):
    expected = case.expected
    with case.load(output="jax", **options) as loader:
        batches = list(map(arrays_of, loader))
    for number, (arrays, wanted) in enumerate(zip(batches, expected, strict=True)):
        for array, values in zip(arrays, wanted, strict=True):
            assert array.committed == (options["device"] is not None)
            assert np.array_equal(array, values), f"batch {number} has other values"


def checks(data, trainer):
    if not find_spec("jax"):
        yield "JAX is not installed", None
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if trainer.on_gpu and jax.default_backend() != "gpu":
        yield f"JAX's backend is {jax.default_backend()}", None
        return
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    targets = {"none": None, "the last": jax.devices()[-1], "a sharding": by_rows}
    for case, pin, (name, target) in product(
        [data.large, data.small], [False, True], targets.items()
    ):
        # A bucket's last batch may not divide among the devices.
        if case is data.large or target is not by_rows:
            run = partial(check, case, pin_memory=pin, device=target)
            yield f"{case.name}, pin_memory={pin}, device: {name}", run

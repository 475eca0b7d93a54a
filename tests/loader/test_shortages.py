"""What the machine lacks is named, and never skipped."""

import errno
import re

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
LIMITED = """
    import os, resource, sys, numpy.random, psutil, shardloader as sl
    def limit(name, value):
        kind = getattr(resource, "RLIMIT_" + name)
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
    def report(batches):
        try:
            list(batches)
        except sl.ShardloaderError as error:
            print(error)
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [MemoryError("no"), OSError(errno.EMFILE, "no")], ids=repr)
@pytest.mark.parametrize("stage", ["transform", "batch_transform", "dataset_fn", "batchify_fn"])
def test_a_shortage_in_a_users_function_is_not_skipped(corpus, stage, error, workers):
    def fail(_):
        raise error

    settings = {stage: fail, "on_error": "skip"}
    if "transform" in stage:
        loader = sl.load(corpus, 9, workers=(0, workers), **settings)
    else:
        settings |= {"batch_sampler_fn": sl.Rows(9), "num_batch_workers": workers}
        loader = sl.DatasetLoader(f"{corpus}/*.npz", "sequential", **settings)
    with loader, pytest.raises(type(error), match="no"):
        next(iter(loader))
    assert (loader.stats().skipped_rows, loader.stats().skipped_shards) == (0, 0)


@pytest.mark.parametrize("workers", ["0", "'auto'", "(0, 1)"])
def test_no_memory_for_a_batch_says_how_many_bytes_it_needs(tmp_path, run_script, workers):
    offsets = np.r_[0, np.full(4096, 1 << 20)]  # one long row, which pads the others to 4 GiB
    np.savez(tmp_path / "a.npz", **{"x.values": np.ones(1 << 20, np.uint8), "x.offsets": offsets})
    program = f"""
    limit("AS", psutil.Process().memory_info().vms + (2 << 30))
    report(sl.load("a.npz", 4096, on_error="skip", workers={workers}))
    """
    said = run_script(LIMITED + program).replace(",", "")
    assert "memory" in said and "4294967296 bytes" in said, said


def test_no_shared_memory_says_how_many_bytes_are_needed(tmp_path, run_script):
    np.save(tmp_path / "a.npy", np.ones((8, 1 << 20), np.uint8))
    program = """
    limit("FSIZE", 1 << 20)
    for transform in (None, dict):
        report(sl.load("a.npy", 4, batch_transform=transform, on_error="skip", workers=(0, 1)))
    """
    assert run_script(LIMITED + program).count("4,194,304 bytes of shared memory") == 2


@pytest.mark.parametrize("workers", ["0", "'auto'", "(1, 2)"])
def test_no_descriptors_is_named_and_loses_no_row(corpus, run_script, workers):
    program = f"""
    loader = sl.load(sys.argv[1], 10, on_error="skip", workers={workers})
    batches = iter(loader)
    limit("NOFILE", 3)
    report(batches)
    limit("NOFILE", 256)
    assert [n for batch in batches for n in batch["label"]] == list(range(500))
    """
    assert re.search("descriptors.*ulimit -n", run_script(LIMITED + program, corpus))

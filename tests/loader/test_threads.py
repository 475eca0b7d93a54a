"""Threads keep the promises of processes. scripts/sanitize runs this too."""

import gc
import os
import signal
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.memory.host import available_cores

NO_FORK_WARNING = {**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("images"), np.arange(256, dtype=np.uint8)
    pixels = np.broadcast_to(labels[:, None, None, None], (256, 3, 160, 160))
    np.savez(folder / "s.npz", label=labels, image=pixels)
    return folder


def intact(batch):
    return (batch["image"] == batch["label"][:, None, None, None]).all()


@pytest.fixture
def threads():
    """Those started since the test began."""
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


@pytest.mark.parametrize(
    "recipe",
    [sl.Rows(7, "pad"), sl.Buckets(8, 3), sl.Budget(20, too_long="truncate"), sl.Packed(32, 2)],
    ids=repr,
)
def test_the_stream_is_the_same_on_every_executor(corpus, plain, recipe):
    fields = {
        "ids": sl.Field(dtype="int64", pad=-1, mask="mask"),
        "y": sl.Field("label", dtype="f4"),
    }
    settings = {"fields": fields, "index": True, "shuffle": True, "window": 90}

    def two_epochs(workers):
        with sl.load(corpus, recipe, workers=workers, ranks=sl.Ranks(2, 3), **settings) as loader:
            return plain(loader), plain(loader), loader.stats().padding_share

    assert two_epochs("auto") == two_epochs(0) == two_epochs((1, 1))


def test_threads_leave_the_global_generators_alone_even_on_the_slow_path(corpus, monkeypatch):
    seeded = []
    monkeypatch.setattr(np.random, "seed", seeded.append)
    fields = {"label": sl.Field(dtype="uint8")}
    with sl.load(corpus, 8, fields=fields, on_error="skip") as loader:
        assert sum(len(batch["label"]) for batch in loader) == 256 and not seeded


def test_a_kept_batch_never_changes_and_dropped_ones_are_reused(images):
    with sl.load(images, 8, shuffle=True) as loader:
        kept, addresses = [], set()
        for _ in range(20):
            for step, batch in enumerate(loader):
                addresses.add(batch["image"].ctypes.data)
                kept += [batch] * (step == 5)
    assert all(map(intact, kept)) and len(addresses) < 200  # of 640


def test_prefetch_stays_within_the_budget(images):
    with sl.load(images, 1, memory_budget=8 << 20, window=16) as loader:
        peak = max(loader.stats().memory_bytes for _ in range(3) for _ in loader)
    assert 0 < peak <= 2 << 20


@pytest.mark.parametrize("workers", ["auto", 0, (1, 1)])
def test_long_rows_after_short_ones_do_not_make_a_run_pass_the_budget(tmp_path, workers):
    lengths = np.r_[np.ones(40_000, int), np.tile([30_000, *[1] * 15], 100)]
    members = {"x.values": np.ones(lengths.sum(), np.int8), "x.offsets": np.cumsum([0, *lengths])}
    np.savez(tmp_path / "s.npz", **members)
    peak, seen = 0, []
    with sl.load(tmp_path, 16, index=True, memory_budget=32 << 20, workers=workers) as loader:
        for step, batch in enumerate(loader):
            seen.append(batch["_index"])
            peak = max(peak, loader.stats().memory_bytes if step >= 2490 else 0)
    assert np.array_equal(np.concatenate(seen), np.arange(len(lengths)))
    assert 0 < peak <= 16 << 20  # the long rows' batches take 46 MiB


def test_lists_of_bytes_count_against_the_budget(tmp_path):
    pq.write_table(pa.table({"x": [b"a" * 50_000] * 1000}), tmp_path / "a.parquet", 10)
    with sl.load(tmp_path, 4, memory_budget=8 << 20) as loader:
        assert max(len(loader._stream.current.ready) for _ in loader) <= 1


def test_closing_under_a_waiting_loop_is_no_end_of_the_epoch(corpus):
    def stuck_later(batch):
        return threading.Event().wait() if batch["label"][0] else batch

    loader = sl.load(corpus, 100, batch_transform=stuck_later, workers=(1, 1), window=100)
    next(batches := iter(loader))
    (closer := threading.Timer(0.2, loader.close)).start()
    with pytest.raises(sl.ShardloaderError, match="closed"):
        next(batches)
    closer.join()


def test_len_between_short_epochs_does_not_stop_the_dispatcher(corpus):
    settings = {"batchify_fn": len, "num_dataset_workers": 1, "num_batch_workers": 1}
    with sl.DatasetLoader(f"{corpus}/s2.npz", [0], None, sl.Rows(8), **settings) as loader:
        for _ in range(6):
            assert (len(loader), list(loader)) == (1, [7])
            time.sleep(0.02)  # the dispatcher is then waiting for the next epoch's files


def test_a_split_of_the_pipe_goes_on_after_a_ctrl_c(corpus, column):
    interrupts = [100]

    def interrupt(batch):
        if batch["label"][0] in interrupts:
            interrupts.clear()
            raise KeyboardInterrupt
        return batch

    first, _ = sl.load(corpus, 50, batch_transform=interrupt, workers=0).pipe.split(2)
    cursor, batches = iter(first), []
    with pytest.raises(KeyboardInterrupt):
        batches.extend(cursor)
    assert column([*batches, *cursor]) == list(range(250))


def test_dropping_a_loader_ends_its_threads(corpus, threads):
    gc.disable()
    try:
        batches = iter(sl.load(corpus, 8))
        next(batches)
        started = threads()
        del batches
        for thread in started:
            thread.join(20)
        assert started and not threads()
    finally:
        gc.enable()


def test_a_hundred_breaks_start_no_more_threads(images, column, threads):
    expected = column(sl.load(images, 8, shuffle=True, workers=0))
    with sl.load(images, 8, shuffle=True) as loader:
        for _ in range(100):
            assert column([next(iter(loader))]) == expected[:8]
            loader.set_epoch(0)
        assert (
            len(threads()) <= sum(loader.stats().workers) + 2 + max(available_cores() // 4, 2) + 1
        )
        assert column(loader) == expected


def test_idle_threads_never_wake(corpus, threads):
    def switches():
        return sum(sum(psutil.Process(t.native_id).num_ctx_switches()) for t in threads())

    with sl.load(corpus, 8) as loader:
        next(iter(loader))
        for _ in range(20):  # until the prefetch is full
            before = switches()
            time.sleep(0.6)
            if switches() == before:
                return
    pytest.fail("the threads keep waking")


def test_threads_are_sized_from_this_ranks_share_of_the_cores(corpus, monkeypatch):
    monkeypatch.setattr("shardloader.loader.load.available_cores", lambda: 1)
    assert sl.load(corpus, 8).stats().workers == (1, 1)


@pytest.mark.parametrize("workers", ["'auto'", "(1, 1)"])
def test_no_row_is_lost_to_a_ctrl_c_at_any_moment(corpus, run_script, workers):
    program = f"""
        import random, signal, sys, shardloader as sl
        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None  # as anywhere in Python, one in a destructor is lost
        loader = sl.load(sys.argv[1], 1, shuffle=True, window=50, workers={workers})
        seen, interrupts, armed, longest = [], 0, [], 0.004
        while interrupts < 12:
            batches, seen, epoch = iter(loader), [], loader.epoch
            while loader.epoch == epoch:
                before = len(seen)
                try:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 + random.random() * longest)
                    for batch in batches:
                        seen.append(batch)
                    armed.clear()
                except KeyboardInterrupt:
                    interrupts += 1
                    longest = 0.004 if len(seen) > before else 2 * longest
            assert sorted(batch["label"][0] for batch in seen) == list(range(500))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    run_script(program, corpus)


def test_exit_in_the_middle_of_decoding_is_quiet(tmp_path, run_script):
    for number in range(4):
        pq.write_table(pa.table({"x": np.arange(400_000)}), tmp_path / f"{number}.parquet")
    program = """
        import sys, shardloader as sl
        batches = iter(sl.load(sys.argv[1] + "/*.parquet", 64, window=400_000, cache=False))
        print(len(next(batches)["x"]))
    """
    assert run_script(program, tmp_path) == "64"


def test_forks_at_busy_moments_go_on_by_themselves(images, run_script):
    program = """
        import os, sys, shardloader as sl
        loader = sl.load(sys.argv[1], 8, shuffle=True)
        for epoch in range(4):
            batches = iter(loader)
            kept = [next(batches) for _ in range(1 + 3 * epoch)]
            child = os.fork()
            kept += batches
            whole = sorted(n for batch in kept for n in batch["label"]) == list(range(256))
            whole &= all((b["image"] == b["label"][:, None, None, None]).all() for b in kept)
            if child == 0:
                loader.close()
                os._exit(0 if whole else 1)
            assert whole and os.waitpid(child, 0)[1] == 0
    """
    run_script(program, images, env=NO_FORK_WARNING)


CUT = """
    import faulthandler, os, signal, sys, numpy as np, shardloader as sl
    np.save("rows.npy", np.arange(1, 1 + (4 << 20)).reshape(4096, -1))
    settings = {"shuffle": True, "workers": eval(sys.argv[1]), "memory_budget": 16 << 20}
    batches = iter(sl.load("rows.npy", 8, **settings))
    next(batches)
    exec(sys.argv[2])
    for _ in range(100):  # past the runs that began under the handler before
        next(batches)
    os.truncate("rows.npy", 5000)
    try:
        assert all(batch["data"].all() for batch in batches)
    except sl.DataError as error:
        print(error, flush=True)
"""


@pytest.mark.parametrize("workers", ["'auto'", "0"])
@pytest.mark.parametrize("handler", ["", "faulthandler.enable()"])
def test_a_file_that_shrinks_under_a_read_is_an_error(run_script, workers, handler):
    assert "rows.npy: the file was cut short" in run_script(CUT, workers, handler)


@pytest.mark.parametrize("handler", ["", "faulthandler.enable()"])
def test_any_other_sigbus_still_ends_the_process(script, handler):
    own = """
    np.save("own.npy", np.ones(1 << 16))
    own = np.load("own.npy", mmap_mode="r")
    os.truncate("own.npy", 0)
    own.sum()
    """
    process = script(CUT + own, "'auto'", handler)
    out, err = process.communicate(timeout=100)
    assert "cut short" in out and process.returncode == -signal.SIGBUS
    assert ("Fatal Python error: Bus error" in err) == bool(handler)


def test_the_users_own_handler_still_gets_its_signal(run_script):
    handler = "signal.signal(signal.SIGBUS, lambda *_: print('mine'))"
    out = run_script(CUT + "    signal.raise_signal(signal.SIGBUS)", "'auto'", handler)
    assert "cut short" in out and out.endswith("mine")


def test_no_zeros_are_delivered_from_a_file_that_is_cut_and_put_back_again_and_again(run_script):
    program = """
        import itertools, os, threading, time, numpy as np, shardloader as sl
        np.save("rows.npy", np.arange(1, 1 + (1 << 19)).reshape(512, -1))
        whole, done = open("rows.npy", "rb").read(), threading.Event()
        loader = sl.load("rows.npy", 8, shuffle=True, window=128)
        def spoil():
            while not done.wait(0.01):
                os.truncate("rows.npy", 8192)
                time.sleep(0.002)
                with open("rows.npy", "ab") as file:
                    file.write(whole[8192:])
        (spoiler := threading.Thread(target=spoil)).start()
        errors = 0
        try:
            while errors < 15:
                try:
                    assert all(batch["data"].all() for batch in loader)
                except sl.DataError:
                    errors += 1
                    time.sleep(0.004)
        finally:
            done.set(), spoiler.join()
    """
    run_script(program)


def test_pinning_locks_the_pool(images, run_script):
    program = """
        import re, sys, shardloader as sl
        loader = sl.load(sys.argv[1], 1, pin_memory=True, memory_budget=2**23)
        total = sum(int(batch["image"][0, 0, 0, 0]) for batch in loader)
        locked = int(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1])
        print(total, loader.stats().pinning, locked > 64)
    """
    assert run_script(program, images) == "32640 mlock True"


def test_a_file_sampler_is_only_called_on_the_trainers_thread(corpus):
    callers = set()

    class Sampler:
        def __iter__(self):
            callers.add(threading.current_thread())
            return iter([0, 2])

    files = f"{corpus}/*.npz"
    with sl.DatasetLoader(
        files, Sampler(), None, sl.Rows(50), batchify_fn=len, num_dataset_workers=1
    ) as loader:
        assert [sum(loader) for _ in range(4)] == [127] * 4
    assert callers == {threading.current_thread()}


def test_a_rank_without_a_batch_is_warned_on_its_own_thread(corpus):
    loader = sl.load(corpus, 500, ranks=sl.Ranks(1, 2, "uneven"))
    with pytest.raises(RuntimeWarning, match="rank 1 has none"):  # warnings are errors here
        next(iter(loader))

"""However a program ends or misbehaves, no process or memory stays, and batches do not change."""

import gc
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
IMAGE = (3, 160, 160)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    labels = np.arange(256, dtype=np.uint8)
    np.savez(
        folder / "s.npz",
        label=labels,
        image=np.broadcast_to(labels[:, None, None, None], (256, *IMAGE)),
    )
    return folder


def intact(batch):
    return (batch["image"] == batch["label"][:, None, None, None]).all()


def running(pids, seconds):
    """Those that have not ended within the time. An orphan may stay a zombie in a container."""
    deadline = time.monotonic() + seconds
    while True:
        alive = []
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.01)


TRAINER = """
    import ctypes, json, os, sys, psutil, shardloader as sl
    loader = sl.load(sys.argv[1], 8, workers=(1, 2))
    batches = iter(loader)
    kept = next(batches)
    pids = [child.pid for child in psutil.Process().children()]
"""


@pytest.mark.parametrize("fork", ["1", "os.fork()", "ctypes.CDLL(None).fork()"])
def test_workers_follow_a_killed_trainer_even_if_it_has_forked(images, script, fork):
    trainer = script(
        TRAINER + f"    if {fork}: print(json.dumps(pids), flush=True)\n    sys.stdin.read()",
        images,
    )
    pids = json.loads(trainer.stdout.readline())
    if "ctypes" not in fork:
        os.kill(pids[-1], signal.SIGSTOP)
    trainer.kill()
    assert len(pids) == 3 and running(pids, 2) == []


def test_ctrl_c_gives_one_interrupt_and_no_worker_says_a_word(images, script):
    program = TRAINER + "    print(json.dumps(pids), flush=True)\n    while True: list(loader)"
    trainer = script(
        program,
        images,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pids = json.loads(trainer.stdout.readline())
    os.killpg(trainer.pid, signal.SIGINT)
    _, err = trainer.communicate(timeout=20)
    assert err.count("KeyboardInterrupt") == err.count("Traceback") == 1 and running(pids, 0) == []


@pytest.mark.parametrize("workers_of", ["0", "'auto'", "(0, 1)"])
def test_batches_that_are_alive_to_the_last_print_nothing(images, run_script, workers_of):
    run_script(
        f"""
        import sys, shardloader as sl
        batches = iter(sl.load(sys.argv[1], 8, workers={workers_of}))
        batch = next(batches)
        sys.excepthook = lambda *error: print(batch, batches)
        """,
        images,
    )


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("workers_of", ["'auto'", "(0, 1)"])
def test_a_fork_and_its_parent_do_not_see_each_others_writes(
    images, run_script, workers_of, closed
):
    run_script(
        f"""
        import os, sys, shardloader as sl
        loader = sl.load(sys.argv[1], 8, workers={workers_of})
        image = next(iter(loader))["image"]
        if {closed}:
            loader.close()
        (written, write), (answered, answer) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            image[1] = 99
            os.write(write, b"!"), os.read(answered, 1)
            os._exit(image[:3, 0, 0, 0].tolist() != [0, 99, 2])
        os.read(written, 1)
        image[2] = 77
        os.write(answer, b"!")
        assert os.waitpid(child, 0)[1] == 0 and image[:3, 0, 0, 0].tolist() == [0, 1, 77]
        del image  # its memory is used again
        for batch in () if {closed} else (batch for _ in range(3) for batch in loader):
            assert (batch["image"] == batch["label"][:, None, None, None]).all()
        """,
        images,
        env={**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )


def test_a_crashed_workers_children_end_with_it(corpus, tmp_path, column):
    def crash_once(batch):
        if not (note := tmp_path / "child").exists():
            note.write_text(str(subprocess.Popen(["sleep", "30"]).pid))
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with sl.load(corpus, 50, batch_transform=crash_once, workers=(0, 1)) as loader:
        assert column(loader) == list(range(500))
    assert running([int((tmp_path / "child").read_text())], 5) == []


def test_suspending_the_whole_job_is_no_timeout(corpus, script):
    trainer = script(
        """
        import sys, time, shardloader as sl
        def work(batch):
            sys.stdout.write("working\\n")
            return [time.sleep(0.05) for _ in range(4)]
        print(len(list(sl.load(sys.argv[1], 500, batch_transform=work, workers=(0, 1), timeout=1))))
        """,
        corpus,
    )
    assert trainer.stdout.readline() == "working\n"
    job = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children()]
    for process in job:
        process.suspend()
    time.sleep(1.5)
    for process in job:
        process.resume()
    out, err = trainer.communicate(timeout=20)
    assert ("1" in out, err, trainer.returncode) == (True, "", 0)


def test_exit_without_close_is_silent(images, run_script):
    assert running(json.loads(run_script(TRAINER + "    print(json.dumps(pids))", images)), 0) == []


def test_an_iterator_keeps_its_workers_and_dropping_it_ends_them(corpus, column, workers):
    gc.disable()
    try:
        batches = iter(sl.load(corpus, sl.Buckets(8), workers=(1, 1)))
        assert sorted(column(batches)) == list(range(500)) and len(workers()) == 2
        del batches
        assert workers() == []
    finally:
        gc.enable()


def test_a_hundred_breaks_leave_nothing_behind(images, column, workers):
    def footprint():
        me = psutil.Process()
        return len(workers()), threading.active_count(), me.num_fds()

    expected = column(sl.load(images, 8, shuffle=True, workers=0))
    with sl.load(images, 8, shuffle=True, workers=(1, 2)) as loader:
        next(iter(loader))
        before = footprint()
        for _ in range(100):
            assert column([next(iter(loader))]) == expected[:8]
            loader.set_epoch(0)
        processes, threads, files = footprint()
        assert (processes, files) == before[::2] and loader.stats().memory_bytes < 40 << 20
        assert threads <= before[1] + 2  # those that read large results start when first needed
        assert column(loader) == expected


@pytest.mark.parametrize("unlinked_file", [False, True])
def test_a_batch_never_changes_and_holds_only_its_own_memory(
    images, monkeypatch, tmp_path, unlinked_file
):
    if unlinked_file:
        monkeypatch.setattr("shardloader.memory.libc.memfd_create", lambda name: -1)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    descriptors = psutil.Process().num_fds()
    with sl.load(images, 8, shuffle=True, workers=(1, 2)) as loader:
        kept = [batch for _ in range(3) for step, batch in enumerate(loader) if step == 5]
    assert all(map(intact, kept)) and psutil.Process().num_fds() == descriptors
    maps = psutil.Process().memory_maps()
    shared = sum(m.size for m in maps if "memfd:shardloader" in m.path or "/shardloader-" in m.path)
    assert 0 < shared <= 2 * sum(batch["image"].nbytes for batch in kept)
    assert not list(tmp_path.iterdir())


def test_keeping_only_labels_lets_the_images_memory_be_reused(images):
    with sl.load(images, 8, workers=(1, 1)) as loader:
        kept = [(batch["label"], batch["image"].ctypes.data) for _ in range(20) for batch in loader]
    assert len({address for _, address in kept}) <= 120  # six runs' worth, of 640 batches
    assert np.array_equal(
        np.concatenate([labels for labels, _ in kept]), np.tile(np.arange(256), 20)
    )


def test_a_fork_keeps_its_batches_and_gets_workers_of_its_own(images, run_script):
    run_script(
        TRAINER
        + """
    done, go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(done, 1)
        same = (kept["image"] == kept["label"][:, None, None, None]).all()
        rest = sum(len(batch["label"]) for batch in batches)
        os._exit(0 if same and rest == 248 else 1)
    del kept
    assert sum(len(batch["label"]) for _ in range(3) for batch in loader) == 768
    os.write(go, b"x")
    assert os.waitpid(child, 0)[1] == 0 and len(list(loader)) == 32 and not loader.stats().restarts
    """,
        images,
        env={**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )


def test_two_loaders_threads_holding_locks_and_daemon_processes(corpus, run_script):
    run_script(
        """
        import logging, multiprocessing, sys, threading, shardloader as sl
        def train():
            held = threading.Event()
            def hold():
                logging.lastResort.acquire(), held.set(), threading.Event().wait()
            threading.Thread(target=hold, daemon=True).start()
            held.wait()
            noisy = lambda batch: logging.lastResort.acquire() or batch
            a, b = (sl.load(sys.argv[1], 10, batch_transform=noisy, workers=(1, 1)) for _ in "ab")
            starter = threading.Thread(target=lambda: next(iter(a)))
            starter.start(), starter.join()
            assert all((x["ids"] == y["ids"]).all() for x, y in zip(a, b, strict=True))
            assert a.stats().restarts == 0
        daemon = multiprocessing.get_context("fork").Process(target=train, daemon=True)
        daemon.start(), daemon.join()
        sys.exit(daemon.exitcode)
        """,
        corpus,
    )


def test_thousands_of_large_batches_with_few_descriptors_and_a_small_dev_shm(tmp_path, run_script):
    for shard in range(300):
        rows = np.arange(10 * shard, 10 * shard + 10, dtype=np.int32)
        np.save(tmp_path / f"s{shard}.npy", np.repeat(rows[:, None], 70_000, axis=1))
    small_shm = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
        "-",
    ]
    run_script(
        """
        import resource, shutil, sys, shardloader as sl
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with sl.load(sys.argv[1] + "/*.npy", 1, workers=(2, 2)) as loader:
            kept = list(loader)
        assert len(kept) == 3000 and all((b["data"] == n).all() for n, b in enumerate(kept))
        """,
        tmp_path,
        prefix=small_shm,
    )


@pytest.mark.parametrize("workers_of", ["0", "(1, 1)"])
def test_pinning_locks_memory_or_warns_once_over_the_limit(images, run_script, workers_of):
    program = f"""
        import ctypes, os, re, resource, sys, warnings, shardloader as sl
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (int(sys.argv[2]),) * 2)
        # Root ignores the limit, until it gives up CAP_IPC_LOCK.
        libc, word = ctypes.CDLL(None), ctypes.c_uint32
        header, sets = (word * 2)(0x20080522, 0), (word * 6)()
        libc.capget(header, sets)
        sets[0] &= ~(1 << 14)
        assert libc.capset(header, sets) == 0
        loader = sl.load(sys.argv[1], 1, pin_memory=True, workers={workers_of}, memory_budget=2**23)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            total = sum(int(batch["image"][0, 0, 0, 0]) for batch in loader)
        locked = int(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1])
        print(total, len(caught), loader.stats().pinning, locked > 64)
    """
    assert run_script(program, images, 8 << 20) == "32640 0 mlock True"
    assert run_script(program, images, 16 << 10) == "32640 1 refused False"


def test_workers_start_when_standard_input_is_closed(images, run_script):
    assert (
        run_script("    import os; os.close(0)" + TRAINER + "    print(len(pids))", images) == "3"
    )

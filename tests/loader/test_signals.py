"""The position under signals and threads, and whose draws the global generators give."""

import gc
import json
import random
import re
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
ROWS = 420
FORMS = ["inline", "threads", "processes", "full inline", "full processes"]


@pytest.fixture(scope="module")
def folder(write):
    """Too many shards to be described at once, so that the first scan takes workers."""
    return write([6] * 70, manifest=False)


def make(folder, form):
    if "full" not in form:
        workers = {"inline": 0, "threads": "auto", "processes": (1, 1)}[form]
        return sl.load(folder, sl.Buckets(2, 2), window=60, on_error="skip", workers=workers)
    count = int(form == "full processes")
    return sl.DatasetLoader(
        f"{folder}/*.npz",
        "random",
        None,
        sl.Rows(2),
        batchify_fn=lambda rows: {"label": np.array([row[1] for row in rows])},
        num_dataset_workers=count,
        num_batch_workers=count,
    )


@contextmanager
def signalled(handler, pause):
    """Calls `handler(frame)` on this thread, after random pauses of up to that many seconds."""
    done, main = threading.Event(), threading.get_ident()

    def send():
        while not done.wait(pause * random.random()):
            signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda _, frame: handler(frame))
    interval, sender = sys.getswitchinterval(), threading.Thread(target=send)
    sys.setswitchinterval(1e-5)
    sender.start()
    try:
        yield
    finally:
        done.set(), sender.join()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGUSR1, previous)


def labels(batches):
    return [batch["label"].tolist() for batch in batches]


@pytest.mark.parametrize("form", FORMS)
def test_a_state_may_be_saved_at_any_moment_by_a_handler_and_a_thread(folder, form):
    reference = make(folder, "full inline" if "full" in form else "inline")
    epochs, seen, saved, done = [labels(reference), labels(reference)], [], {}, threading.Event()
    saving = threading.Lock()

    def save():
        before, state = len(seen), loader.state_dict()
        steps = len(epochs[0]) if state["epoch"] else sum(n for _, n in state["splits"])
        saved[json.dumps(state)] = steps, before <= steps <= len(seen) + 1

    def handle(frame):
        if saving.acquire(blocking=False):  # or slow handlers would pile up
            save(), saving.release()

    def save_often():
        while not done.wait(0.001):
            save()

    with make(folder, form) as loader, signalled(handle, 0.002):
        (saver := threading.Thread(target=save_often)).start()
        try:
            assert len(loader) == len(epochs[0])
            for batch in loader:
                seen.append(batch["label"].tolist())
                time.sleep(0.0001)
        finally:
            done.set(), saver.join()
    assert seen == epochs[0] and len(saved) > 3 and all(right for _, right in saved.values())
    for state in [*list(saved)[:2], *random.sample(list(saved), 3)]:
        reference.load_state_dict(json.loads(state))
        assert labels(reference) == (
            epochs[1] if json.loads(state)["epoch"] else seen[saved[state][0] :]
        )


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a file or socket that was just opened
@pytest.mark.parametrize("form", FORMS)
def test_the_epoch_goes_on_after_interrupts_at_random_moments(folder, form, request, monkeypatch):
    # Python drops an interrupt that hits a callback of the garbage collector, or a generator that
    # is being closed. The hook is a builtin, since one written in Python could be hit in turn.
    monkeypatch.setattr(sys, "unraisablehook", (dropped := []).append)
    expected = labels(make(folder, "full inline" if "full" in form else "inline"))
    delivered, left = [], [first := 3 if "processes" in form else 12]

    def interrupt(frame):
        names = []
        while frame.f_code.co_name != request.node.originalname:
            names.append(frame.f_code.co_qualname)
            frame = frame.f_back
        # Finalizers and the test's own lines are not under test.
        ours = "_Pass.__next__" in names and not re.search("__del__|remove|cb|finalize", str(names))
        if left[0] and ours and random.random() < (0.3 if delivered or left[0] == first else 0.02):
            left[0] -= 1
            raise KeyboardInterrupt

    with make(folder, form) as loader, signalled(interrupt, 0.001):
        while left[0]:
            loader.set_epoch(0), delivered.clear()
            batches = iter(loader)
            while True:
                with suppress(KeyboardInterrupt):
                    delivered.extend(batches)
                    break
            assert labels(delivered) == expected
    gc.collect()
    assert not [each for each in dropped if each.exc_type is not KeyboardInterrupt]


@pytest.mark.parametrize("form", FORMS)
def test_threads_on_one_iterator_get_every_row_once(folder, column, form):
    shares = [[] for _ in range(3)]
    with make(folder, form) as loader, signalled(id, 1):  # for its frequent switches
        batches = iter(loader)
        threads = [threading.Thread(target=share.extend, args=(batches,)) for share in shares]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert (loader.epoch, loader.stats().rows) == (1, ROWS)
    assert sorted(column(batch for share in shares for batch in share)) == list(range(ROWS))


@pytest.mark.parametrize("form", ["load", "load with workers", "full", "full with workers"])
def test_a_prefetched_loader_and_the_trainer_keep_their_own_draws(corpus, caplog, form):
    def noise(_):
        time.sleep(0.001)
        return np.random.rand() + random.random()

    def train(batches):
        np.random.seed(7), random.seed(7)
        return [(batch, noise(None)) for batch in batches]

    count = int("workers" in form)
    if "load" in form:
        loader = sl.load(corpus, 50, batch_transform=noise, workers=(0, count))
    else:
        arguments = None, sl.Rows(50), None, None, noise, count, count
        loader = sl.DatasetLoader(f"{corpus}/*.npz", "random", *arguments)
    with loader:
        assert train(loader.pipe.prefetch().cursor(0)) == train(loader)
    assert ("reads nothing ahead" in caplog.text) == (not count)


def test_a_transform_that_imports_torch_is_called_once_a_row(corpus, run_script):
    run_script(
        """
        import random, sys, shardloader as sl
        calls = []
        def noise(row):
            import torch
            calls.append(int(row["label"]))
            return {"noise": torch.rand(1).item() + random.random()}
        def epoch():
            loader = sl.load(sys.argv[1], 100, transform=noise, workers=0)
            return [batch["noise"].tolist() for batch in loader]
        first = epoch()
        assert calls == list(range(500)) and epoch() == first
        import torch
        from shardloader.execution.generators import _torch_import
        assert torch.get_rng_state().equal(_torch_import.unseeded)
        """,
        corpus,
    )

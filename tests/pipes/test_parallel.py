import itertools
import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from shardloader import pipes
from shardloader.errors import WorkerError
from shardloader.pipes.runs import Autoscaler


def outcomes(cursor):
    """Each element, or the exception in its place."""
    seen = []
    while True:
        try:
            seen.append(next(cursor))
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(error)


def test_the_stream_does_not_depend_on_workers():
    def draws(**how):
        return pipes.iterable(range(300)).map(
            lambda x: (x, random.random(), np.random.rand()), **how
        )

    before = random.getstate(), np.random.get_state()[1].tolist()
    expected = list(draws(seed=0))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert len({draw for _, draw, _ in expected}) == 300
    assert expected not in (list(draws(seed=1)), list(draws(seed=0).cursor(1)))
    assert list(draws(workers="auto")) == expected

    with iter(draws(workers=2)) as cursor:
        assert list(itertools.islice(cursor, 20)) == expected[:20]
        state = cursor.state_dict()
    assert state["rank 0 of 1"][1]["values"]["backlog"], "elements are in flight"
    for how in ({"workers": 1}, {"seed": 0}):
        resumed = iter(draws(**how))
        resumed.load_state_dict(state)
        assert list(resumed) == expected[20:]


def test_two_maps_in_a_chain_draw_different_numbers():
    pipe = pipes.iterable([0]).map(lambda x: random.random(), seed=0)
    ((one, other),) = pipe.map(lambda x: (x, random.random()), seed=0)
    assert one != other


def test_threads_run_at_once_and_keep_the_order():
    second_is_done = threading.Event()

    def wait_for_the_next(x):
        if x == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return x

    assert list(pipes.iterable(range(50)).map(wait_for_the_next, 2, True)) == list(range(50))


def test_large_arrays_are_the_readers_own():
    scratch = np.zeros(1 << 17)

    def refill(x):
        scratch[:] = x
        return scratch

    arrays = list(pipes.iterable(range(30)).map(refill, workers=1))
    arrays[0] += 7
    assert [(a[0], a[-1]) for a in arrays] == [(7, 7)] + [(x, x) for x in range(1, 30)]


@pytest.mark.parametrize("how", [{}, {"seed": 0}, {"workers": 1}, {"workers": 2, "threads": True}])
def test_errors_come_at_their_place(how):
    source = pipes.iterable(range(40)).map(lambda x: {}[x] if x == 20 else x)
    seen = outcomes(iter(source.map(lambda x: x + 0 // (x - 25), **how).prefetch()))
    assert (type(seen[20]), type(seen[25])) == (KeyError, ZeroDivisionError)
    assert seen[:20] + seen[21:25] + seen[26:] == [x for x in range(40) if x not in (20, 25)]
    assert "at element 25;" in seen[25].__notes__[0]


def test_what_cannot_travel_fails_alone():
    items = [*range(20), threading.Lock(), *range(21, 30)]
    pipe = pipes.iterable(items).map(lambda x: threading.Lock() if x == 24 else x, workers=1)
    seen = outcomes(iter(pipe))
    assert [i for i, x in enumerate(seen) if x != i] == [20, 24]
    assert all("pickle" in str(seen[i]) for i in (20, 24))


def test_a_dead_worker_costs_no_element():
    cursor = iter(pipes.iterable(range(5000)).map(lambda x: (x, os.getpid()), workers=1))
    _, pid = next(cursor)
    os.kill(pid, signal.SIGKILL)
    assert [x for x, _ in cursor] == list(range(1, 5000))
    assert cursor.work().restarts == 1


@pytest.mark.extras
@pytest.mark.parametrize(
    ("accident", "timeout", "message"),
    [(lambda: os._exit(3), None, "killed 3 workers"), (lambda: time.sleep(600), 3, "timeout")],
)
def test_an_element_that_kills_or_hangs_is_named(accident, timeout, message):
    pipe = pipes.iterable(range(30)).map(lambda x: accident() if x == 17 else x, 1, timeout=timeout)
    seen = outcomes(iter(pipe))
    error = seen.pop(17)
    assert type(error) is WorkerError
    assert str(error).startswith("element 17") and message in str(error)
    assert seen == [x for x in range(30) if x != 17]


@pytest.mark.parametrize("ending", ["close", "exhaust", "drop"])
@pytest.mark.parametrize("threaded", [False, True])
def test_workers_and_threads_end_with_the_cursor(ending, threaded):
    pipe = pipes.iterable(itertools.count).map(lambda x: os.getpid(), workers=1)
    before = set(threading.enumerate())
    cursor = iter((pipe.prefetch() if threaded else pipe).take(3))
    worker = psutil.Process(next(cursor))
    threads = set(threading.enumerate()) - before
    assert len(threads) == 1 + threaded  # one reads the replies
    if ending == "close":
        cursor.close()
    elif ending == "exhaust":
        list(cursor)
    else:
        del cursor
    for thread in threads:
        thread.join()
    assert not worker.is_running()


def test_prefetch_reads_ahead_up_to_its_bound():
    read, filled = [], threading.Event()

    def note(x):
        read.append(x)
        if x == 3:
            filled.set()

    with iter(pipes.iterable(itertools.count).map(note).prefetch(3)) as cursor:
        next(cursor)
        assert filled.wait(60)
        cursor.state_dict()  # waits for the element being read
        assert read == [0, 1, 2, 3]
        (level,) = cursor.stats()["iter.Prefetcher"]
    assert (level.size, level.peak, level.capacity) == (3, 3, 3)


def test_pinning_locks_the_memory_of_workers_upstream():
    def locked_kib():
        return int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    arrays = pipes.iterable(range(3)).map(lambda x: np.full(1 << 15, x), workers=1)
    before = locked_kib()
    with iter(arrays.convert("numpy", pin_memory=True)) as cursor:
        array = next(cursor)
        assert locked_kib() - before >= array.nbytes // 1024


@pytest.mark.parametrize(("threads", "enough"), [(True, 3), (False, 2)])
def test_auto_adds_workers_while_the_reader_waits(threads, enough):
    slow = pipes.iterable(itertools.count).map(lambda x: time.sleep(0.01) or x, "auto", threads)
    with iter(slow) as cursor:
        for position, element in enumerate(cursor):
            assert element == position
            if cursor.work().workers >= enough:
                break


def test_auto_settles_on_enough_workers_and_lets_idle_ones_go():
    scaler, now = Autoscaler(most=16), 0.0

    def settle(needed):
        nonlocal now
        for _ in range(40):
            now += 1
            working = min(needed, scaler.workers)
            scaler.record(now, waited=1 - working / needed, busy=working)
        return scaler.workers

    assert 5 <= settle(5) <= 6
    assert settle(100) == 16
    assert settle(0.2) == 1

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import shardloader as sl
from shardloader.execution.dispatch import RunSizer
from shardloader.execution.processes.executor import ProcessExecutor
from shardloader.execution.task import Keep, freeze, report_progress


@pytest.fixture(scope="module")
def executor():
    with ProcessExecutor("context", {"first": 1, "second": 1}) as executor:
        yield executor


def test_arrays_of_every_kind_arrive_equal_and_writable(executor):
    frozen = np.arange(100_000)
    frozen.flags.writeable = False
    arrays = [
        frozen,
        frozen[:5],
        frozen[::-2],
        np.zeros((0, 3)),
        np.array(1.5),
        np.ones(3, "M8[s]"),
        np.ones(2, "i4,f8"),
        np.array([None]),
    ]
    for sent, back in zip(
        arrays, executor.submit("second", lambda _, x: x, arrays).result(), strict=True
    ):
        assert np.array_equal(sent, back) and (sent.dtype, sent.shape) == (back.dtype, back.shape)
        assert back.flags.writeable


def test_a_kept_value_is_shared_and_a_reader_cannot_change_it_for_others(executor):
    held = executor.submit("first", lambda _: Keep(np.zeros(100_000), "summary")).result()
    assert held.summary == "summary"
    assert (
        executor.submit("second", lambda _, h: h.get().__iadd__(1).sum(), held).result() == 100_000
    )
    assert held.get().sum() == 0


def test_a_frozen_value_is_safe_from_later_changes(executor):
    def reuse(_):
        buffer = np.zeros(100_000)
        return [freeze(buffer.__iadd__(1)) for _ in range(3)]

    assert [array[0] for array in executor.submit("first", reuse).result()] == [1, 2, 3]


def test_exceptions_keep_their_type_whatever_their_constructor():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fail(kind):
        raise kind(1, 2)

    with (
        ProcessExecutor(Odd, {"tier": 1}) as executor,
        pytest.raises(Odd, match="1 and 2") as caught,
    ):
        executor.submit("tier", fail).result()
    assert "raise kind(1, 2)" in caught.value.__notes__[-1]


def test_what_cannot_be_pickled_is_an_error_with_the_workers_traceback(executor):
    def fail(_):
        raise ValueError(threading.Lock())

    with pytest.raises(sl.WorkerError, match=r"(?s)ValueError.*raise ValueError"):
        executor.submit("first", fail).result()
    with pytest.raises(sl.WorkerError, match=r"(?s)cannot be pickled.*lock.*Traceback"):
        executor.submit("first", lambda _: threading.Lock()).result()
    with pytest.raises(sl.WorkerError, match="cannot go to a worker"):
        executor.submit("first", lambda _, lock: None, threading.Lock())


def test_exit_and_stop_iteration_do_not_pass_for_the_end(executor):
    with pytest.raises(sl.WorkerError, match="SystemExit"):
        executor.submit("first", lambda _: exit(0)).result()
    with pytest.raises(RuntimeError, match="StopIteration"):
        executor.submit("first", lambda _: next(iter(()))).result()


def test_a_worker_killed_mid_message_is_replaced(tmp_path):
    def half_a_reply(flag):
        if not flag.exists():
            flag.touch()
            os.write(int(psutil.Process().cmdline()[-2]), b"\0\0\1\0half")
            os.kill(os.getpid(), signal.SIGKILL)
        return "whole"

    with ProcessExecutor(tmp_path / "flag", {"tier": 1}) as executor:
        tasks = [executor.submit("tier", half_a_reply) for _ in range(3)]
        assert [task.result() for task in tasks] == ["whole"] * 3
        assert executor.restarts == 1


def test_only_the_task_that_crashes_is_given_up():
    def crash(_):
        report_progress(3, 4)
        os.kill(os.getpid(), signal.SIGSEGV)

    with ProcessExecutor(None, {"tier": 1}) as executor:
        bad, good = (
            executor.submit("tier", crash, label="the bad one"),
            executor.submit("tier", bool),
        )
        with pytest.raises(sl.WorkerError, match=r"the bad one killed 3 workers \(SIGSEGV\)"):
            bad.result()
        assert (bad.progress, good.result(), executor.restarts) == ((3, 4), False, 3)


def test_workers_that_cannot_start_are_an_error_not_a_loop():
    class Fatal:
        def __reduce__(self):
            return os._exit, (9,)

    with (
        ProcessExecutor(Fatal(), {"tier": 1}) as executor,
        pytest.raises(sl.WorkerError, match="exit status 9"),
    ):
        executor.submit("tier", bool).result()


def test_a_tier_grows_and_shrinks_without_losing_a_task():
    with ProcessExecutor(None, {"tier": 1}) as executor:
        executor.resize("tier", 2)
        tasks = [executor.submit("tier", lambda _: os.getpid()) for _ in range(4)]
        executor.resize("tier", 1)
        assert len({task.result() for task in tasks}) == 2
        assert len(executor.pids) == 1


def test_runs_grow_until_time_or_bytes_stop_them():
    def settled(seconds, nbytes):
        sizer = RunSizer()
        for _ in range(9):
            sizer.record(sizer.size, sizer.size * seconds, sizer.size * nbytes)
        return sizer.size

    assert settled(1e-6, 8 << 10) == 1536
    assert settled(0.0039, 100) == 10
    assert settled(1.0, 100) == settled(1e-6, 1 << 30) == 1

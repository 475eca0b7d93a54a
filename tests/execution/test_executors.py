"""What every executor does alike, and the ordered dispatcher."""

import itertools
import threading
from functools import partial

import pytest

import shardloader as sl
from shardloader.execution.dispatch import OrderedDispatcher, ordered_map
from shardloader.execution.executor import InlineExecutor, ThreadExecutor
from shardloader.execution.processes.executor import ProcessExecutor
from shardloader.execution.task import Keep


@pytest.fixture(
    scope="module",
    params=[(InlineExecutor, 0), (ThreadExecutor, 2), (ProcessExecutor, 1)],
    ids=["inline", "threads", "processes"],
)
def executor(request):
    kind, count = request.param
    with kind(10, {"first": count, "second": count, "here": 0}) as executor:
        yield executor


def test_results_come_in_order_and_an_error_at_its_place(executor):
    start = partial(executor.submit, "first", lambda context, n: context // (5 - n))
    results = ordered_map(start, range(9), 3)
    assert list(itertools.islice(results, 5)) == [2, 2, 3, 5, 10]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_kept_value_passes_between_tiers(executor):
    for maker, reader in itertools.permutations(["first", "second", "here"], 2):
        kept = executor.submit(maker, lambda context: Keep([context], "summary")).result()
        found = executor.submit(reader, lambda _, shared: shared.get(), kept).result()
        assert (kept.summary, found) == ("summary", [10])


def test_a_tier_of_no_workers_runs_on_the_thread_that_asks(executor):
    future = executor.submit("here", lambda _: threading.get_ident())
    assert not future.done and future.result() == threading.get_ident()


def test_then_replaces_the_result_or_the_error(executor):
    doubled = executor.submit("first", int, then=lambda future: 2 * future.outcome())
    mended = executor.submit("first", len, then=lambda future: "mended")
    assert (doubled.result(), mended.result()) == (20, "mended")


def test_closing_fails_the_tasks_that_wait_for_a_thread():
    executor, begun, gate = ThreadExecutor(None, {"tier": 1}), threading.Event(), threading.Event()
    running = executor.submit("tier", lambda _: begun.set() or gate.wait())
    waiting = executor.submit("tier", bool)
    begun.wait()
    executor.close(0)
    gate.set()
    assert running.result() is True
    with pytest.raises(sl.WorkerError, match="closed"):
        waiting.result()


def test_a_dispatcher_on_a_thread_draws_up_to_its_depth_ahead_of_the_reader():
    drawn = threading.Semaphore(0)

    def items():
        for number in range(5):
            drawn.release()
            yield number
        raise KeyError("at its place")

    with ThreadExecutor(None, {"tier": 1}) as threads:
        dispatcher = OrderedDispatcher(items(), 2)
        dispatcher.draw_on(threads, "tier")
        assert drawn.acquire() and drawn.acquire() and not drawn.acquire(timeout=0.1)
        assert next(dispatcher) == 0 and drawn.acquire() and not drawn.acquire(timeout=0.1)
        assert list(itertools.islice(dispatcher, 4)) == [1, 2, 3, 4]
        with pytest.raises(KeyError):
            next(dispatcher)
        assert list(dispatcher) == []


def test_an_observer_that_raises_fails_the_task_and_not_the_worker():
    with ThreadExecutor(None, {"tier": 1}) as executor:
        executor.observers.append(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            executor.submit("tier", bool).result()
        executor.observers.clear()
        assert executor.submit("tier", bool).result() is False

import pytest

from shardloader.execution.executor import ThreadExecutor


def test_an_observer_that_raises_fails_the_task_and_not_the_worker():
    with ThreadExecutor(None, {"tier": 1}) as executor:
        executor.observers.append(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            executor.submit("tier", bool).result()
        executor.observers.clear()
        assert executor.submit("tier", bool).result() is False

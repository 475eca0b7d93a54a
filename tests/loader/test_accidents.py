"""Workers that die, hang or raise, and shards that go bad."""

import contextlib
import gc
import os
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("workers_of", [(1, 1), (2, 2)])
def test_killed_workers_leave_the_stream_as_it_was(corpus, plain, workers, caplog, workers_of):
    settings = {
        "shuffle": True,
        "window": 40,
        "cache": False,
        "transform": lambda row: {**row, "r": np.random.rand()},
    }
    expected = plain(sl.load(corpus, sl.Buckets(4, 2), workers=0, **settings))
    batches, killed = [], set()
    with sl.load(corpus, sl.Buckets(4, 2), workers=workers_of, **settings) as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            for victim in {0: workers(), 30: workers()[:1], 60: workers()[-1:]}.get(step, []):
                victim.kill()
                killed.add(victim.pid)
        assert plain(batches) == expected
        assert loader.stats().restarts == len(killed) == len(caplog.records)
    assert all("ended (SIGKILL) and is replaced" in record.message for record in caplog.records)


def test_workers_killed_while_starting_are_replaced(corpus, tmp_path, column):
    def die_twice():
        for attempt in range(2):
            if not (tmp_path / str(attempt)).exists():
                (tmp_path / str(attempt)).touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return dict

    class Transform(dict):
        __call__ = dict

        def __reduce__(self):
            return die_twice, ()

    with sl.load(corpus, 50, transform=Transform(a=1), workers=(0, 1)) as loader:
        assert column(loader) == list(range(500)) and loader.stats().restarts == 2


def until_error(loader, error, cause):
    batches = []
    with loader, pytest.raises(error, match=cause) as caught:
        batches.extend(loader)
    return batches, caught.value


def test_a_row_that_always_crashes_is_named_after_the_batches_before_it(corpus, column):
    def crash(row):
        if row["label"] == 303:
            os.kill(os.getpid(), signal.SIGSEGV)
        return row

    loader = sl.load(corpus, 10, transform=crash, workers=(0, 1), window=10_000)
    batches, _ = until_error(loader, sl.WorkerError, r"s3\.npz, row 176: .*3 workers \(SIGSEGV\)")
    assert column(batches) == list(range(300))


@pytest.mark.parametrize(
    "stick", [lambda: threading.Event().wait(), lambda: os.kill(os.getpid(), signal.SIGSTOP)]
)
def test_a_stuck_or_stopped_worker_is_ended_and_its_shard_named(corpus, tmp_path, stick):
    def transform(row):
        if row["label"] == 121:
            (tmp_path / str(os.getpid())).touch()
            stick()
        return row

    loader = sl.load(corpus, 10, transform=transform, workers=(0, 1), timeout=1)
    with loader:
        with pytest.raises(sl.WorkerError, match=r"s2\.npz, row 1: .*timeout of 1 s"):
            list(loader)
        assert not psutil.pid_exists(min(int(path.name) for path in tmp_path.iterdir()))


def test_a_stuck_dataset_fn_names_its_file(corpus):
    loader = sl.DatasetLoader(
        f"{corpus}/s0.npz",
        [0],
        lambda _: threading.Event().wait(),
        sl.Rows(1),
        num_dataset_workers=1,
        timeout=0.3,
    )
    until_error(loader, sl.WorkerError, r"s0\.npz passed the timeout")


@pytest.mark.parametrize("workers_of", [0, (1, 2)])
def test_an_exception_keeps_its_type_and_its_place_and_gains_the_row(corpus, column, workers_of):
    class Unlucky(Exception):
        pass

    def transform(row):
        if row["label"] == 333:
            raise Unlucky("no")
        return row

    loader = sl.load(corpus, 10, transform=transform, workers=workers_of)
    batches, error = until_error(loader, Unlucky, r"in transform, on .*s4\.npz, row 6")
    assert column(batches) == list(range(330)) and loader.state_dict()["splits"] == [[1, 33]]
    assert str(error) == "no"
    assert not workers_of or 'raise Unlucky("no")' in error.__notes__[-1]


def test_a_batch_that_cannot_be_pickled_is_an_error_in_its_place(corpus):
    def spoil(batch):
        return threading.Lock() if batch["label"][0] == 200 else batch

    loader = sl.load(corpus, 10, batch_transform=spoil, workers=(0, 1))
    assert len(until_error(loader, sl.WorkerError, r"(?s)cannot be pickled.*Traceback")[0]) == 20


def test_skipping_drops_and_counts_bad_rows_and_batches(corpus, column, caplog):
    def transform(row):
        return {**row, "x": 1 // int(row["label"] % 100)}

    def whole(batch):
        return batch if batch["label"][0] != 250 else {}["key"]

    with sl.load(
        corpus, 10, transform=transform, batch_transform=whole, on_error="skip", workers=(0, 2)
    ) as loader:
        assert column(loader) == [n for n in range(500) if n % 100 and n // 10 != 25]
        assert loader.stats().skipped_rows == 15 and loader.epoch == 1
    assert len(caplog.records) == 6 and "ZeroDivisionError" in caplog.records[0].message


@pytest.mark.parametrize("workers_of", [0, (1, 1)])
def test_skipped_rows_are_counted_as_their_batches_are_delivered(corpus, workers_of):
    def transform(row):
        return {"x": 1 // int(row["label"] % 5)}

    with sl.load(corpus, 10, transform=transform, on_error="skip", workers=workers_of) as loader:
        assert [loader.stats().skipped_rows for _ in loader] == list(range(2, 101, 2))


def test_skipping_everything_is_an_error(corpus):
    until_error(
        sl.load(corpus, 50, transform=lambda row: 1 / 0, on_error="skip", workers=0),
        sl.DataError,
        "nothing is left",
    )


def test_a_skip_that_would_cost_a_rank_a_step_raises_if_no_batch_can_be_repeated(corpus, column):
    def make(bad):
        def transform(row):
            return row if row["label"] not in bad else None

        return sl.load(
            corpus, 10, transform=transform, on_error="skip", workers=0, ranks=sl.Ranks(0, 2)
        )

    assert len(column(make(range(20, 29)))) == 241
    assert len(list(make(range(20, 30)))) == 25
    assert not until_error(make(range(500)), sl.DataError, "cost rank 0 a step")[0]


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("size", [0, 40, 1500])
def test_a_shard_cut_short_is_named_or_skipped(write, column, caplog, manifest, size):
    folder = write([50] * 3, manifest=manifest)
    os.truncate(folder / "s1.npz", size)
    with pytest.raises(sl.DataError, match=r"s1\.npz: .*(cut short|empty)"):
        list(sl.load(folder, 10, workers=0))
    for recipe in (10, sl.Buckets(4), sl.Packed(40, 2)):
        loader = sl.load(folder, recipe, shuffle=True, on_error="skip", workers=0)
        assert sorted(set(column(loader))) == [*range(50), *range(100, 150)]
        assert (loader.stats().skipped_shards, loader.epoch) == (1, 1)
    assert len(caplog.records) == 3


@pytest.mark.parametrize("workers_of", [0, (1, 1)])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(os.unlink, "deleted"), (lambda path: os.truncate(path, 5000), "cut short")],
)
def test_a_shard_that_goes_bad_mid_epoch_is_named_or_skipped(
    tmp_path, column, workers_of, damage, cause
):
    def damaged_after_one_batch(**settings):
        for number in range(3):
            np.save(tmp_path / f"s{number}.npy", np.arange(100_000) + 100_000 * number)
        with sl.load(tmp_path, 100, shuffle=True, workers=workers_of, **settings) as loader:
            batches = iter(loader)
            first = next(batches)
            damage(tmp_path / "s1.npy")
            return np.array(column([first, *batches], "data")), loader.stats()

    with pytest.raises(sl.DataError, match=rf"s1\.npy: the file was {cause}"):
        damaged_after_one_batch()
    rows, stats = damaged_after_one_batch(on_error="skip")
    assert np.array_equal(np.sort(rows[rows // 100_000 != 1]), np.r_[:100_000, 200_000:300_000])
    assert (len(set(rows)) + stats.skipped_rows, stats.skipped_shards) == (300_000, 1)


def test_the_full_form_notices_a_shortened_file_too(tmp_path):
    def run(**settings):
        for number in range(2):
            np.save(tmp_path / f"s{number}.npy", np.full(100_000, number))
        batches = iter(
            sl.DatasetLoader(f"{tmp_path}/*", "sequential", None, sl.Rows(1000), **settings)
        )
        next(batches)
        os.truncate(tmp_path / "s0.npy", 100)
        return list(batches)

    with pytest.raises(sl.DataError, match=r"s0\.npy: the file was cut short"):
        run()
    assert np.sum(run(on_error="skip")) == 100_000


def test_the_timeout_is_for_a_batch_not_for_a_run_of_them(corpus):
    def slow_later(batch):
        threading.Event().wait(0.1 * (400 <= batch["label"][0] < 420))
        return batch

    with sl.load(corpus, 1, batch_transform=slow_later, workers=(0, 1), timeout=1.2) as loader:
        assert len(list(loader)) == 500


def test_a_loader_dropped_after_an_error_ends_its_workers_at_once(corpus, workers):
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            list(sl.load(corpus, 9, transform=lambda row: 1 / 0, workers=(0, 1)))
        # The thread that read the reply may let go of the error a moment later.
        deadline = time.monotonic() + 20
        while workers() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert workers() == []
    finally:
        gc.enable()


def test_what_only_the_settings_refuse_is_never_skipped(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(3))
    np.savez_compressed(tmp_path / "b.npz", x=np.zeros(200_000))
    with pytest.raises(sl.DataError, match=r"b\.npz.*1,600,\d+ bytes.*1,000,000"):
        list(sl.load(tmp_path, 8, on_error="skip", memory_budget=10**6, workers=0))
    np.savez(tmp_path / "b.npz", x=np.array([None]))
    with pytest.raises(sl.DataError, match="allow_pickle"):
        list(sl.load(tmp_path, 8, on_error="skip", workers=0))


@pytest.mark.parametrize("workers_of", [0, (0, 1)])
def test_a_traceback_shows_few_frames_and_closing_ends_the_pipes_workers(
    corpus, workers, workers_of
):
    with sl.load(corpus, 100, transform=lambda row: 1 / 0, workers=workers_of) as loader:
        _, error = until_error(loader, ZeroDivisionError, "division")
    assert "".join(traceback.format_exception(error)).count('  File "') <= 6
    with sl.load(corpus, 100, workers=workers_of) as loader:
        pipe = loader.pipe.map(len)
        assert list(pipe) == [3] * 5
    assert workers() == []

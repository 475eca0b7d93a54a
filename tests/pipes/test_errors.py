import dataclasses
import inspect
import json
import pickle
import traceback

import pytest

import shardloader as sl
from shardloader import pipes
from shardloader.errors import ConfigError


class Passing(pipes.IterPipe):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    class Cursor(pipes.Cursor):
        def start(self):
            self.source = self.open(self.pipe.source)

        def next(self):
            return next(self.source)


def twenty_more(pipe):
    for _ in range(5):
        pipe = Passing(Passing(pipe)).map(lambda x: x).prefetch()
    return pipe


def failure(kind, fn, *args):
    """The one note of the error, and the names of its frames below the caller's."""
    with pytest.raises(kind) as caught:
        fn(*args)
    assert type(caught.value) is kind
    (note,) = caught.value.__notes__
    return note, [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)][1:]


def parse(text):
    return int(text)


@pytest.mark.parametrize("threads", [0, 2])
def test_an_error_keeps_its_type_and_points_at_the_stage(threads):
    line = inspect.currentframe().f_lineno + 1
    pipe = pipes.iterable("12x4").map(parse, threads, threads=True)
    note, frames = failure(ValueError, list, twenty_more(pipe))
    assert (
        note == f"Raised in stage {pipe!r} at element 2; the stage was built at {__file__}:{line}"
    )
    assert frames == ["parse"]


def test_the_same_holds_across_processes():
    def divide(x):
        return 1 // x

    pipe = pickle.loads(pickle.dumps(pipes.iterable([1, 0]).map(divide, workers=1)))
    with pytest.raises(ZeroDivisionError) as caught:
        list(twenty_more(pipe))
    note, in_worker = caught.value.__notes__
    assert note.startswith("Raised in stage iter.Mapper(divide, workers=1) at element 1;")
    assert f"built at {__file__}:" in note
    assert len(traceback.extract_tb(caught.value.__traceback__)) == 1
    assert in_worker.count('File "') == 1
    assert "in divide" in in_worker


def test_a_saved_error_names_one_stage_even_if_it_pickles_without_its_attributes():
    cursor = iter(pipes.iterable("1x").map(json.loads).map(str, 1, threads=True))
    assert next(cursor) == "1"
    with pytest.raises(json.JSONDecodeError) as caught:
        next(pickle.loads(pickle.dumps(cursor)))
    named = [note for note in caught.value.__notes__ if "Raised in stage" in note]
    assert [note.split()[3] for note in named] == ["iter.Mapper(loads)"]


def test_a_users_own_note_is_not_taken_for_that_of_a_stage():
    def fail(x):
        error = KeyError(x)
        error.add_note("Raised in stage two of my own work")
        raise error

    with pytest.raises(KeyError) as caught:
        list(pipes.iterable([1]).map(fail))
    assert "iter.Mapper(fail) at element 0" in caught.value.__notes__[0]


def test_the_same_holds_for_len_and_indexing():
    class Broken(pipes.MapPipe):
        def __len__(self):
            raise OSError("no index")

        def __getitem__(self, index):
            raise KeyError(index)

    note, frames = failure(OSError, len, twenty_more(Broken().map(str).to_iter()))
    assert "map.Broken() in len();" in note
    assert frames == ["__len__"]
    note, frames = failure(
        KeyError, pickle.loads(pickle.dumps(Broken())).map(str).__getitems__, "k"
    )
    assert "map.Broken() at index 'k';" in note
    assert frames == ["__getitem__"]
    note, frames = failure(TypeError, len, twenty_more(pipes.iterable([]).filter(bool)))
    assert "iter.Filter(bool) in len();" in note
    assert frames == []


def test_the_note_gives_the_input_position_and_the_pass():
    cursor = pipes.iterable("001x").filter(parse).cursor(3)
    note, _ = failure(ValueError, list, cursor)
    assert "iter.Filter(parse) at element 1 of pass 3, after input element 3;" in note


def test_a_users_stage_is_blamed_like_any_other():
    note, frames = failure(AttributeError, iter, twenty_more(Passing("not a pipe")))
    assert "iter.Passing() while starting;" in note
    assert frames == ["start"]


def test_the_switch_shows_every_frame(monkeypatch):
    monkeypatch.setenv("SHARDLOADER_FULL_TRACEBACKS", "1")
    _, frames = failure(ValueError, list, twenty_more(pipes.iterable("x").map(parse)))
    assert frames.count("next") >= 21


@pytest.mark.parametrize(
    "stage",
    [
        lambda p, fn: p.map(fn),
        lambda p, fn: p.map(fn, 1, threads=True),
        lambda p, fn: p.filter(fn),
        lambda p, fn: p.flat_map(fn),
        lambda p, fn: p.batch(2, fn),
        lambda p, fn: p.batch(20, fn),
        lambda p, fn: p.bucket(2, int, fn),
        lambda p, fn: p.demux(2, fn)[0],
        lambda p, fn: p.to_map().map(fn),
    ],
)
def test_stop_iteration_in_a_function_does_not_end_the_stream(stage):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(stage(pipes.iterable(range(9)), lambda x: next(iter(()))))


def test_zip_stays_in_step_and_batch_loses_nothing_after_an_error():
    numbers = pipes.iterable("0x23")
    cursor = iter(pipes.zip(numbers.map(parse), numbers).batch(3, list))
    with pytest.raises(ValueError, match="'x'"):
        next(cursor)
    assert list(cursor) == [[(0, "0"), (2, "2"), (3, "3")]]


def test_a_chain_that_is_too_deep_to_read_says_so():
    chain = [pipes.iterable([-1])]
    for _ in range(999):
        chain.append(chain[-1].map(abs))
    assert list(pickle.loads(pickle.dumps(iter(chain[100])))) == [1]
    with pytest.raises(ConfigError, match="1000 stages is too deep"):
        list(chain[-1])


def test_a_frozen_exception_keeps_its_type():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        element: int

    def fail(x):
        raise FrozenError(x)

    note, frames = failure(FrozenError, list, twenty_more(pipes.iterable([1]).map(fail)))
    assert "iter.Mapper(fail)" in note
    assert frames == ["fail"]


def test_stream_stages_on_an_indexed_pipe_point_to_to_iter():
    table = pipes.sequence([1])
    with pytest.raises(AttributeError, match=r"to_iter\(\).shuffle"):
        table.shuffle(2)
    with pytest.raises(ConfigError, match=r"to_iter\(\).map\(fn, workers=2\)"):
        table.map(str, workers=2)
    assert not hasattr(table, "other")


def test_bucket_does_not_take_a_count_of_fields_for_a_length():
    with pytest.raises(ConfigError, match=r"needs a length_fn.*'ids'"):
        list(pipes.iterable([{"ids": [1]}]).bucket(2))


def test_prefetch_says_that_it_does_not_read_ahead_of_a_seeded_map(caplog):
    numbers = pipes.iterable([1])
    numbers.map(str).map(str, workers=1, seed=0).prefetch()
    assert not caplog.records
    numbers.map(str, seed=0).batch(2).prefetch()
    assert "nothing ahead of iter.Mapper(str)" in caplog.text


@pytest.mark.parametrize("kind", [tuple, list])
def test_bucket_tells_rows_of_fields_from_rows_of_tokens(kind):
    with pytest.raises(ConfigError, match=r"counts its fields.*among \[0\]"):
        list(pipes.iterable([kind([[1] * n, 0]) for n in (9, 1, 8, 2)]).bucket(2))
    for rows in [range(n) for n in (9, 1, 8, 2)], [range(2)] * 4, [["a"], ["b", "cd"]] * 2:
        assert len(list(pipes.iterable(list(map(kind, rows))).bucket(2))) == 2


def test_a_class_is_not_taken_for_a_sampler():
    with pytest.raises(ConfigError, match=r"pass RandomSampler\(...\)"):
        pipes.sequence(range(8)).to_iter(sl.RandomSampler)

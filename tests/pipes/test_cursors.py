"""The contract for users' stages, states, and the check that tests them."""

import itertools
import json
import pickle

import cloudpickle
import dill
import pytest

from shardloader import pipes
from shardloader.errors import CheckpointError
from shardloader.pipes.scope import watching
from shardloader.testing import check_pipe


def running_sum(source, unsaved=(), length=None):
    class RunningSum(pipes.IterPipe):
        def __init__(self, source):
            self.source = source

        def __len__(self):
            return length or len(self.source)

        class Cursor(pipes.Cursor):
            transient = unsaved

            def start(self):
                self.source = iter(self.pipe.source)
                self.total = 0

            def next(self):
                self.total += next(self.source)
                return self.total

    return RunningSum(source)


@pytest.mark.parametrize("serializer", [pickle, cloudpickle, dill])
def test_a_users_stage_gets_everything(serializer):
    source = pipes.iterable(range(6)).shuffle(6)
    pipe = running_sum(source)
    assert list(pipe.cursor(2)) == list(itertools.accumulate(source.cursor(2)))
    assert pipe.element_spec == pipes.ArraySpec(int)
    assert list(iter(pipe).stats()) == ["iter.Shuffler"]
    check_pipe(pipe.repeat(2).batch(5), serializer=serializer)


def test_check_pipe_finds_forgotten_state_and_a_wrong_length():
    with pytest.raises(AssertionError, match="pickled after 2 elements gave 2 as element 2"):
        check_pipe(running_sum(pipes.iterable(range(4)), unsaved=("total",)))
    with pytest.raises(AssertionError, match=r"len\(\) is 9, but it gave 4"):
        check_pipe(running_sum(pipes.iterable(range(4)), length=9))
    counter = iter(range(1000))
    with pytest.raises(AssertionError, match="a second pass gave"):
        check_pipe(pipes.iterable(range(2)).map(lambda x: next(counter)))


def lines(path, opened):
    class Lines(pipes.IterPipe):
        class Cursor(pipes.Cursor):
            def start(self):
                self.file = path.open()
                self.on_close(self.file.close)
                opened.append(self.file)

            def next(self):
                return next(self.file)

    path.write_text("a\nb\n")
    return Lines()


@pytest.mark.parametrize("ending", [pipes.Cursor.close, list, next])
def test_resources_are_released_on_close_exhaustion_and_drop(tmp_path, ending):
    opened = []
    cursor = iter(lines(tmp_path / "text", opened).map(str.strip))
    ending(cursor)
    assert opened[0].closed == (ending is not next)
    del cursor
    assert opened[0].closed


@pytest.mark.parametrize("save", [pickle.dumps, cloudpickle.dumps, dill.dumps])
def test_what_cannot_be_saved_is_named(tmp_path, save):
    with pytest.raises(CheckpointError, match=r"iter.Lines\(\) cannot be saved: attribute 'file'"):
        save(iter(lines(tmp_path / "text", []).batch(2)))
    live = pipes.iterable(x for x in range(3)).batch(2, list)
    cursor = iter(live)
    for value in (live, cursor):
        with pytest.raises(CheckpointError, match=r"iter.Source.*attribute 'data'.*generator"):
            save(value)
    assert list(cursor) == [[0, 1], [2]]
    with (tmp_path / "text").open() as file:
        with pytest.raises(CheckpointError, match=r"iter.Mapper.*attribute 'fn'.*open file"):
            save(pipes.iterable([1]).map(lambda x: file.readline()))
        assert file.readline() == "a\n"


def test_a_state_is_a_copy_and_plain_data_stays_json():
    pipe = pipes.iterable(range(9)).map(lambda x: [x]).shuffle(4).prefetch().repeat(2)
    expected = list(pipe.cursor())
    cursor = iter(pipe)
    next(cursor)
    state = cursor.state_dict()
    for row in cursor:
        row.clear()
    cursor.load_state_dict(json.loads(json.dumps(state)))
    assert list(cursor) == expected[1:]


def test_a_state_of_something_else_is_refused_and_changes_nothing():
    source = pipes.iterable(range(9))
    cursor = iter(source.batch(2, list))
    next(cursor)
    for state, message in [
        (iter(source.batch(3)).state_dict(), r"has iter.Batcher\(size=3.*size=2"),
        (iter(source).state_dict(), "it has nothing where"),
        ({**cursor.state_dict(), "version": 4}, "version 4.*upgrade"),
        ({}, "not the state of a pipe"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            cursor.load_state_dict(state)
    assert next(cursor) == [2, 3]
    cursor.close()
    with pytest.raises(CheckpointError, match="closed"):
        cursor.state_dict()


def test_a_source_that_shrank_is_refused():
    cursor = iter(pipes.iterable(range(9)))
    list(itertools.islice(cursor, 5))
    short = iter(pipes.iterable(range(3)))
    with pytest.raises(CheckpointError, match="has 3 elements, but the state was saved after 5"):
        short.load_state_dict(cursor.state_dict())
    with pytest.raises(CheckpointError, match="failed"):
        next(short)


def test_a_stateful_iterator_is_not_read_again():
    read = []

    class Stream:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.at += 1
            read.append(self.at)
            return self.at

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    cursor, resumed = iter(pipes.iterable(Stream)), iter(pipes.iterable(Stream))
    next(cursor), next(cursor)
    resumed.load_state_dict(cursor.state_dict())
    assert (next(resumed), read) == (3, [1, 2, 3])


def test_an_error_in_a_buffer_is_saved_with_it():
    pipe = pipes.iterable([1, 0, 2]).map(lambda x: 2 // x, 2, threads=True)
    with iter(pipe) as cursor:
        next(cursor)
        resumed = pickle.loads(pickle.dumps(cursor))
    with pytest.raises(ZeroDivisionError):
        next(resumed)
    assert list(resumed) == [1]


def test_a_watcher_wraps_every_stage_and_only_its_own_cursors():
    seen = []

    def wrap(pipe, step):
        def watched(*args):
            element = step(*args)
            seen.append(repr(pipe))
            return element

        return watched

    (child,) = pipes.sequence([1]).to_iter().fork(1)
    pipe = child.prefetch().repeat(2)
    with watching(wrap):
        assert list(pipe) == [1, 1]
    assert list(pipe) == [1, 1]
    assert sorted(seen) == sorted([repr(node.pipe) for node in pipes.traverse(pipe).nodes] * 2)


def test_buffers_report_their_levels():
    a, b = pipes.iterable(range(40)).shuffle(5).fork(2, buffer_size=30)
    cursor = iter(a.bucket(2, int, buffer_size=8))
    next(cursor)
    levels = {
        (stage, buffer.name): (buffer.size, buffer.peak, buffer.capacity)
        for stage, buffers in cursor.stats().items()
        for buffer in buffers
    }
    assert levels == {
        ("iter.Bucketer", "bucket"): (6, 8, 8),
        ("iter.Fork", "child 0"): (0, 0, 30),
        ("iter.Fork", "child 1"): (8, 8, 30),
        ("iter.Shuffler", "shuffle"): (5, 5, 5),
    }
    iter(b).close()
    list(cursor)
    (drained,) = cursor.stats()["iter.Shuffler"]
    assert drained.size == 0 < drained.seconds_full


class Flaky:
    """Counts to 4. The first time that it comes to each number in `faults`, it fails."""

    def __init__(self, faults):
        self.faults, self.at = faults, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at in self.faults:
            self.faults.remove(self.at)
            raise OSError("try again")
        if self.at == 4:
            raise StopIteration
        self.at += 1
        return self.at - 1


REPLAYED = [pipes.iterable, lambda make: pipes.iterable([0]).flat_map(lambda _: make())]


@pytest.mark.parametrize("build", REPLAYED)
@pytest.mark.parametrize("recurs", [False, True])
@pytest.mark.parametrize(("fault", "after"), [(0, 0), (2, 0), (1, 2), (4, 0)])
def test_an_error_before_the_saved_position_costs_no_element(build, recurs, fault, after):
    faults = {fault}
    pipe = build(lambda: Flaky(set(faults) if recurs else faults))
    cursor = iter(pipe)
    seen = list(itertools.islice(cursor, fault))
    with pytest.raises(OSError, match="try again"):
        next(cursor)
    seen += itertools.islice(cursor, after)
    for _ in range(2):
        cursor.load_state_dict(cursor.state_dict())
    assert seen + list(cursor) == [0, 1, 2, 3]


@pytest.mark.parametrize("build", REPLAYED)
def test_an_error_on_the_way_to_the_saved_position_is_raised(build):
    faults = set()
    cursor = iter(build(lambda: Flaky(faults)))
    next(cursor), next(cursor)
    faults.add(1)
    with pytest.raises(OSError, match="try again"):
        cursor.load_state_dict(cursor.state_dict())


@pytest.mark.parametrize("build", REPLAYED[1:] + [lambda make: pipes.iterable(make())])
def test_a_set_has_the_same_order_in_every_process(build):
    assert list(build(lambda: set("shardloader"))) == sorted(set("shardloader"))
    assert list(build(lambda: {"b", 1, "a", None})) == ["a", "b", 1, None]
    assert list(build({"b": 0, "a": 0}.keys)) == ["b", "a"]


def test_inputs_in_a_dict_are_saved_as_plain_data():
    class Sum(pipes.IterPipe):
        def __init__(self, **sources):
            self.sources = sources

        class Cursor(pipes.Cursor):
            def start(self):
                self.inputs = {key: self.open(pipe) for key, pipe in self.pipe.sources.items()}

            def next(self):
                return next(self.inputs["a"]) + next(self.inputs["b"])

    a, b = pipes.iterable(range(9)).fork(2, buffer_size=2)
    cursor = iter(Sum(a=a, b=b))
    next(cursor)
    cursor.load_state_dict(json.loads(json.dumps(cursor.state_dict())))
    assert list(cursor) == list(range(2, 18, 2))


def test_inference_does_not_swallow_the_error_of_a_live_generator():
    pipe = pipes.iterable(2 // x for x in [1, 0])
    with pytest.raises(ZeroDivisionError):
        _ = pipe.element_spec
    cursor = iter(pipe)
    assert next(cursor) == 2
    with pytest.raises(ZeroDivisionError):
        next(cursor)


@pytest.mark.parametrize("serializer", [pickle, dill])
def test_a_long_chain_is_pickled(serializer):
    pipe = pipes.iterable([1])
    for _ in range(300):
        pipe = pipe.take(1)
    assert len(pipes.traverse(serializer.loads(serializer.dumps(pipe))).nodes) == 301


def test_a_shuffle_is_restored_across_blocks_of_draws():
    pipe = pipes.iterable(range(2100)).shuffle(7)
    expected, cursor, seen = list(pipe.cursor()), iter(pipe), []
    for count in (1023, 1, 1, 500, 600):
        seen += itertools.islice(cursor, count)
        cursor.load_state_dict(cursor.state_dict())
    assert seen == expected != sorted(expected) == list(range(2100))

"""Every stage class goes through `check_pipe`, under every pickler, and into a fresh process."""

import importlib
import itertools
import pickle
import pkgutil
import subprocess
import sys

import cloudpickle
import dill
import numpy as np
import pytest

from shardloader import pipes
from shardloader.samplers import RandomSampler
from shardloader.testing import check_pipe

SERIALIZERS = [pickle, cloudpickle, dill]


def cases():
    offset = 100

    def numbers(n=7):
        return pipes.iterable(range(n))

    def shifted(x):
        return x + offset

    def pair(x):
        yield from (x, -x)

    class Reader:
        def chunk_count(self):
            return 4

        def read_chunk(self, i):
            return [(i, j) for j in range(2 * i)]

    left, right = numbers().map(lambda x: np.arange(x)).fork(2)
    ahead, behind = numbers().fork(2)
    even, odd = numbers().demux(2, lambda x: x % 2)
    table = pipes.sequence(list("abcde"))
    return {
        "list": pipes.iterable(list("abc")),
        "empty": numbers(0).shuffle(2).batch(2).repeat(),
        "set": pipes.iterable(set("abcdef")),
        "generator function": pipes.iterable(lambda: (x + offset for x in range(4))),
        "sampler": pipes.iterable(RandomSampler(5)).repeat(2),
        "endless": pipes.iterable(itertools.count).filter(lambda x: x % 3),
        "map": numbers().map(shifted),
        "seeded map": numbers().map(lambda x: np.random.rand(), seed=3),
        "threads": numbers(12).map(lambda x: [x]).map(lambda row: row.append(1) or row, 2, True),
        "auto threads": numbers().map(shifted, "auto", threads=True),
        "flat_map list": numbers(4).flat_map(lambda x: [x] * x),
        "flat_map generator": numbers(3).flat_map(pair),
        "flat_map pipe": numbers(4).flat_map(lambda n: pipes.iterable(range(n)).shuffle(2)),
        "shuffle": numbers().shuffle(3, seed=None).repeat(2),
        "batch": numbers().map(lambda x: {"x": (x, str(x))}).batch(3).unbatch(),
        "bucket": numbers(11).map(lambda x: "x" * (x * 7 % 5)).bucket(2, buffer_size=6),
        "take": numbers().repeat().shard(3, 1).take(5),
        "prefetch": numbers().shuffle(3).prefetch(3),
        "convert": numbers().batch(2).convert("numpy"),
        "spec": numbers().with_spec(pipes.ArraySpec(int)),
        "concat": pipes.concat(numbers(2), numbers(0), table),
        "mux": pipes.mux(numbers(1), numbers(4), table),
        "fork": pipes.zip({"a": (left, numbers()), "b": right.batch(1, list)}),
        "fork in threads": pipes.zip(ahead.prefetch(4), behind.prefetch(1)).repeat(2),
        "lone child": numbers().fork(2)[1],
        "demux": pipes.concat(odd, numbers(1), even),
        "indexed": table.map(lambda x: x * offset).batch(2, list),
        "to_map": numbers().to_map(lambda x: str(x + offset)),
        "to_iter": table.to_iter(RandomSampler(5)).repeat(2),
        "index stream": table.to_iter(numbers(5).shuffle(5)),
        "chunks": pipes.chunks(Reader(), RandomSampler, RandomSampler, 5, 2, 3, threads=True),
    }


CASES = cases()


def test_no_stage_class_is_left_out():
    found = set()
    for module in pkgutil.walk_packages(pipes.__path__, "shardloader.pipes."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, pipes.IterPipe | pipes.MapPipe):
                found.add(value)
    concrete = {c for c in found if hasattr(c, "Cursor") or hasattr(c, "__getitem__")}
    checked = {type(node.pipe) for node in pipes.traverse(*CASES.values()).nodes}
    assert len(concrete) > 20
    assert concrete - checked == set()


@pytest.mark.parametrize("serializer", SERIALIZERS, ids=lambda module: module.__name__)
@pytest.mark.parametrize("name", CASES)
def test_stage_is_restored_at_every_step(name, serializer):
    check_pipe(CASES[name], steps=16, serializer=serializer)


RESTORE = """
import itertools, pickle, sys
saved = pickle.load(sys.stdin.buffer)
rests = {key: repr(list(itertools.islice(pickle.loads(data), 20))) for key, data in saved.items()}
pickle.dump(rests, sys.stdout.buffer)
"""


def test_stages_are_restored_in_a_fresh_process():
    saved, expected = {}, {}
    for (name, pipe), serializer in itertools.product(CASES.items(), SERIALIZERS):
        stream = list(itertools.islice(pipe.cursor(), 50))
        key = (name, serializer.__name__)
        saved[key], expected[key] = serializer.dumps(pipe), repr(stream[:20])
        for steps in (0, 2, 30):
            with pipe.cursor() as cursor:
                list(itertools.islice(cursor, steps))
                saved[*key, steps] = serializer.dumps(cursor)
            expected[*key, steps] = repr(stream[steps:][:20])
    done = subprocess.run(
        [sys.executable, "-c", RESTORE],
        input=pickle.dumps(saved),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert pickle.loads(done.stdout) == expected


@pytest.mark.extras
@pytest.mark.parametrize("serializer", SERIALIZERS, ids=lambda module: module.__name__)
def test_stages_with_processes_are_restored_at_every_step(serializer):
    noisy = pipes.iterable(range(5)).map(lambda x: x + np.random.rand(), workers=1)
    check_pipe(noisy, serializer=serializer)


@pytest.mark.extras
def test_torch_output_is_restored_at_every_step():
    import torch

    pipe = pipes.iterable(range(5)).batch(2).convert("torch", device="cpu")
    assert [type(batch) for batch in pipe] == [torch.Tensor] * 3
    assert pipe.element_spec == pipes.ArraySpec("int64", (None,))
    check_pipe(pipe)

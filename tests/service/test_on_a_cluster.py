"""One service on real Ray, with several nodes on this machine."""

import json
import os
import pickle
import signal
import socket
import string
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil
import pytest

import shardloader as sl
from shardloader import pipes, service
from shardloader.cli import main
from shardloader.errors import CheckpointError, ConfigError, DataError, WorkerError
from shardloader.pipes import ArraySpec
from shardloader.plan.position import digest
from shardloader.service import ServiceError, ShardingPolicy

pytestmark = pytest.mark.extras
DYNAMIC, OFF = "distributed_epoch", "parallel_epochs"


@pytest.fixture
def through(cluster):
    def distribute(pipe, mode=DYNAMIC, **settings):
        return service.distribute(mode, cluster.target, **settings)(pipe)

    return distribute


@pytest.fixture
def workers(cluster, until):
    """The workers that are up, once the first two are."""

    def up():
        listed = service.status(cluster.target)["workers"]
        alive = [worker for worker in listed if worker["state"] == "up"]
        return alive if alive[:2] == listed[:2] else None

    until(up)
    return lambda: until(up)


def load(shards, **settings):
    return sl.load(shards, sl.Buckets(16), shuffle=True, window=1000, workers=0, **settings)


def in_grouped_order(loader):
    """Load the state that release 0.2.0 would have saved for a fresh loader."""
    state = {key: value for key, value in loader.state_dict().items() if key != "check"}
    state["settings"]["shuffle"] = True
    loader.load_state_dict({**state, "check": digest(state)})
    return loader


def reader(target, dataset_id, code, **settings):
    """Another process, with `remote` made from nothing but the target and the id."""
    script = (
        "import sys; from shardloader import service\n"
        f"remote = service.from_dataset_id({DYNAMIC!r}, *sys.argv[1:], **{settings!r})\n{code}"
    )
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-uc", script, target, dataset_id], text=True, **ends)


class TestReading:
    def test_a_zip_keeps_its_structure(self, through):
        ds = pipes.iterable(range(10))
        pipe = pipes.zip({"a": (ds, ds), "b": ds})
        remote = through(pipe, ShardingPolicy.DYNAMIC)
        assert list(remote) == [{"a": (n, n), "b": n} for n in range(10)]
        assert remote.element_spec == pipe.element_spec
        assert len(remote) == 10

    @pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
    def test_letters_pass_through_a_parallel_map(self, cluster, compression):
        letters = pipes.iterable(range(26)).map(lambda n: chr(ord("A") + n), workers="auto")
        dataset_id = service.register_dataset(cluster.target, letters, compression)
        remote = service.from_dataset_id(DYNAMIC, cluster.target, dataset_id)
        assert "".join(remote) == string.ascii_uppercase

    def test_each_worker_sends_the_whole_dataset(self, through, workers):
        remote = through(pipes.iterable(range(5)).map(lambda n: (os.getpid(), n)), OFF)
        assert sorted(remote) == sorted((w["pid"], n) for w in workers() for n in range(5))
        assert len({worker["node"] for worker in workers()}) == 2

    @pytest.mark.parametrize("compression", [None, "zstd"])
    @pytest.mark.parametrize("size", [0, 3, 300_000])
    def test_arrays_arrive_writable_and_apart(self, through, compression, size):
        pipe = pipes.iterable(range(4)).map(lambda n: {"x": np.full(size, n), "s": ("é", 0.5)})
        elements = list(through(pipe, compression=compression))
        for element in elements:
            element["x"] += 1
        for number, element in enumerate(elements):
            np.testing.assert_array_equal(element["x"], np.full(size, number + 1))
        assert [element["s"] for element in elements] == [("é", 0.5)] * 4

    def test_two_readers_get_different_outputs(self, through, shards, plain):
        import torch

        remote = through(load(shards))
        pairs = list(zip(remote, remote.convert("torch"), strict=True))
        assert {(type(a["ids"]), type(b["ids"])) for a, b in pairs} == {(np.ndarray, torch.Tensor)}
        assert plain(a for a, _ in pairs) == plain(b for _, b in pairs) == plain(load(shards))

    def test_stages_after_a_loader_run_on_every_worker(self, through, shards):
        pipe = load(shards).pipe.map(lambda batch: (os.getpid(), batch["x"].tolist()))
        pids, rows = zip(*through(pipe), strict=True)
        assert list(rows) == [batch["x"].tolist() for batch in load(shards)]
        assert len(set(pids)) > 1

    def test_threads_read_at_once(self, through):
        remote = through(pipes.iterable(range(300)))
        assert list(pipes.zip((remote.prefetch(), remote.prefetch()))) == [
            (n, n) for n in range(300)
        ]

    def test_an_empty_dataset_ends_at_once(self, through):
        assert list(through(pipes.iterable([]))) == list(through(pipes.iterable([]), OFF)) == []

    def test_the_command_lists_datasets_jobs_and_workers(self, cluster, through, capsys):
        remote = through(pipes.iterable(range(1000)), job_name="listed", compression="lz4")
        with iter(remote) as cursor:
            next(cursor)
            assert main(["serve", "--status", cluster.target]) == 0
        printed = capsys.readouterr().out
        assert all(text in printed for text in (remote.dataset_id, "lz4", "listed", "worker-2"))


class TestCheckpoints:
    def test_a_loaders_checkpoint_moves_to_the_service_and_back(self, through, shards, plain):
        whole, remote, local = (
            plain(load(shards).pipe.cursor(1)),
            through(load(shards)),
            load(shards),
        )
        local.set_epoch(1)
        found = plain(islice(local, 7))
        with iter(remote) as cursor:
            cursor.load_state_dict(local.state_dict())
            found += plain(islice(cursor, 100))
            saved = pickle.dumps(cursor)
        with pickle.loads(saved) as cursor:
            found += plain(islice(cursor, 30))
            local.load_state_dict(json.loads(json.dumps(cursor.loader_state_dict())))
        assert found + plain(local) == whole

    def test_a_loaders_checkpoint_keeps_the_earlier_order(self, through, shards, plain):
        old, local = in_grouped_order(load(shards)), load(shards)
        epochs = [plain(old.pipe.cursor(epoch)) for epoch in range(2)]
        remote, found = through(load(shards)), plain(islice(old, 7))
        assert plain(remote.cursor(0)) == plain(local.pipe) != epochs[0]
        with remote.cursor(0) as cursor:
            cursor.load_state_dict(old.state_dict())
            found += plain(islice(cursor, 100))
            local.load_state_dict(cursor.loader_state_dict())
            assert found + plain(cursor) == found + plain(local) == epochs[0]
        assert plain(remote.cursor(1)) == epochs[1]

    @pytest.mark.parametrize("version", [2, 3])
    @pytest.mark.parametrize("mapped", [False, True])
    def test_a_pipes_state_keeps_the_earlier_order(self, through, shards, plain, mapped, version):
        old, new, later = (
            through(loader.pipe.map(dict) if mapped else loader).repeat(2)
            for loader in (in_grouped_order(load(shards)), load(shards), load(shards))
        )
        with iter(old) as first, iter(new) as second, iter(later) as third:
            assert plain(islice(first, 7)) != plain(islice(second, 7))
            state = first.state_dict() | {"version": version}
            if version == 2:
                state["rank 0 of 1"][0].pop()  # It had no orders after the stages.
            second.load_state_dict(state)
            third.load_state_dict(second.state_dict())
            assert plain(third) == plain(second) == plain(first)

    @pytest.mark.parametrize("mode", [DYNAMIC, OFF])
    @pytest.mark.parametrize("data", [range(200), lambda: range(200)], ids=["split", "whole"])
    def test_a_pipe_resumes(self, through, mode, data):
        remote = through(pipes.iterable(data), mode)
        with iter(remote) as cursor:
            found, state = list(islice(cursor, 77)), cursor.state_dict()
        with iter(remote) as cursor:
            cursor.load_state_dict(state)
            assert sorted(found + list(cursor)) == sorted(remote)

    def test_a_checkpoint_of_other_settings_is_refused(self, through, shards):
        with pytest.raises(CheckpointError, match="seed: 5 in the checkpoint"):
            iter(through(load(shards))).load_state_dict(load(shards, seed=5).state_dict())


class TestSharing:
    def test_ranks_get_what_they_would_get_locally(self, through, shards, plain):
        steps = set()
        for ranks in [sl.Ranks(rank, 3) for rank in range(3)]:
            remote = through(load(shards), ranks=ranks)
            batches = plain(remote)
            assert batches == plain(load(shards, ranks=ranks))
            steps |= {len(batches), len(remote)}
        assert len(steps) == 1

    def test_ranks_divide_batches_unless_a_state_is_from_when_they_repeated(self, through):
        def rows(batches):
            return [batch["data"].tolist() for batch in batches]

        loader = sl.load(np.arange(6), 2, workers=0)
        first, second = (through(loader, ranks=sl.Ranks(rank, 2)) for rank in range(2))
        assert (rows(first), rows(second)) == ([[0, 1], [2, 3]], [[4], [5]])
        next(iter(old := sl.load(np.arange(6), 2, ranks=sl.Ranks(1, 2, "repeat"), workers=0)))
        with second.cursor(0) as cursor:
            cursor.load_state_dict(old.state_dict())
            assert rows(cursor) == [[4, 5]]
        assert rows(second.cursor(1)) == [[4, 5], [4, 5]]
        with pytest.raises(ConfigError, match="elements of a pipe"):
            list(through(pipes.iterable(range(3)), ranks=sl.Ranks(0, 2, "split")))

    def test_readers_of_one_name_share_a_pass_and_hand_back_what_they_leave(self, through):
        remotes = [through(pipes.iterable(range(2000)), job_name="shared") for _ in range(3)]
        cursors = [iter(remote) for remote in remotes]
        parts = [list(islice(cursor, 45)) for cursor in cursors]
        with pytest.raises(CheckpointError, match="shares its pass"):
            cursors[0].state_dict()
        cursors[0].close()
        parts += [list(cursors[1]), list(cursors[2])]  # the third idles while the second ends
        assert sorted(n for part in parts for n in part) == list(range(2000))
        assert list(remotes[0]) == []
        assert list(remotes[1]) == list(range(2000))  # it has begun the next round

    def test_a_dead_reader_blocks_nobody_and_is_cleared_away(self, cluster, workers, until):
        def jobs():
            return [job for job in service.status(cluster.target)["jobs"] if job["readers"]]

        pipe = pipes.iterable(range(2000))
        ids = [service.register_dataset(cluster.target, p) for p in (pipe, pipe.repeat())]
        code = (
            f"endless = iter(service.from_dataset_id({DYNAMIC!r}, sys.argv[1], {ids[1]!r}))\n"
            "cursor = iter(remote); next(endless); print(next(cursor)); input()"
        )
        with reader(cluster.target, ids[0], code, job_name="left") as doomed:
            assert doomed.stdout.readline() == "0\n"
            assert sum(worker["open_windows"] for worker in workers()) >= 1
            doomed.kill()
        remotes = [
            service.from_dataset_id(DYNAMIC, cluster.target, ids[0], job_name="left") for _ in "ab"
        ]
        found = list(remotes[0])
        until(lambda: not jobs())
        until(lambda: not any(worker["open_windows"] for worker in workers()))
        assert sorted(found + list(remotes[1])) == list(range(2000))

    def test_workers_stop_when_the_reader_does(self, through, workers, until):
        remote = through(pipes.iterable([0]).repeat().map(lambda _: np.zeros(1 << 20, np.uint8)))
        before = sum(worker["elements"] for worker in workers())
        with iter(remote) as cursor:
            next(cursor)
            until(lambda: sum(worker["elements"] for worker in workers()) - before >= 64)
            assert list(through(pipes.iterable(range(500)))) == list(range(500))
            assert sum(worker["elements"] for worker in workers()) - before < 500 + 100


class TestErrors:
    def test_a_wrong_spec_names_the_path(self, cluster):
        pipe = pipes.iterable(range(1, 5)).map(lambda n: {"a": (n, np.zeros(n, "int32"))})
        dataset_id = service.register_dataset(cluster.target, pipe)

        def read(leaf):
            spec = {"a": (ArraySpec(int), leaf)}
            return service.from_dataset_id(DYNAMIC, cluster.target, dataset_id, spec)

        with pytest.raises(DataError, match=r"\['a'\]\[1\]: expected .*float32.*, got .*int32"):
            read(ArraySpec("float32", (None,)))
        with pytest.raises(DataError, match=r"\['a'\]\[1\]: expected .*\(1,\).*, got .*\(2,\)"):
            list(read(ArraySpec("int32", (1,))))
        assert len(list(read(ArraySpec("int32", (None,))))) == 4

    def test_an_unknown_id(self, cluster):
        with pytest.raises(ConfigError, match="no dataset with the id 'nothing'"):
            service.from_dataset_id(DYNAMIC, cluster.target, "nothing")

    def test_an_unreachable_target(self, nodes):
        with socket.socket() as taken:
            taken.bind(("127.0.0.1", 0))
            with pytest.raises(ServiceError, match="cannot reach"):
                service.from_dataset_id(DYNAMIC, f"127.0.0.1:{taken.getsockname()[1]}/a", "id")
        with pytest.raises(ServiceError, match="no service named 'other'"):
            service.from_dataset_id(DYNAMIC, f"{nodes.address}/other", "id")

    def test_a_wrong_token(self, cluster, monkeypatch):
        monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
        with reader(cluster.target, "id", "") as process:
            assert "token is wrong or missing" in process.communicate()[1]

    def test_an_exception_takes_the_place_of_its_element(self, through):
        with iter(through(pipes.iterable([1, 0, 2]).map(lambda n: 2 // n))) as cursor:
            assert next(cursor) == 2
            with pytest.raises(ZeroDivisionError) as caught:
                next(cursor)
            assert "Mapper" in "".join(caught.value.__notes__)
            assert list(cursor) == [1]

    def test_a_loaders_error_comes_after_the_batches_before_it(self, through, shards):
        def fail(row):
            return {"x": 1 // (int(row["x"]) - 25)}

        with iter(through(sl.load(shards, 10, fields=["x"], transform=fail))) as cursor:
            assert len(list(islice(cursor, 2))) == 2
            for _ in range(2):
                with pytest.raises(ZeroDivisionError):
                    next(cursor)

    def test_a_loader_keeps_its_timeout(self, through, shards):
        def hang(batch):
            time.sleep(60 * (batch["x"][0] == 700))
            return batch

        loader = sl.load(shards, 10, fields=["x"], batch_transform=hang, timeout=3, workers=(1, 1))
        with pytest.raises(WorkerError, match=r"00001.npz, rows 200.* the timeout of 3 s"):
            list(through(loader))

    def test_skipped_batches_leave_the_stream_as_it_is_locally(self, through, shards, plain):
        def fail(row):
            return {"x": 1 // int(row["x"] // 10 % 7) + row["x"]}

        loader = sl.load(shards, 10, fields=["x"], transform=fail, on_error="skip", workers=0)
        assert plain(through(loader)) == plain(loader)

    def test_a_dispatcher_that_is_not_fault_tolerant_is_missed(self, nodes):
        with service.start(1, nodes.address) as own:
            endless = pipes.iterable([0]).repeat()
            cursor = iter(endless.apply(service.distribute(DYNAMIC, own.target)))
            next(cursor)
            os.kill(service.status(own.target)["dispatcher"]["pid"], signal.SIGKILL)
            with pytest.raises(ServiceError, match="fault_tolerant_mode"):
                all(element == 0 for element in cursor)


class TestFailures:
    """Elements from 2000 on crawl until a file exists, so each failure falls in mid-epoch."""

    @pytest.fixture
    def gated(self, tmp_path):
        gate = tmp_path / "gate"

        def wait(n):
            if n >= 2000 and not gate.exists():
                time.sleep(0.05)
            return n

        yield wait, gate.touch
        gate.touch()

    def test_a_worker_and_the_dispatcher_are_killed(self, cluster, through, shards, workers, gated):
        wait, open_gate = gated
        pids = [workers()[0]["pid"], service.status(cluster.target)["dispatcher"]["pid"]]
        loader = sl.load(shards, 10, fields=["x"], transform=lambda row: {"x": wait(row["x"])})
        pipe = pipes.iterable(range(4000)).map(wait)
        remotes = [through(loader), *(through(pipe, job_name="killed") for _ in "ab")]
        cursors = [iter(remote) for remote in remotes]
        found = [list(islice(cursor, 20)) for cursor in cursors]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        open_gate()
        for part, cursor in zip(found, cursors, strict=True):
            part += cursor
        assert np.concatenate([batch["x"] for batch in found[0]]).tolist() == list(range(4000))
        assert sorted(found[1] + found[2]) == list(range(4000))
        assert service.status(cluster.target)["dispatcher"]["pid"] not in pids

    def test_an_element_that_kills_workers_is_an_error(self, through, workers):
        pipe = pipes.iterable(range(3)).map(lambda n: os._exit(1) if n == 1 else n)
        with iter(through(pipe.with_spec(ArraySpec(int)))) as cursor:
            assert next(cursor) == 0
            with pytest.raises(WorkerError, match="window 1, .* has killed 3 workers"):
                next(cursor)

    def test_a_node_is_killed_and_a_worker_added(self, nodes, tmp_path, gated, still_running):
        wait, open_gate = gated
        node = nodes.add("doomed")
        settings = {"name": "own", "worker_options": {"resources": {"doomed": 1}}}
        with service.start(1, nodes.address, tmp_path, True, **settings) as cluster:
            pipe = pipes.iterable(range(4000)).map(lambda n: (wait(n), os.getpid()))
            dataset_id = service.register_dataset(cluster.target, pipe)
            remote = service.from_dataset_id(DYNAMIC, cluster.target, dataset_id)
            cursors = [iter(remote), iter(service.from_dataset_id(OFF, cluster.target, dataset_id))]
            found = [list(islice(cursor, 100)) for cursor in cursors]
            nodes.kill(node)
            cluster.add_worker(resources={"second": 1})
            open_gate()
            for part, cursor in zip(found, cursors, strict=True):
                numbers, pids = zip(*part, *cursor, strict=True)
                assert numbers == tuple(range(4000))
                assert len(set(pids)) == 2
            actors = [psutil.Process(pids[-1])]
            actors.append(psutil.Process(service.status(cluster.target)["dispatcher"]["pid"]))
            cursor = iter(remote)
            next(cursor)
        with pytest.raises(ServiceError, match="has stopped"):
            list(cursor)
        while still_running(actors):
            time.sleep(0.05)
        with service.start(1, nodes.address, tmp_path, True, name="own"):
            assert len(list(remote)) == 4000  # the registration was kept

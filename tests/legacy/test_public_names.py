"""What is pickled today names only what will stay, so that inner modules can move."""

import copy
import importlib
import pickle
import pickletools
import sqlite3
from contextlib import closing
from dataclasses import fields

import cases_0_2_0
import cloudpickle
import numpy as np
import pytest
import released_cases as cases

import shardloader as sl
from shardloader import pickles, pipes
from shardloader.loader import pickling
from shardloader.plan.position import Position
from shardloader.plan.ranks import RankInfo
from shardloader.service import ShardingPolicy
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.jobs import ServiceJob
from shardloader.service.actors.journal import Journal
from shardloader.service.actors.served import serve
from shardloader.service.messages import Dataset, PassRequest
from shardloader.service.payloads import stored_payload
from shardloader.service.remote import Remote
from shardloader.service.target import Target

pytestmark = pytest.mark.extras
PUBLIC = ["", ".batchify", ".samplers", ".pipes", ".gluon.batchify", ".gluon.loading"]


def names_in(data):
    """Each (module, name) in a pickle, and in the pickles inside it."""
    memo, last = [], (None, None)
    for op, arg, _ in pickletools.genops(data):
        if op.name == "MEMOIZE":
            memo.append(last[1])
        elif op.name != "FRAME":
            if op.name == "STACK_GLOBAL":
                yield last
            elif isinstance(arg, bytes | bytearray) and arg[:2] in (b"\x80\x04", b"\x80\x05"):
                yield from names_in(bytes(arg)) if arg.endswith(b".") else ()
            last = last[1], memo[arg] if op.name.endswith("BINGET") else arg


def inner_names(*data):
    public = {("shardloader.pickles", "find"), ("shardloader.pickles", "rebuild")}
    for module in (f"shardloader{name}" for name in PUBLIC):
        public |= {(module, name) for name in importlib.import_module(module).__all__}
    found = {name for one in data for name in names_in(one)}
    return {name for name in found if name[0].startswith("shardloader")} - public


def is_plain(value):
    if type(value) is dict:
        return is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str, bytes)


@pytest.fixture
def lasting_names(monkeypatch):
    """A function from a pickle to the names of `pickles.HOMES` that opening it asks for."""

    def names_of(data):
        asked, find = set(), pickles.find
        with monkeypatch.context() as patch:
            patch.setattr(pickles, "find", lambda name, *rest: asked.add(name) or find(name, *rest))
            pickle.loads(data)
        return {name for name in asked if not name.startswith("shardloader.")}

    return names_of


def every_loader():
    for release, module in [("released", cases), ("released_0_2_0", cases_0_2_0)]:
        for name in module.loaders(""):
            if "mxnet" not in name and name not in cases_0_2_0.NOT_PICKLED:
                marks = [pytest.mark.extras] * cases_0_2_0.needs_extras(name)
                yield pytest.param(release, module, name, marks=marks, id=f"{release}-{name}")


@pytest.mark.parametrize(("release", "module", "name"), list(every_loader()))
def test_a_loader_is_public_arguments_and_one_plain_record(
    release, module, name, request, lasting_names
):
    allowed = {"instance", *["MXNet mode", "given bare path"] * (name == "gluon")}
    with module.loaders(request.getfixturevalue(release).folder)[name]() as loader:
        for _ in ("fresh", "under way"):
            data = cloudpickle.dumps(loader)
            assert not inner_names(data)
            assert lasting_names(data) <= allowed
            record = pickle.loads(loader.__getstate__()["record"])
            assert record["version"] == pickling.VERSION
            assert is_plain(record)
            next(iter(loader))
        for pipe in {loader.pipe, loader.pipe.split(3)[-1]}:
            assert not inner_names(data := pickle.dumps(pipe))
            assert lasting_names(data) <= allowed | {"pipe", "packed"}


@pytest.mark.parametrize(("release", "module", "name"), list(every_loader()))
def test_the_record_keeps_all_that_a_loader_knows_of_its_shards(release, module, name, request):
    """It fails if a class has gained an attribute that `sources/records.py` leaves out."""
    with module.loaders(request.getfixturevalue(release).folder)[name]() as loader:
        next(iter(loader))
        specs = loader.pipe.spec, pickle.loads(cloudpickle.dumps(loader.pipe)).spec
    if hasattr(specs[0], "corpus"):
        old, new = (spec.corpus for spec in specs)
        assert vars(old).keys() - {"_first_rows", "_final"} <= vars(new).keys()
        for one, other in zip(old.shards, new.shards, strict=True):
            own = {field.name for field in fields(one)} - {"tokens", "memory", "files", "labels"}
            assert type(one) is type(other)
            assert all(getattr(one, name) == getattr(other, name) for name in own)


def test_the_walk_finds_inner_names_in_nested_pickles(released):
    found = inner_names(released.pickle("pipes/batch/pipe"))
    assert ("shardloader.pipes.stages.batching", "stack") in found


def test_every_lasting_name_leads_to_where_it_is_defined():
    for name, home in pickles.HOMES.items():
        found = pickles.find(name)
        assert f"{found.__module__}:{found.__qualname__}" == f"shardloader.{home}"


def test_a_public_class_has_its_public_name_under_every_protocol_and_in_a_pipe():
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        data = pickle.dumps(sl.Buckets(8), protocol)
        assert b"shardloader.Buckets" in data
        assert b"recipes" not in data
        assert pickle.loads(data) == sl.Buckets(8)
    data = pickle.dumps(pipes.iterable([8]).map(sl.Rows))
    assert not inner_names(data)
    assert list(pickle.loads(data)) == [sl.Rows(8)]
    error = pickle.dumps(pipes.BufferFullError("full"))
    assert not inner_names(error)
    assert repr(pickle.loads(error)) == "BufferFullError('full')"


def test_recipes_sources_samplers_and_batchify_functions(released):
    for name, (value, use) in cases.values(released.folder).items():
        data = pickle.dumps(value)
        assert cases.digest(use(pickle.loads(data))) == released.expected["values"][name]
        # Datasets hold their columns, as they do on their way to a worker.
        assert name.endswith("Dataset") or not inner_names(data), name


@pytest.mark.parametrize("name", [name for name in cases.loaders("") if "mxnet" not in name])
def test_loaders(released, name):
    with cases.loaders(released.folder, "auto")[name]() as loader:
        fresh = cloudpickle.dumps(loader)
        cases.digests(loader, cases.TAKEN)
        later = cloudpickle.dumps(loader)
        assert not inner_names(fresh, later, pickle.dumps(loader.pipe))
    with pickle.loads(later) as twin, cases.loaders(released.folder)[name]() as other:
        epochs = [cases.digests(other), cases.digests(other)]
        assert [cases.digests(twin), cases.digests(twin)] == [epochs[0][cases.TAKEN :], epochs[1]]
        assert twin.stats().executor == loader.stats().executor


@pytest.mark.parametrize(
    "making",
    [
        "from shardloader import load; loader = load(sys.argv[1], 8)",
        "from shardloader.gluon.loading import DatasetLoader, NumpyDataset; "
        "loader = DatasetLoader(sys.argv[1] + '/*', 'random', NumpyDataset, len, output='numpy')",
    ],
)
def test_a_process_that_named_no_class_pickles_public_names_too(
    making, released, run_script, tmp_path
):
    program = f"""
        import pathlib, pickle, sys
        {making}
        pathlib.Path("loader").write_bytes(pickle.dumps(loader))
    """
    run_script(program, released.folder / "shards")
    assert not inner_names((tmp_path / "loader").read_bytes())


@pytest.mark.parametrize("full", [False, True])
def test_a_pickled_loader_keeps_its_files_and_a_copy_needs_none(full, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "1.npy", np.arange(6))
    monkeypatch.chdir(tmp_path)
    loader = sl.DatasetLoader("data/*", "random", None, sl.Rows(2)) if full else sl.load("data", 2)
    with loader:
        expected, data = cases.digests(loader), pickle.dumps(loader)
    np.save(folder / "0.npy", np.arange(9))
    monkeypatch.chdir(folder)
    folder.rename(tmp_path / "away")
    twins = [copy.copy(loader)]
    (tmp_path / "away").rename(folder)
    for twin in [*twins, pickle.loads(data), copy.deepcopy(loader)]:
        with twin:
            assert (twin.epoch, cases.digests(twin)) == (1, expected)


def test_pipes_cursors_and_states(released):
    class Local(pipes.MapPipe):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return index

    failing = pipes.iterable(range(9)).map(lambda x: 1 / (x - cases.TAKEN), 2, threads=True)
    others = {name: make() for name, make in cases.loader_pipes(released.folder).items()}
    others |= {"waiting error": failing, "local": Local()}
    for name, pipe in {**cases.stages(), **others}.items():
        with iter(pipe) as cursor:
            cases.digests(cursor, cases.TAKEN)
            assert not inner_names(*map(pickle.dumps, [pipe, cursor, cursor.state_dict()])), name


@pytest.mark.parametrize("name", ["loader", "full", "pipe"])
def test_a_work_folder_and_a_pipe_that_reads_the_service(released, name, tmp_path, lasting_names):
    request = PassRequest(name, Position(), RankInfo(0, 1, "repeat"))
    payload = stored_payload(cases.served(released.folder)[name])
    with closing(Journal(tmp_path / "state")) as journal, closing(serve(payload)) as served:
        table, about = JobTable(journal), served.describe(None)
        table.register(name, Dataset(about, stored_payload(served.pipe), []))
        served.attend(request)
        table.join("key", ServiceJob(name, "job", 0, "", served.plan(request)), "reader")
        assert table.claim("reader", {}, range(2), 2).pieces
    with closing(sqlite3.connect(tmp_path / "state")) as db:
        stored = [value for (value,) in db.execute("SELECT value FROM entries")]
    remote = Remote(ShardingPolicy.DYNAMIC, Target("a:1", "b"), name, about, None, None, sl.Ranks())
    assert len(stored) == 3
    assert is_plain(list(map(pickle.loads, stored)))
    assert lasting_names(pickle.dumps(remote)) <= {"instance", "pipe", "packed"}
    assert not inner_names(*stored, cloudpickle.dumps(remote))


def test_a_pickle_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION + 1)
        data = pickle.dumps(pipes.iterable([1]))
    with pytest.raises(sl.CheckpointError, match="upgrade shardloader"):
        pickle.loads(data)


def test_a_newer_record_of_a_loader_is_refused(monkeypatch):
    with monkeypatch.context() as patch, sl.load(np.arange(4), 2) as loader:
        patch.setattr(pickling, "VERSION", pickling.VERSION + 1)
        data = pickle.dumps(loader)
    with pytest.raises(sl.CheckpointError, match="record is from a newer .* upgrade shardloader"):
        pickle.loads(data)


@pytest.mark.parametrize("name", ["Later", "shardloader.Later"])
def test_a_name_of_a_later_release_is_refused(name):
    with pytest.raises(sl.CheckpointError, match=f"holds '{name}'; upgrade shardloader"):
        pickles.find(name)


@pytest.mark.extras
def test_opening_a_pickled_loader_imports_no_framework(run_script, tmp_path):
    with sl.load(np.arange(4), 2, output="torch", device="cpu") as loader:
        (tmp_path / "loader").write_bytes(pickle.dumps([loader, loader.pipe]))
    program = """
        import pathlib, pickle, sys
        loader, _ = pickle.loads(pathlib.Path("loader").read_bytes())
        print("torch" in sys.modules, type(next(iter(loader))["data"]).__name__)
    """
    assert run_script(program) == "False Tensor"

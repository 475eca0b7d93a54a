"""What the release stored opens with plain `pickle.loads`, and goes on exactly."""

import json
import pickle
import secrets
import time
from contextlib import closing

import pytest
import released_cases as cases

from shardloader import service
from shardloader.gluon.loading import DatasetLoader as GluonLoader
from shardloader.plan.position import Position
from shardloader.plan.ranks import Place
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.journal import Journal
from shardloader.service.actors.served import serve
from shardloader.service.messages import Request

# NumPy 2 warns of a name in the pickles of NumPy 1.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.core.numeric is deprecated")
SERVED = ["loader", "full", "pipe"]
LOADERS = [name for name in cases.loaders("") if "mxnet" not in name]
PIPES = [*cases.stages(), *cases.loader_pipes("")]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on(released, name):
    expected = released.expected["loaders"][name]
    with pickle.loads(released.pickle(f"loaders/{name}/fresh")) as loader:
        assert [cases.digests(loader), cases.digests(loader)] == expected["epochs"]
    with pickle.loads(released.pickle(f"loaders/{name}/in epoch 1")) as loader:
        assert isinstance(loader, GluonLoader) == (name == "gluon")
        again = pickle.dumps(loader)
        assert cases.digests(loader) == expected["epochs"][1][cases.TAKEN :]
    with pickle.loads(again) as loader:
        assert cases.digests(loader) == expected["epochs"][1][cases.TAKEN :]


@pytest.mark.parametrize("name", PIPES)
def test_a_pipe_its_cursor_and_its_state_go_on(released, name):
    expected, rest = released.expected["pipes"][name], cases.MOST - cases.TAKEN
    pipe = pickle.loads(released.pickle(f"pipes/{name}/pipe"))
    with iter(pipe) as cursor:
        assert cases.digests(cursor, cases.MOST) == expected
    with pickle.loads(released.pickle(f"pipes/{name}/cursor")) as cursor:
        assert cases.digests(cursor, rest) == expected[cases.TAKEN :]
    over_loader = cases.loader_pipes(released.folder).get(name)
    with iter(over_loader() if over_loader else cases.stages()[name]) as cursor:
        cursor.load_state_dict(pickle.loads(released.pickle(f"pipes/{name}/state")))
        assert cases.digests(cursor, rest) == expected[cases.TAKEN :]


def test_recipes_sources_samplers_functions_and_datasets_work_as_they_did(released):
    found = {
        name: cases.digest(use(pickle.loads(released.pickle(f"values/{name}"))))
        for name, (_, use) in cases.values(released.folder).items()
    }
    assert found == released.expected["values"]


@pytest.mark.parametrize("name", SERVED)
def test_a_pipe_that_reads_a_service_knows_its_dataset(released, name):
    remote = pickle.loads(released.pickle(f"remote/{name}"))
    assert repr(remote) == f"iter.Remote(distributed_epoch, 127.0.0.1:1/service, {name})"
    assert remote.element_spec == cases.served(released.folder)[name].element_spec


@pytest.mark.parametrize("name", SERVED)
def test_a_job_in_a_work_folder_goes_on_where_its_reader_was(released, name, tmp_path):
    with closing(Journal(released.work_dir(tmp_path / "work") / "dispatcher.sqlite")) as journal:
        table = JobTable(journal, 0)
        job = journal.read("job")[key := json.dumps([name, 0, 0])]
        table.leave(name, {})
        table.join(key, job, "next", 0)
        pieces = table.claim("next", {}, range(99), 99, 0).values()
    request, found = Request(name, Position(), Place(0, 1, "repeat")), []
    with closing(serve(table.dataset(name).pipe)) as served:
        served.attend(request)
        for piece in pieces:
            with closing(served.stream(request, piece)) as stream:
                while stream.left:
                    run = stream.run(0, None)
                    assert run.failure is None
                    found += [element for part in run.elements.values() for element in part]
    assert cases.digests(found) == released.expected["service"][name]


@pytest.mark.extras
def test_a_service_starts_on_a_released_work_folder(released, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    with service.start(1, None, released.work_dir(tmp_path / "w"), True, reader_timeout=3) as run:
        while any(job["readers"] for job in service.status(run.target)["jobs"]):
            time.sleep(0.1)  # until the recorded readers count as dead
        for name in SERVED:
            remote = service.from_dataset_id("distributed_epoch", run.target, name, job_name=name)
            assert cases.digests(remote) == released.expected["service"][name]


def test_a_new_process_needs_no_import_first(released, run_script, tmp_path):
    (tmp_path / "recipe").write_bytes(released.pickle("values/Rows"))
    program = "import pathlib, pickle; print(pickle.loads(pathlib.Path('recipe').read_bytes()))"
    assert run_script(program) == "Rows(16, last='pad')"

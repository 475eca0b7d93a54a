"""A service goes on from the work folder of each release."""

import json
import pickle
import secrets
import time
from contextlib import closing

import cases_0_2_0
import pytest
import released_cases as cases

from shardloader import service
from shardloader.plan.position import Position
from shardloader.plan.ranks import RankInfo
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.journal import Journal
from shardloader.service.actors.served import serve
from shardloader.service.messages import PassRequest

# NumPy 2 warns of a name in the pickles of NumPy 1.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.core.numeric is deprecated")
CASES = {"0.1.0": cases, "0.2.0": cases_0_2_0}
SERVED = [(version, name) for version in CASES for name in ("loader", "full", "pipe")]
SERVED += [("0.2.0", "tar"), ("0.2.0", "memory")]


@pytest.fixture
def release(request, released, released_0_2_0):
    return {each.version: each for each in (released, released_0_2_0)}[request.param]


@pytest.mark.parametrize(("release", "name"), SERVED, indirect=["release"])
def test_a_pipe_that_reads_a_service_knows_its_dataset(release, name):
    remote = pickle.loads(release.pickle(f"remote/{name}"))
    assert repr(remote) == f"iter.Remote(distributed_epoch, 127.0.0.1:1/service, {name})"
    assert remote.element_spec == CASES[release.version].served(release.folder)[name].element_spec


@pytest.mark.parametrize(("release", "name"), SERVED, indirect=["release"])
def test_a_job_in_a_work_folder_goes_on_where_its_reader_was(release, name, tmp_path):
    with closing(Journal(release.work_dir(tmp_path / "work") / "dispatcher.sqlite")) as journal:
        table = JobTable(journal)
        job = journal.read("job")[key := json.dumps([name, 0, 0])]
        table.leave(name, {})
        table.join(key, job, "next")
        pieces = table.claim("next", {}, range(99), 99).pieces.values()
    request, found = PassRequest(name, Position(), RankInfo(0, 1, "repeat")), []
    with closing(serve(table.dataset(name).pipe)) as served:
        served.attend(request)
        for piece in pieces:
            with closing(served.stream(request, piece)) as stream:
                while stream.left:
                    run = stream.run(0, None)
                    assert run.failure is None
                    found += [element for part in run.elements.values() for element in part]
    assert cases.digests(found) == release.expected["service"][name]


@pytest.mark.extras
@pytest.mark.parametrize("release", list(CASES), indirect=True)
def test_a_service_starts_on_a_released_work_folder(release, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    with service.start(1, None, release.work_dir(tmp_path / "w"), True, reader_timeout=3) as run:
        while any(job["readers"] for job in service.status(run.target)["jobs"]):
            time.sleep(0.1)  # until the recorded readers count as dead
        for name, expected in release.expected["service"].items():
            remote = service.from_dataset_id("distributed_epoch", run.target, name, job_name=name)
            assert cases.digests(remote) == expected

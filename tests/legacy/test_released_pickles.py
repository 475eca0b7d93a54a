"""What release 0.1.0 stored opens with plain `pickle.loads`, and goes on exactly."""

import pickle

import pytest
import released_cases as cases

from shardloader import pickles, pipes
from shardloader.gluon.loading import DatasetLoader as GluonLoader

# NumPy 2 warns of a name in the pickles of NumPy 1.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.core.numeric is deprecated")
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


@pytest.mark.parametrize("notes", [[], ["Raised in stage iter.Mapper(parse) at element 1"]])
def test_an_error_from_a_stored_buffer_names_one_stage(notes):
    stored = pickles.rebuild("error", 1, pickle.dumps(KeyError(1)), [], "KeyError: 1", notes[:])
    with pytest.raises(KeyError) as caught:
        list(pipes.iterable([stored]).map(str, 1, threads=True))
    (note,) = caught.value.__notes__
    assert ("Mapper(parse)" if notes else "Mapper(str") in note


def test_recipes_sources_samplers_functions_and_datasets_work_as_they_did(released):
    found = {
        name: cases.digest(use(pickle.loads(released.pickle(f"values/{name}"))))
        for name, (_, use) in cases.values(released.folder).items()
    }
    assert found == released.expected["values"]


def test_a_new_process_needs_no_import_first(released, run_script, tmp_path):
    (tmp_path / "recipe").write_bytes(released.pickle("values/Rows"))
    program = "import pathlib, pickle; print(pickle.loads(pathlib.Path('recipe').read_bytes()))"
    assert run_script(program) == "Rows(16, last='pad')"


def test_the_import_hook_comes_last_and_supplies_only_modules_that_are_gone(run_script):
    program = """
        import importlib.util, sys
        others = list(sys.meta_path)
        import shardloader
        print(sys.meta_path[:-1] == others, end=" ")
        for name in ("pipes.cursor", "pipes.blame", "pipes.unknown"):
            spec = importlib.util.find_spec(f"shardloader.{name}")
            print(spec and type(spec.loader).__name__, end=" ")
    """
    assert run_script(program).split() == ["True", "SourceFileLoader", "ImportHook", "None"]

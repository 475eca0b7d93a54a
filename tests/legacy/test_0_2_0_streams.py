"""Loaders and pipes give the streams of release 0.2.0, and go on from what it stored.

The tests of fresh loaders and pipes use nothing that was stored, and no other test depends on the
order that a fresh loader chooses.
"""

import pickle

import cases_0_2_0 as cases
import cloudpickle
import pytest

# NumPy 2 warns of a name in the pickles of NumPy 1.
pytestmark = [
    pytest.mark.extras,
    pytest.mark.filterwarnings("ignore:numpy.core.numeric is deprecated"),
]
LOADERS, PIPES = list(cases.loaders("")), list(cases.all_pipes(""))
FRESH = [name for name in LOADERS if name not in cases.RESUMED]
# Processes take long to start, so only these are run in them.
IN_PROCESSES = ["rank repeats", "Items", "full", "Steps, total"]


def marked(names):
    extras = pytest.mark.extras
    return [pytest.param(name, marks=[extras] * cases.needs_extras(name)) for name in names]


def with_workers(folder, name, processes=False):
    """The loader with `workers="auto"`, or with none if that would start unwanted processes."""
    loader = cases.loaders(folder, "auto")[name]()
    if processes or loader.stats().executor != "processes":
        return loader
    loader.close()
    return cases.loaders(folder)[name]()


def follows(point):
    """Digests must be equal, and decoded values nearly so."""
    decoded = any(isinstance(value, int) for value in point["follows"])
    return pytest.approx(point["follows"], abs=cases.TOLERANCE) if decoded else point["follows"]


@pytest.mark.parametrize("name", marked(FRESH))
def test_a_fresh_loader_gives_the_released_stream_unless_its_order_is_new(released_0_2_0, name):
    start = released_0_2_0.expected["loaders"][name]["start"]
    with with_workers(released_0_2_0.folder, name) as loader:
        order = str(loader.state_dict()["settings"].get("shuffle")).split()
        scattered = "scattered" in order
        assert scattered or "carry" in order or cases.two_loops(loader) == follows(start)
    assert not (scattered and name.endswith(", default window"))


@pytest.mark.parametrize("name", marked(LOADERS))
def test_a_loader_goes_on_from_a_released_checkpoint(released_0_2_0, name):
    for where, point in released_0_2_0.expected["loaders"][name].items():
        with cases.loaders(released_0_2_0.folder)[name]() as loader:
            loader.load_state_dict(point["state"], allow_changes=point.get("allow_changes", False))
            saved_again = loader.state_dict()
            assert cases.two_loops(loader) == follows(point), where
        if where == "midway":
            with with_workers(released_0_2_0.folder, name, name in IN_PROCESSES) as loader:
                loader.load_state_dict(saved_again)
                assert cases.two_loops(loader) == follows(point)


@pytest.mark.parametrize("name", marked(n for n in LOADERS if n not in cases.NOT_PICKLED))
def test_a_pickled_loader_goes_on_and_pickles_again(released_0_2_0, name):
    for where, point in released_0_2_0.expected["loaders"][name].items():
        data = released_0_2_0.pickle(f"loaders/{name}/{where}")
        for times in (1, 2) if where == "midway" else (1,):
            with pickle.loads(data) as loader:
                data = cloudpickle.dumps(loader)
                assert cases.two_loops(loader) == follows(point), (where, times)


@pytest.mark.parametrize(
    "name", marked(n for n in PIPES if not n.startswith(("loader", "torch loader")))
)
def test_a_fresh_pipe_gives_the_released_stream(released_0_2_0, name):
    with iter(cases.all_pipes(released_0_2_0.folder)[name]()) as cursor:
        assert cases.digests(cursor, cases.MOST) == released_0_2_0.expected["pipes"][name]


@pytest.mark.parametrize("name", marked(PIPES))
def test_a_pickled_pipe_its_cursor_and_its_state_go_on(released_0_2_0, name):
    expected, count = released_0_2_0.expected["pipes"][name], cases.MOST - cases.TAKEN
    pipe = pickle.loads(released_0_2_0.pickle(f"pipes/{name}/pipe"))
    with iter(pickle.loads(pickle.dumps(pipe))) as cursor:
        assert cases.digests(cursor, cases.MOST) == expected
    data = released_0_2_0.pickle(f"pipes/{name}/cursor")
    for _ in range(2):
        with pickle.loads(data) as cursor:
            data = cloudpickle.dumps(cursor)
            assert cases.digests(cursor, count) == expected[cases.TAKEN :]
    with iter(cases.all_pipes(released_0_2_0.folder)[name]()) as cursor:
        cursor.load_state_dict(pickle.loads(released_0_2_0.pickle(f"pipes/{name}/state")))
        assert cases.digests(cursor, count) == expected[cases.TAKEN :]


@pytest.mark.parametrize("extras", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_pickled_values_work_as_they_did(released_0_2_0, extras):
    for name, (_, use) in cases.values(released_0_2_0.folder).items():
        if cases.needs_extras(name) == extras:
            value = pickle.loads(released_0_2_0.pickle(f"values/{name}"))
            for each in (pickle.loads(pickle.dumps(value)), value):
                assert cases.digest(use(each)) == released_0_2_0.expected["values"][name], name


def test_samplers_go_on_from_their_states(released_0_2_0):
    for name, sampler in cases.samplers().items():
        point = released_0_2_0.expected["samplers"][name]
        sampler.load_state_dict(point["state"])
        assert cases.digests([*sampler, *sampler]) == point["follows"], name

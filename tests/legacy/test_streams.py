"""Today's code gives the streams of release 0.1.0, and goes on from its checkpoints."""

import pytest
import released_cases as cases

LOADERS = [name for name in cases.loaders("") if "mxnet" not in name]


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_fresh_loader_gives_the_released_stream_unless_it_is_scattered(released, name, workers):
    epochs = released.expected["loaders"][name]["epochs"]
    with cases.loaders(released.folder, workers)[name]() as loader:
        scattered = "scattered" in str(loader.state_dict()["settings"].get("shuffle"))
        assert ([cases.digests(loader), cases.digests(loader)] == epochs) != scattered


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_from_the_released_checkpoint(released, name):
    expected = released.expected["loaders"][name]
    with cases.loaders(released.folder, "auto")[name]() as loader:
        loader.load_state_dict(expected["checkpoint"])
        assert cases.digests(loader) == expected["epochs"][1][cases.TAKEN :]


def test_pipes_give_the_released_streams(released):
    """Those over loaders are tested from their pickles and states, which have the order."""
    found = {}
    for name, pipe in cases.stages().items():
        with iter(pipe) as cursor:
            found[name] = cases.digests(cursor, cases.MOST)
    assert found == {name: released.expected["pipes"][name] for name in found}

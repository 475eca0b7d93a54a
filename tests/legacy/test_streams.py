"""Today's code gives the streams of release 0.1.0, and goes on from its checkpoints."""

import pytest
import released_cases as cases

LOADERS = [name for name in cases.loaders("") if "mxnet" not in name]


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_fresh_loader_gives_the_released_stream(released, name, workers):
    epochs = released.expected["loaders"][name]["epochs"]
    with cases.loaders(released.folder, workers)[name]() as loader:
        assert [cases.digests(loader), cases.digests(loader)] == epochs


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_from_the_released_checkpoint(released, name):
    expected = released.expected["loaders"][name]
    with cases.loaders(released.folder, "auto")[name]() as loader:
        loader.load_state_dict(expected["checkpoint"])
        assert cases.digests(loader) == expected["epochs"][1][cases.TAKEN :]


def test_pipes_give_the_released_streams(released):
    over_loaders = {name: make() for name, make in cases.loader_pipes(released.folder).items()}
    found = {}
    for name, pipe in {**cases.stages(), **over_loaders}.items():
        with iter(pipe) as cursor:
            found[name] = cases.digests(cursor, cases.MOST)
    assert found == released.expected["pipes"]

"""Today's code gives the released streams, and goes on from the released checkpoints."""

import pytest
import released_cases as cases

LOADERS = [name for name in cases.loaders("") if "mxnet" not in name]


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_released_stream_and_takes_its_checkpoint(released, name, workers):
    expected = released.expected["loaders"][name]
    with cases.loaders(released.folder, workers)[name]() as loader:
        assert [cases.digests(loader), cases.digests(loader)] == expected["epochs"]
        loader.load_state_dict(expected["checkpoint"])
        assert cases.digests(loader) == expected["epochs"][1][cases.TAKEN :]


def test_pipes_give_the_released_streams(released):
    over_loaders = {name: make() for name, make in cases.loader_pipes(released.folder).items()}
    found = {}
    for name, pipe in {**cases.stages(), **over_loaders}.items():
        with iter(pipe) as cursor:
            found[name] = cases.digests(cursor, cases.MOST)
    assert found == released.expected["pipes"]

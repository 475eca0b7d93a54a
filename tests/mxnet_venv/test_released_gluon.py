import pickle
import runpy
from pathlib import Path

LEGACY = runpy.run_path(str(Path(__file__).parents[1] / "legacy" / "conftest.py"))
cases = LEGACY["cases"]


def unpacked(folder):
    return LEGACY["Released"]("0.1.0", LEGACY["HERE"] / "released.zip", folder)


def test_a_released_loader_goes_on_giving_mxnet_arrays(mx, tmp_path):
    released = unpacked(tmp_path)
    expected = released.expected["loaders"]["gluon to mxnet"]["epochs"][1][cases.TAKEN :]
    with pickle.loads(released.pickle("loaders/gluon to mxnet/in epoch 1")) as loader:
        again = pickle.dumps(loader)
        assert cases.digests(loader) == expected
    with pickle.loads(again) as loader:
        assert cases.digests(loader) == expected


def test_a_pickled_loader_brings_its_mode(mx, tmp_path):
    with cases.loaders(unpacked(tmp_path).folder)["gluon to mxnet"]() as loader:
        mx.npx.set_np()
        data = pickle.dumps(loader)
    mx.npx.reset_np()
    with pickle.loads(data) as twin:
        assert isinstance(next(iter(twin))[0], mx.np.ndarray)

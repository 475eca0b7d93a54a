"""These tests need MXNet 1.9.1, and so a virtual environment with NumPy 1.23."""

import warnings

import pytest


@pytest.fixture
def mx():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MXNet uses names that NumPy deprecates
        import mxnet
    yield mxnet
    mxnet.npx.reset_np()


@pytest.fixture(params=["mx.np", "mx.nd"])
def array_type(request, mx):
    """Puts MXNet in each of its modes, and gives the type of array that the mode calls for."""
    if request.param == "mx.nd":
        return mx.nd.NDArray
    mx.npx.set_np()
    return mx.np.ndarray

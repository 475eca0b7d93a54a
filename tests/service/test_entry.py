"""What leaves the helper process when Ray fails under it."""

from types import FunctionType, SimpleNamespace

import pytest

from shardloader.service import ServiceError
from shardloader.service.driver.entry import perform


def throw(error):
    raise error


def fail_in(module, error):
    driver = SimpleNamespace(call=FunctionType(throw.__code__, {"__name__": module}))
    perform(driver, "call", error)


def test_a_socket_error_inside_ray_means_that_the_service_is_lost():
    with pytest.raises(ServiceError, match=r"lost.*reset by peer"):
        fail_in("ray._raylet", OSError("Connection reset by peer"))


@pytest.mark.extras
def test_so_does_an_error_of_rays_own():
    from ray.exceptions import LocalRayletDiedError

    with pytest.raises(ServiceError, match=r"lost.*LocalRayletDiedError"):
        fail_in("shardloader.service.driver.handles", LocalRayletDiedError())


def test_a_file_error_of_ours_keeps_its_type():
    with pytest.raises(PermissionError):
        fail_in("shardloader.service.driver.host", PermissionError("work_dir"))

"""The way into a helper process. Ray is imported only once its environment has been set."""

import importlib
from traceback import walk_tb
from typing import Any

from shardloader.service.messages import WorkerFailure
from shardloader.service.target import ServiceError


class Driver:
    """Holds the `Host` or the `Connection`, made at the first call."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.instance: Any = None


def perform(driver: Driver, method: str, *args: Any) -> Any:
    """A worker's error comes back as a `Payload`."""
    if driver.instance is None:
        module = importlib.import_module(f"{__package__}.{driver.role}")
        driver.instance = getattr(module, driver.role.capitalize())()
    try:
        return getattr(driver.instance, method)(*args)
    except WorkerFailure as error:
        return error.failure
    except Exception as error:
        # Any call into a cluster that is going down may fail, and not always with a RayError.
        if _is_rays(error):
            raise ServiceError(f"the connection to Ray is lost: {error!r}") from None
        raise


def _is_rays(error: Exception) -> bool:
    *_, (frame, _) = walk_tb(error.__traceback__)
    origin = (
        frame.f_globals.get("__name__") if isinstance(error, OSError) else type(error).__module__
    )
    return str(origin).partition(".")[0] == "ray"

"""The way into a helper process. Ray is imported only once its environment has been set."""

from traceback import walk_tb
from typing import Any

from shardloader.service.driver.ray_cluster import join
from shardloader.service.messages import WorkerFailure
from shardloader.service.target import EMBEDDED, ServiceError, Target


class Connection:
    """The far end of a reader's link. It connects when first called, also in a new process."""

    def __init__(self, target: Target) -> None:
        self._client: Any = None
        self._target, self._joined = target, False

    def call(self, method: str, *args: Any) -> Any:
        if not self._joined:
            join(self._target.address, self._target.name.startswith(EMBEDDED))
            self._joined = True
        if self._client is None:
            from shardloader.service.driver.client import Client

            self._client = Client(self._target)
        return getattr(self._client, method)(*args)


def perform(driver: object, method: str, *args: Any) -> Any:
    """Call a method of the `Host` or the `Connection`. A worker's error comes as a `Payload`."""
    try:
        return getattr(driver, method)(*args)
    except WorkerFailure as error:
        return error.args[0]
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

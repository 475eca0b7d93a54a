"""The way into a helper process. Ray is imported only once its environment has been set."""

import importlib
from typing import Any

from shardloader.service.messages import Refusal


class Driver:
    """Holds the `Host` or the `Connection`, made at the first call."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.performer: Any = None


def perform(driver: Driver, method: str, *args: Any) -> Any:
    """A worker's error comes back as a `Parcel`."""
    if driver.performer is None:
        module = importlib.import_module(f"{__package__}.{driver.role}")
        driver.performer = getattr(module, driver.role.capitalize())()
    try:
        return getattr(driver.performer, method)(*args)
    except Refusal as refusal:
        return refusal.failure

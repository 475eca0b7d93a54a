"""The far end of a reader's link. It connects when first called, so also after Ray has ended it."""

from typing import TYPE_CHECKING, Any

from shardloader.service.driver.joining import join
from shardloader.service.target import EMBEDDED, Target

if TYPE_CHECKING:
    from shardloader.service.driver.client import Client


class Connection:
    def __init__(self) -> None:
        self._client: Client | None = None
        self._joined = False

    def call(self, target: Target, method: str, *args: Any) -> Any:
        if not self._joined:
            join(target.address, target.name.startswith(EMBEDDED))
            self._joined = True
        if self._client is None:
            from shardloader.service.driver import client

            self._client = client.Client(target)
        return getattr(self._client, method)(*args)

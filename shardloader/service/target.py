"""Where a service is, and the error for one that cannot be used."""

import re
import socket
from typing import NamedTuple

from shardloader.errors import ConfigError, ShardloaderError

NAME = r"[A-Za-z0-9][\w.-]{0,63}"
ADDRESS = r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:]+\]):(?P<port>\d{1,5})"
#: How the name of a service on an embedded cluster begins.
EMBEDDED = "embedded-"
_CONNECT_SECONDS = 5


class ServiceError(ShardloaderError, ConnectionError):
    """The service cannot be started or reached, refuses the token, or has stopped.

    It is also a `ConnectionError`.

    Example:
        >>> cluster = service.start(workers=1)
        >>> cluster.stop()
        >>> try:
        ...     service.status(cluster.target)
        ... except service.ServiceError:
        ...     print("it has stopped")
        it has stopped
    """


class ReaderError(ServiceError):
    """One reader cannot go on, though the service is there."""


class SessionLost(ReaderError):
    """The service no longer knows a reader."""


class Target(NamedTuple):
    """The address of a Ray cluster's head, and the name of a service on it."""

    address: str
    name: str

    def __str__(self) -> str:
        return f"{self.address}/{self.name}"

    @classmethod
    def parse(cls, text: object) -> "Target":
        if not (isinstance(text, str) and re.fullmatch(f"{ADDRESS}/{NAME}", text)):
            raise ConfigError(
                "a target is HOST:PORT/NAME, as `start(...).target` and `shardloader serve` give "
                f"it; not {text!r:.80}"
            )
        return cls(*text.split("/"))

    def stopped(self) -> ServiceError:
        return ServiceError(
            f"the service at {self} has stopped, or has lost its dispatcher, which only "
            "fault_tolerant_mode survives"
        )


def check_listening(address: str) -> None:
    """Ray itself would go on trying a dead address for minutes."""
    parts = re.fullmatch(ADDRESS, address)
    if parts is None or not 0 < int(parts["port"]) < 1 << 16:
        raise ConfigError(f"the address of a Ray cluster is HOST:PORT, not {address!r:.80}")
    try:
        place = parts["host"].strip("[]"), int(parts["port"])
        socket.create_connection(place, _CONNECT_SECONDS).close()
    except OSError as error:
        raise ServiceError(
            f"cannot reach {address} ({error.strerror or error}); "
            "the service has stopped, or the address is wrong"
        ) from None

"""Joining a Ray cluster, or starting one that keeps to this machine."""

import ipaddress
import logging
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardloader.service.target import ServiceError, check_listening

NAMESPACE = "shardloader"
_QUIETLY: dict[str, Any] = {"namespace": NAMESPACE, "logging_level": logging.ERROR}
# Only with this, set before its import, does Ray bind loopback and not probe for its own address.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def private_environment(home: Path) -> dict[str, str]:
    """What keeps a new cluster from listening to, or contacting, anything outside this machine."""
    # Ray asks the clouds' metadata addresses where it runs, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **_LOOPBACK,
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # the user's packages are in HOME
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        # `ray start` sends one report even so. This is no URL, so that nothing can be sent.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    }


def embed(folder: Path) -> str:
    """Start a cluster that ends with this process, and give its address."""
    os.environ.update(_token_setting())
    os.environ.update(private_environment(folder))
    os.environ.pop("RAY_ADDRESS", None)
    import ray

    # On a TPU host, detecting the chips would query the metadata address too.
    context = ray.init(
        "local",
        include_dashboard=False,
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},
        _temp_dir=str(folder),
        **_QUIETLY,
    )
    return str(context.address_info["gcs_address"])


def join(address: str, embedded: bool = False) -> str:
    """Connect to a running cluster, and give the address of its head."""
    if address != "auto":
        check_listening(address)
    if _is_loopback(address):
        os.environ.update(_LOOPBACK)
    if embedded:
        os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # it is known to be listening
    import ray

    try:
        context = ray.init(address, log_to_driver=False, **_QUIETLY)
    except ray.exceptions.AuthenticationError:
        raise ServiceError(
            f"the Ray cluster at {address} refuses this process: its authentication token is wrong "
            "or missing; put the cluster's in RAY_AUTH_TOKEN, or in ~/.ray/auth_token"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ServiceError(
            f"cannot join a Ray cluster at {address} ({error.__cause__ or error}); this machine "
            "must be one of its nodes: run `ray start --address=HOST:PORT --num-cpus=0` on it"
        ) from None
    return str(context.address_info["gcs_address"])


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _token_setting() -> dict[str, str]:
    """The user's token, made where Ray would make it, so that their other processes have it too."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex(32))
            draft.flush()
            with suppress(FileExistsError):  # another process has just made one
                os.link(draft.name, path)
    return {"RAY_AUTH_TOKEN_PATH": str(path)}

"""Registering a dataset with a service, and reading it back."""

import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

from shardloader.errors import ConfigError
from shardloader.pipes import ArraySpec, IterPipe, spec
from shardloader.pipes.kinds import as_iter
from shardloader.pipes.nested import like
from shardloader.plan.ranks import Ranks, checked_ranks
from shardloader.service.link import ask
from shardloader.service.payloads import checked_compression, payload_of
from shardloader.service.remote import Remote, ShardingPolicy, checked_policy
from shardloader.service.target import Target

Mode = ShardingPolicy | Literal["parallel_epochs", "distributed_epoch"]
Compression = Literal["zstd", "lz4"] | None


def register_dataset(target: str, pipe: Any, compression: Compression = None) -> str:
    """Send a pipe or a loader to a service, whose workers will run its code.

    Args:
        target: The service's `HOST:PORT/NAME`.
        pipe: The pipe or loader. The workers must be able to reach its files and modules.
        compression: How elements travel to readers: `"zstd"`, `"lz4"` or None.

    Returns:
        The dataset's id, for `from_dataset_id` in this or another process.

    Raises:
        ConfigError: `target` has another form, `pipe` is not a pipe, or `compression` is unknown.
        ServiceError: The service cannot be reached.

    Example:
        >>> with service.start(workers=1) as cluster:
        ...     dataset_id = service.register_dataset(cluster.target, sl.load("shards", 64), "lz4")
    """
    service, codec = Target.parse(target), checked_compression(compression)
    payload = payload_of(as_iter(pipe))
    digest = hashlib.blake2b(str(codec).encode(), digest_size=8)
    for buffer in payload.buffers:
        digest.update(buffer.data)
    path = [os.path.abspath(entry) for entry in sys.path]
    ask(service, "register", digest.hexdigest(), payload, path, codec)
    return digest.hexdigest()


def from_dataset_id(
    processing_mode: Mode,
    service: str,
    dataset_id: str,
    element_spec: Any = None,
    *,
    job_name: str | None = None,
    ranks: Ranks | Literal["auto"] | None = None,
) -> IterPipe[Any]:
    """Read a dataset that is registered with a service.

    Args:
        processing_mode: `"distributed_epoch"` gives each element once. With `"parallel_epochs"`,
            each worker sends the whole dataset.
        service: The service's `HOST:PORT/NAME`.
        dataset_id: What `register_dataset` returned.
        element_spec: A spec to check each element against.
        job_name: Readers with the same name share one pass, each taking elements as it is ready.
        ranks: Gives each rank a fixed part of the pass instead, with equal numbers of steps.

    Returns:
        A pipe of the elements that the workers make.

    Raises:
        ConfigError: The mode or the id is unknown, or `ranks` is given with `"parallel_epochs"`.
        DataError: The dataset does not fit `element_spec`.
        ServiceError: The service cannot be reached.

    Example:
        >>> with service.start(workers=1) as cluster:
        ...     dataset_id = service.register_dataset(cluster.target, pipes.iterable(range(3)))
        ...     sorted(service.from_dataset_id("distributed_epoch", cluster.target, dataset_id))
        [0, 1, 2]
    """
    policy, target = checked_policy(processing_mode), Target.parse(service)
    own_ranks = _checked_sharing(policy, job_name, ranks)
    if not isinstance(dataset_id, str):
        raise ConfigError(f"dataset_id is the str that register_dataset gave: {dataset_id!r:.80}")
    expected = None if element_spec is None else spec.declared(element_spec)
    description = ask(target, "describe", dataset_id)
    if expected is not None:
        spec.check_spec(expected, _filled(description.element_spec.value(), expected))
    return Remote(policy, target, dataset_id, description, expected, job_name, own_ranks)


def distribute(
    processing_mode: Mode,
    service: str,
    *,
    job_name: str | None = None,
    ranks: Ranks | Literal["auto"] | None = None,
    compression: Compression = None,
) -> Callable[[Any], IterPipe[Any]]:
    """Move the earlier stages of a pipe to a service: `register_dataset`, then `from_dataset_id`.

    Args:
        processing_mode: `"distributed_epoch"` gives each element once. With `"parallel_epochs"`,
            each worker sends the whole dataset.
        service: The service's `HOST:PORT/NAME`.
        job_name: Readers with the same name share one pass, each taking elements as it is ready.
        ranks: Gives each rank a fixed part of the pass instead, with equal numbers of steps.
        compression: How elements travel to readers: `"zstd"`, `"lz4"` or None.

    Returns:
        A function from a pipe or a loader to a pipe, to pass to `apply`.

    Raises:
        ConfigError: The mode or the compression is unknown, `service` has another form, or `ranks`
            is given with `"parallel_epochs"`.
        ServiceError: When the function is applied, the service cannot be reached.

    Example:
        >>> with service.start(workers=2) as cluster:
        ...     remote = service.distribute("distributed_epoch", cluster.target)
        ...     sorted(pipes.iterable(range(4)).map(str).apply(remote))
        ['0', '1', '2', '3']
    """
    _checked_sharing(checked_policy(processing_mode), job_name, ranks)
    Target.parse(service)
    checked_compression(compression)

    def through_service(pipe: Any) -> IterPipe[Any]:
        dataset_id = register_dataset(service, pipe, compression)
        return from_dataset_id(processing_mode, service, dataset_id, job_name=job_name, ranks=ranks)

    return through_service


def _checked_sharing(policy: ShardingPolicy, job_name: object, ranks: object) -> Ranks | None:
    if job_name is not None and not (isinstance(job_name, str) and job_name):
        raise ConfigError(f"job_name must be None or a str that is not empty, not {job_name!r:.80}")
    if ranks is None:
        return None
    if policy is ShardingPolicy.OFF:
        raise ConfigError(
            'ranks share out one pass, which "parallel_epochs" does not make; '
            'use "distributed_epoch"'
        )
    return checked_ranks(ranks)


def _filled(stored: Any, expected: Any) -> Any:
    """`stored`, with what it leaves open taken from `expected`: the elements will settle that."""
    if (pairs := spec.paired(stored, expected)) is not None:
        return like(stored, [_filled(own, other) for _, own, other in pairs])
    if stored == spec.ANYTHING:
        return expected
    if not (isinstance(stored, ArraySpec) and isinstance(expected, ArraySpec)):
        return stored
    shape = expected.shape if stored.shape is None else stored.shape
    if shape is not None and expected.shape is not None and len(shape) == len(expected.shape):
        shape = tuple(b if a is None else a for a, b in zip(shape, expected.shape, strict=True))
    return ArraySpec(stored.dtype or expected.dtype, shape)

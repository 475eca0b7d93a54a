"""The errors that shardloader raises of its own."""


class ShardloaderError(Exception):
    """The base of every error below."""


class ConfigError(ShardloaderError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class DataError(ShardloaderError, ValueError):
    """A file or a row is missing, damaged, or not what the settings call for."""


class RefusedError(DataError):
    """A file may be sound, but needs more memory or trust than was given. It is never skipped, or
    the stream would depend on the machine."""


class CheckpointError(ShardloaderError, ValueError):
    """A state cannot be saved, or does not belong to what it is loaded into."""


class WorkerError(ShardloaderError, RuntimeError):
    """A task keeps killing workers, passed its timeout, or cannot cross between processes."""

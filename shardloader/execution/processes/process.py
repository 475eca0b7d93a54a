"""One worker process, as the trainer holds it. Nothing here blocks on the worker."""

import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress

from shardloader.execution.processes.messages import Message, Start, decode, encode

# The path is set before anything is imported, so the worker sees the modules that the trainer does.
_BOOT = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('SHARDLOADER_PATH')); "
    "from shardloader.execution.processes.child import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_DEFAULT_ENVIRONMENT = {
    # Workers are the parallelism; a thread pool in each would only fight the trainer for cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Left alone, glibc gives each task's scratch arrays back, and the next pays for fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
# These override the trainer's own, or JAX in a transform would claim the trainer's accelerator.
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu"}
_REAP_SECONDS = 5
_RECEIVE_BYTES = 1 << 16

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()


class Process:
    def __init__(self, start: Start) -> None:
        self._received, self._unsent = bytearray(), bytearray()
        self.hung_up, self._ours = False, True
        self._socket, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, str(theirs.fileno()), str(os.getpid())],
                env={
                    **_DEFAULT_ENVIRONMENT,
                    **os.environ,
                    **_NO_ACCELERATOR,
                    "SHARDLOADER_PATH": path,
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lifeline, *start.arena_fds.values()],
                process_group=0,  # Ctrl-C is the trainer's to handle
            )
            _arm(lifeline, self._popen.pid)
        except BaseException:
            self._close()
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        self.pid = self._popen.pid
        self._socket.setblocking(False)
        _running.add(self)
        self.send(start)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message) -> None:
        self._unsent += encode(message)
        self.flush()

    def flush(self) -> None:
        # A broken socket is left for `receive` to find, after the last replies.
        with suppress(BlockingIOError, ConnectionError):
            sent = self._socket.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))
            del self._unsent[:sent]

    def receive(self) -> Iterator[Message]:
        """The whole messages that have come."""
        while not self.hung_up:
            try:
                data = self._socket.recv(_RECEIVE_BYTES)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self._received += data
            self.hung_up = not data
            if len(data) < _RECEIVE_BYTES:
                break
        while (message := decode(self._received)) is not None:
            yield message

    def exited(self) -> bool:
        return self._popen.poll() is not None

    def stopped(self) -> bool:
        import psutil

        with suppress(psutil.Error):
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        return False

    def kill(self) -> None:
        """Also ends whatever the worker started."""
        if self._ours:
            self._ours = False
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def end(self) -> str:
        """Kill and reap the process, and say how it ended."""
        self.kill()
        self._close()
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, on a dead disk perhaps
            self._popen.wait(_REAP_SECONDS)
        code = self._popen.returncode
        if code is not None and code >= 0:
            return f"exit status {code}"
        try:
            return signal.Signals(-(code or -signal.SIGKILL)).name
        except ValueError:
            return f"signal {-code}"

    def disown(self) -> None:
        """In a fork of the trainer: let go without touching the worker."""
        self._close()
        self._ours, self._popen.returncode = False, 0

    def _close(self) -> None:
        self._socket.close()
        lifeline, self._lifeline = self._lifeline, -1
        if lifeline >= 0:
            os.close(lifeline)


def _arm(lifeline: int, group: int) -> None:
    """Have Linux kill the worker when our end of the pipe closes, however we end. Unlike a thread
    in the worker, this reaches one that is stopped, or stuck in C."""
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _disown_all() -> None:
    for process in list(_running):
        process.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)

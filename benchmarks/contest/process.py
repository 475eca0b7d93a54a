"""The harness's side of a library's process, which is stopped whenever it is not being asked."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.entrants.job import Job
from benchmarks.settings import CHECKOUT

PEERS_PYTHON = CHECKOUT / ".venvs" / "peers" / "bin" / "python"
_TIMEOUT_SECONDS = 600
OFFLINE = {
    "HF_HUBOFFLINE": "1",
    "HF_DATASETSOFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
}
# glibc then reuses the memory of large batches, where it would fault in fresh pages for each.
PEER_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class EntrantFailed(Exception):
    pass


class EntrantProcess:
    def __init__(self, module: str, scratch: Path) -> None:
        self._module, self._scratch = module, scratch
        self._process: subprocess.Popen | None = None

    def ask(self, action: str, job: Job | None = None, **arguments):
        process = self._process = self._process or self._start()
        request = {"action": action, "job": job and asdict(job), **arguments}
        os.killpg(process.pid, signal.SIGCONT)
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
        ready = select.select([process.stdout], [], [], _TIMEOUT_SECONDS)[0]
        line = process.stdout.readline() if ready else b""
        os.killpg(process.pid, signal.SIGSTOP)
        reply = json.loads(line) if line else {"error": self._log.read_text()[-2000:]}
        if "error" in reply:
            self.close()
            raise EntrantFailed(f"{self._module} failed to {action}:\n{reply['error']}")
        return reply["result"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.stdin.close()
                os.killpg(process.pid, signal.SIGCONT)
                # A library that may exit by itself removes its named shared memory.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    @property
    def _log(self) -> Path:
        return self._scratch / f"{self._module}.log"

    def _start(self) -> subprocess.Popen:
        python = sys.executable if self._module in ("ours", "numpy_loop") else PEERS_PYTHON
        if not Path(python).exists():
            raise SystemExit("the peers are not installed; run scripts/benchmark")
        caches = {"HF_HOME": "huggingface", "LITDATA_CACHE_DIR": "litdata", "KERAS_HOME": "keras"}
        environment = {name: str(self._scratch / folder) for name, folder in caches.items()}
        environment |= OFFLINE if self._module == "ours" else OFFLINE | PEER_MALLOC
        with self._log.open("a") as log:
            return subprocess.Popen(
                [python, "-m", "benchmarks.contest.child", self._module],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=CHECKOUT,
                env=os.environ | environment,
                process_group=0,
            )

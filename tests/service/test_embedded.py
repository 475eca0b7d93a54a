"""The embedded cluster, as `shardloader serve` and `service.start` make it."""

import ipaddress
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from shardloader import pipes, service

pytestmark = pytest.mark.extras

READ_A_LITTLE = """
import os, signal, sys
from shardloader import pipes, service
with service.start(1) as cluster:
    homes = pipes.iterable([0]).map(lambda _: os.environ["HOME"])
    assert list(homes.apply(service.distribute("parallel_epochs", cluster.target))) == [sys.argv[1]]
    assert "ray" not in sys.modules and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_nothing_outside_loopback_is_bound_or_even_tried(tmp_path):
    # The namespace has only loopback, so that a regression here still contacts nobody.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "calls"]
    calls = ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s", "64"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    subprocess.run(
        [*isolated, *traced, *calls, sys.executable, "-c", READ_A_LITTLE, tmp_path],
        env={**environment, "HOME": str(tmp_path)},
        check=True,
    )
    trace = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert "htons(53)" not in trace  # no name is looked up through a local resolver either
    assert (tmp_path / ".ray" / "auth_token").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_serve_runs_until_it_is_ended_and_leaves_no_process(token, until, still_running, ending):
    command = [sys.executable, "-m", "shardloader", "serve"]
    with subprocess.Popen([*command, "--workers=1"], stdout=subprocess.PIPE, text=True) as server:
        try:
            target = server.stdout.readline().strip()
            endless = pipes.iterable(range(5)).repeat()
            cursor = iter(endless.apply(service.distribute("distributed_epoch", target)))
            assert next(cursor) == 0
            stranger = {**os.environ, "RAY_AUTH_TOKEN": "wrong"}
            refused = subprocess.run(
                [*command, "--status", target], env=stranger, capture_output=True
            )
            assert b"token is wrong" in refused.stderr
            processes = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.send_signal(ending)
    assert server.returncode == (0 if ending == signal.SIGTERM else -ending)
    with pytest.raises(service.ServiceError, match="stopped|lost"):
        for _ in cursor:
            pass
    assert len(processes) > 3
    until(lambda: not still_running(processes))

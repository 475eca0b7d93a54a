import socket
import subprocess
import sys

import pytest

from shardloader import pipes, service
from shardloader.cli import main
from shardloader.errors import ConfigError
from shardloader.service.target import check_listening

TARGET = "127.0.0.1:1/name"  # never contacted: every call below is refused before that


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: service.start(-1), "workers"),
        (lambda: service.start(fault_tolerant_mode=True), "needs a work_dir"),
        (lambda: service.start(address=6379), "address must be"),
        (lambda: service.start(name="a/b"), "name must be"),
        (lambda: service.start(reader_timeout=0), "reader_timeout"),
        (lambda: service.register_dataset("grpc://x", pipes.iterable([])), "HOST:PORT/NAME"),
        (lambda: service.register_dataset(TARGET, [1]), "expected a pipe or a loader"),
        (lambda: service.register_dataset(TARGET, pipes.iterable([]), "gzip"), "compression"),
        (lambda: service.from_dataset_id("both", TARGET, "1"), "processing_mode"),
        (lambda: service.from_dataset_id("parallel_epochs", TARGET, 1), "dataset_id"),
        (lambda: service.from_dataset_id("parallel_epochs", TARGET, "1", int), "ArraySpec"),
        (lambda: service.distribute("parallel_epochs", TARGET, job_name=""), "job_name"),
        (lambda: service.distribute("parallel_epochs", TARGET, ranks="auto"), "distributed_epoch"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_port_that_nobody_listens_on_is_an_error():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(service.ServiceError, match="cannot reach 127.0.0.1"):
            check_listening(f"127.0.0.1:{taken.getsockname()[1]}")


def test_without_ray_the_package_imports_and_says_how_to_install_it():
    script = (
        "import sys; sys.modules['ray'] = None; from shardloader import service as s; s.start()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'ConfigError: the data service needs Ray; run: pip install "ray>=' in result.stderr


def test_the_command_names_a_missing_flag(capsys):
    assert main(["serve", "--fault-tolerant-mode"]) == 1
    assert "--work-dir" in capsys.readouterr().err

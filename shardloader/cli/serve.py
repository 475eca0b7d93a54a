"""`shardloader serve`."""

import argparse
import signal
import time
from collections.abc import Sequence
from typing import Any

from shardloader.cli.output import printable
from shardloader.errors import ConfigError
from shardloader.wording import counted

_CHECK_SECONDS = 2
_EXAMPLE = """\
example:
  shardloader serve --workers 8 --address 10.0.0.1:6379 --name data
  shardloader serve --status 10.0.0.1:6379/data"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="run the data service, or list what one is doing",
        description="Run the data service until interrupted. It prints its target first.\n"
        "Whoever has the cluster's token can run code on its workers.",
        epilog=_EXAMPLE,
    )
    add = parser.add_argument
    add("--workers", type=int, default=2, metavar="N", help="how many to start (default: 2)")
    add("--address", metavar="HOST:PORT", help="a Ray cluster (default: one on this machine alone)")
    add("--name", help="the end of the target (default: a random one)")
    add("--worker-cpus", type=float, default=0, metavar="N", help="Ray CPUs that each one reserves")
    add("--work-dir", metavar="FOLDER", help="where --fault-tolerant-mode keeps its state")
    add("--fault-tolerant-mode", action="store_true", help="carry on after a restart")
    add("--status", metavar="TARGET", help="list a service's datasets, jobs and workers, and exit")


def run(args: argparse.Namespace) -> None:
    from shardloader import service

    if args.status is not None:
        report = service.status(args.status)
        for kind in ("dataset", "job", "worker"):
            print(counted(len(report[f"{kind}s"]), kind))
            _print_table(report[f"{kind}s"])
        return
    if args.fault_tolerant_mode and args.work_dir is None:
        raise ConfigError("--fault-tolerant-mode needs --work-dir")
    if args.worker_cpus and args.address is None:
        raise ConfigError("--worker-cpus reserves room on an existing cluster; give its --address")
    settings = args.workers, args.address, args.work_dir, args.fault_tolerant_mode
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = {"num_cpus": args.worker_cpus}
        with service.start(*settings, name=args.name, worker_options=options) as cluster:
            try:
                print(cluster.target, flush=True)
                while cluster._alive():
                    time.sleep(_CHECK_SECONDS)
            except KeyboardInterrupt:  # the way to end it
                return
            raise service.ServiceError("the dispatcher has died; see --fault-tolerant-mode")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_table(rows: Sequence[dict[str, Any]]) -> None:
    if not rows:
        return
    lines = [[name.replace("_", " ") for name in rows[0]]]
    lines += [[_cell(name, value) for name, value in row.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  " + "  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(name: str, value: object) -> str:
    text = "-" if value is None else printable(str(value))
    return text[:8] if name == "node" else text

"""Measure the topics, each in a process of its own, and render what has been measured."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.settings import CHECKOUT, home, setting, variable
from benchmarks.storage import clear_scratch, run_folder, save_result

SETTINGS = {
    "work": "the folder for data and results; default: ~/.cache/shardloader-benchmark",
    "text": "a text file, one paragraph a line, from which the sentences are drawn",
    "workloads": "for `peers`: only these, with commas between",
    "peers": "for `peers`: only these beside shardloader, with commas between",
    "parts": "for `device`: only these of outputs,rates,jpeg,steps,resnet,jax; "
    "for `shuffle`: of labels,accuracy,speed,memory",
    "rounds": "how often each figure is measured; default: 3",
}


def find_topics() -> list[str]:
    """Found without importing them, since some need a framework."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return [p.stem for p in paths if re.search(r"^def measure\(", p.read_text("utf-8"), re.M)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmark", description=__doc__)
    topics = find_topics()
    parser.add_argument("topics", nargs="*", help=f"default: all of {', '.join(topics)}")
    parser.add_argument("--quick", action="store_true", help="a smoke test, on tiny data")
    parser.add_argument("--report", action="store_true", help="only render earlier results")
    for name, text in SETTINGS.items():
        parser.add_argument(f"--{name}", help=text)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [topic for topic in args.topics if topic not in topics]:
        parser.error(f"no topic {', '.join(unknown)}; choose from {', '.join(topics)}")
    if args.text and not Path(args.text).is_file():
        parser.error(f"--text: {args.text} is not a file")
    if args.rounds and not (args.rounds.isdecimal() and int(args.rounds)):
        parser.error(f"--rounds must be 1 or more, not {args.rounds}")
    args.topics = [] if args.report else args.topics or topics
    return args


def measure_here(topic: str) -> None:
    from benchmarks.conditions import conditions

    os.environ[variable("work")] = str(home())  # a topic may change HOME
    work, start = run_folder() / "work", time.monotonic()
    os.environ["SHARDLOADER_CACHE"] = str(work / "cache")
    clear_scratch(work)
    rows = importlib.import_module(f"benchmarks.{topic}").measure(work)
    clear_scratch(work)
    save_result(topic, {"rows": rows, "conditions": conditions()})
    width = max((len(row[0]) for row in rows), default=0)
    for label, figure, *_ in rows:
        print(f"{label:<{width}}  {figure}")
    print(f"({topic} took {time.monotonic() - start:.0f} s)")


def main() -> int:
    args = parse_arguments()
    if args.here:
        measure_here(*args.topics)
        return 0
    for name in [*SETTINGS, "quick"]:
        if value := getattr(args, name):
            is_path = name in ("work", "text")
            os.environ[variable(name)] = os.path.abspath(value) if is_path else str(value)
    failed = []
    for topic in args.topics:
        print(f"\n== {topic}", flush=True)
        python = setting(f"{topic}_python") or sys.executable
        command = [python, "-m", "benchmarks", "--here", topic]
        if subprocess.run(command, cwd=CHECKOUT).returncode:
            failed.append(topic)
    from benchmarks.report import render  # It reads the settings as it is imported.

    print(f"\nwrote {render(find_topics())}")
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

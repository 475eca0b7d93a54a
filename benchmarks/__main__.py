"""Measure the topics, each in a process of its own, and write the results into the manual."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.settings import CHECKOUT, setting, variable

TOPICS = [
    "device",
    "peers",
    "media",
    "gaps",
    "pretraining",
    "padding",
    "shuffle",
    "scale",
    "service",
]
SETTINGS = {
    "work": "the folder for data and results; default: ~/.cache/shardloader-benchmark",
    "text": "a text file, one paragraph a line, from which the sentences are drawn",
    "parts": "only these parts of one topic, with commas between; the others keep their results",
    "peers": "for `peers`: only these beside shardloader, with commas between",
    "rounds": "how often each figure is measured; default: 3",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmark", description=__doc__)
    add = parser.add_argument
    add("topics", nargs="*", help=f"of {', '.join(TOPICS)}; default: all, and then --report")
    add("--quick", action="store_true", help="a smoke test on tiny data, which leaves docs/ alone")
    add("--report", action="store_true", help="write this release's saved results into docs/")
    for name, text in SETTINGS.items():
        add(f"--{name}", *["--workloads"] * (name == "parts"), help=text)
    args = parser.parse_args()
    if unknown := [topic for topic in args.topics if topic not in TOPICS]:
        parser.error(f"no topic {', '.join(unknown)}; choose from {', '.join(TOPICS)}")
    if args.parts and len(args.topics) != 1:
        parser.error("--parts needs exactly one topic")
    if args.text and not Path(args.text).is_file():
        parser.error(f"--text: {args.text} is not a file")
    if args.rounds and not (args.rounds.isdecimal() and int(args.rounds)):
        parser.error(f"--rounds must be 1 or more, not {args.rounds}")
    if not args.topics and not args.report:
        args.topics, args.report = TOPICS, True
    return args


def main() -> int:
    args = parse_arguments()
    for name in [*SETTINGS, "quick"]:
        if value := getattr(args, name):
            is_path = name in ("work", "text")
            os.environ[variable(name)] = os.path.abspath(value) if is_path else str(value)
    failed = []
    for topic in args.topics:
        print(f"\n== {topic}", flush=True)
        python = setting(f"{topic}_python") or sys.executable
        if subprocess.run([python, "-m", "benchmarks.topic", topic], cwd=CHECKOUT).returncode:
            failed.append(topic)
    if args.report:
        from benchmarks.report import render  # It reads the settings as it is imported.

        print(f"\nwrote the pages in {render()}")
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

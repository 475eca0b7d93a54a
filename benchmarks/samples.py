"""A file a sample: .npy files, patches of large ones, and parts of long recordings.

The file system's caches are warm. torch's DataLoader is tried with no worker and with one for each
core, and the faster counts. Both sides deliver torch tensors.
"""

import json
import os
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path

import numpy as np

import shardloader as sl
from benchmarks.contest.process import _OFFLINE, _PEER_MALLOC
from benchmarks.entrants.media_job import BATCH, RATE, steady_rate
from benchmarks.figures import with_spread
from benchmarks.media import ratio
from benchmarks.settings import CHECKOUT, rounds, scaled
from benchmarks.storage import kept

SMALL_FILES, LARGE_FILES, RECORDINGS = scaled(8192, 32), scaled(64, 2), scaled(16, 2)
SIDE, PATCH, MINUTES, PART_SECONDS = scaled(2048, 512), 256, scaled(10, 1), 3
#: Each large file is so many rows of an epoch.
ROWS_A_FILE = scaled(256, 8)
SMALL, PATCHES, PARTS = "small .npy files", "patches of large .npy files", "parts of FLAC files"


def measure(work: Path) -> list[tuple[str, str]]:
    small = kept(work, "utterances", write_utterances)
    large = kept(work, "scenes", write_scenes)
    long = kept(work, "recordings", write_recordings)
    jobs = {
        SMALL: (sl.Files(small), sl.Array("data")),
        PATCHES: (
            table_of(large),
            sl.Array("path", root=large, size=(PATCH, PATCH), crop="random"),
        ),
        PARTS: (table_of(long), sl.Audio("path", root=long, start="start", seconds="seconds")),
    }
    ours: dict[str, list[float]] = {}
    theirs: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds()):
        for job, peer, rate in peer_rates(small, large, long):
            theirs.setdefault((job, peer), []).append(rate)
        for job, (source, field) in jobs.items():
            ours.setdefault(job, []).append(steady_rate(batches(source, field)))
    rows = []
    for job, rates in ours.items():
        rows.append((f"{job}, rows a second: shardloader", with_spread(rates)))
        for peer in (peer for own, peer in theirs if own == job):
            rows.append((f"{job}, rows a second: {peer}", with_spread(theirs[job, peer])))
            rows.append((f"{job}, over {peer}", ratio(rates, theirs[job, peer])))
    return rows


def table_of(folder: Path) -> dict:
    """Each file many times, with the place of a part if it is a recording."""
    paths = sorted(path.name for path in folder.iterdir()) * ROWS_A_FILE
    starts = np.random.default_rng(0).uniform(0, 60 * MINUTES - PART_SECONDS, len(paths))
    return {"path": paths, "start": starts, "seconds": np.full(len(paths), PART_SECONDS)}


def batches(source, field) -> Generator[int, None, None]:
    with sl.load(source, BATCH, fields={"x": field}, shuffle=True, output="torch") as loader:
        while True:
            yield from (len(batch["x"]) for batch in loader)


def peer_rates(*folders: Path) -> list[tuple[str, str, float]]:
    command = [sys.executable, "-m", "benchmarks.entrants.sample_peers", *folders]
    environment = os.environ | _OFFLINE | _PEER_MALLOC
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=environment))


def write_utterances(folder: Path) -> None:
    """From 20 to 200 frames of 80 features, which is 35 kB on average."""
    generator = np.random.default_rng(0)
    for number in range(SMALL_FILES):
        shape = generator.integers(20, 201), 80
        np.save(folder / f"{number:05}.npy", generator.random(shape, np.float32))


def write_scenes(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for number in range(LARGE_FILES):
        np.save(folder / f"{number:03}.npy", generator.random((SIDE, SIDE), np.float32))


def write_recordings(folder: Path) -> None:
    """Filtered noise whose loudness varies, so that the bit rate does too."""
    import soundfile

    generator, time = np.random.default_rng(0), np.arange(60 * MINUTES * RATE) / RATE
    resonance = np.exp(-np.arange(64) / 9) * np.sin(np.arange(1, 65) / 2.2)
    for number in range(RECORDINGS):
        voice = np.convolve(generator.normal(0, 0.02, len(time)), resonance, "same")
        voice *= 0.55 + 0.45 * np.sin(2 * np.pi * 3 * time)
        voice *= np.interp(time, np.arange(60 * MINUTES), generator.random(60 * MINUTES))
        soundfile.write(folder / f"{number:03}.flac", voice, RATE)

"""Images and sound."""

import json
import os
import subprocess
import tarfile
from collections.abc import Callable, Generator, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np

import shardloader as sl
from benchmarks.contest.process import OFFLINE, PEER_MALLOC
from benchmarks.entrants.media_job import BATCH, BUDGET, HEIGHT, RATE, SIZE, WIDTH, steady_rate
from benchmarks.figures import ratio, with_spread
from benchmarks.settings import CHECKOUT, rounds, scaled
from benchmarks.storage import kept

# torchvision works only beside the build of torch that it was made for, so it has its own venv.
PEERS_PYTHON = CHECKOUT / ".venvs" / "media-peers" / "bin" / "python"
PHOTOS, SOUNDS, CLASSES, TARS = scaled(2048, 128), scaled(512, 32), 8, 4
FOLDER, TAR, FLAC = "shardloader, from a folder", "shardloader, from tars", "shardloader"
SOUNDFILE = "torch's DataLoader with soundfile"
load = partial(sl.load, shuffle=True, output="torch")


def parts() -> dict[str, Callable]:
    return {"decoding": decoding}


def decoding() -> Iterator[dict]:
    photos = kept("photos", write_photos)
    tars = kept("photo-tars", partial(write_tars, photos))
    speech = kept("flac", write_speech)
    samples: dict[str, list[float]] = {}
    for _ in range(rounds()):
        rates = {
            FOLDER: steady_rate(images(sl.Files(photos, label="folder"), "data", "label")),
            TAR: steady_rate(images(tars, "jpg", "cls")),
            FLAC: steady_rate(sounds(speech)),
        }
        for name, rate in (rates | peer_rates(photos, tars, speech)).items():
            samples.setdefault(name, []).append(rate)
    hours = {name: [rate / RATE / 3600 for rate in samples.pop(name)] for name in (FLAC, SOUNDFILE)}
    yield from leads("JPEG files", "images", samples)
    yield from leads("FLAC files", "hours", hours)


def leads(files: str, unit: str, samples: dict[str, list[float]]) -> Iterator[dict]:
    """The first loader is ours."""
    ours = next(iter(samples.values()))
    for name, rates in samples.items():
        lead = "" if name.startswith("shardloader") else ratio(ours, rates)
        yield {files: name, f"{unit} a second": with_spread(rates), "shardloader's speed": lead}


def images(source, data: str, label: str) -> Generator[int, None, None]:
    fields = {"image": sl.Image(data, size=SIZE, crop="random", flip=True), "label": label}
    with load(source, BATCH, fields=fields) as loader:
        while True:
            yield from (len(batch["image"]) for batch in loader)


def sounds(speech: Path) -> Generator[int, None, None]:
    fields = {"audio": sl.Audio("data", rate=RATE)}
    with load(sl.Files(speech), sl.Budget(BUDGET, by="audio"), fields=fields) as loader:
        while True:
            yield from (int(batch["audio_length"].sum()) for batch in loader)


def peer_rates(*folders: Path) -> dict[str, float]:
    if not PEERS_PYTHON.exists():
        raise SystemExit("the peers are not installed; run scripts/benchmark")
    command = [PEERS_PYTHON, "-m", "benchmarks.entrants.media_peers", *folders]
    environment = os.environ | OFFLINE | PEER_MALLOC
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=environment))


def write_photos(folder: Path) -> None:
    """Noise whose spectrum falls as that of photographs does, in files of about 80 kB."""
    import PIL.Image

    generator, shape = np.random.default_rng(0), (2 * HEIGHT, 2 * WIDTH)
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])) + 0.002
    noise = generator.normal(size=(4, *shape))
    light, *colors = np.fft.irfft2(np.fft.rfft2(noise) / frequency**1.38)
    scene = np.dstack([light + 0.35 * color for color in colors])
    scene = (128 + 50 * (scene - scene.mean()) / scene.std()).clip(0, 255).astype(np.uint8)
    for number in range(PHOTOS):
        top, left = generator.integers((HEIGHT, WIDTH))
        path = folder / f"class-{number % CLASSES}" / f"{number:05}.jpg"
        path.parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(scene[top : top + HEIGHT, left : left + WIDTH]).save(path, quality=90)


def write_tars(photos: Path, folder: Path) -> None:
    paths = sorted(photos.glob("*/*.jpg"), key=lambda path: path.name)
    for number, part in enumerate(np.array_split(paths, TARS)):
        with tarfile.open(folder / f"photos-{number}.tar", "w") as tar:
            for path in part:
                label = path.parent.name.removeprefix("class-").encode()
                for suffix, data in (("jpg", path.read_bytes()), ("cls", label)):
                    member = tarfile.TarInfo(f"{path.stem}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, BytesIO(data))


def write_speech(folder: Path) -> None:
    """From 2 to 17 seconds of filtered noise in syllables, at about 18 kB a second."""
    import soundfile

    generator, time = np.random.default_rng(0), np.arange(60 * RATE) / RATE
    resonance = np.exp(-np.arange(64) / 9) * np.sin(np.arange(1, 65) / 2.2)
    voice = np.convolve(generator.normal(0, 0.02, len(time)), resonance, "same")
    voice *= 0.55 + 0.45 * np.sin(2 * np.pi * 3 * time)
    for number in range(SOUNDS):
        start, length = generator.integers(40 * RATE), generator.integers(2 * RATE, 17 * RATE)
        soundfile.write(folder / f"{number:05}.flac", voice[start : start + length], RATE)

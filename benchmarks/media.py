"""Images and sound."""

import json
import os
import subprocess
import tarfile
import threading
from collections.abc import Callable, Generator
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import shardloader as sl
from benchmarks.contest.process import _OFFLINE, _PEER_MALLOC
from benchmarks.entrants.media_job import BATCH, BUDGET, HEIGHT, RATE, SIZE, WIDTH, steady_rate
from benchmarks.figures import with_spread
from benchmarks.settings import CHECKOUT, rounds, scaled
from benchmarks.storage import kept

# torchvision works only beside the build of torch that it was made for, so it has its own venv.
PEERS_PYTHON = CHECKOUT / ".venvs" / "media-peers" / "bin" / "python"
PHOTOS, SOUNDS, CLASSES, TARS = scaled(2048, 128), scaled(512, 32), 8, 4
FOLDER, TAR, FLAC = "shardloader, from a folder", "shardloader, from tars", "shardloader"
PILLOW, WEBDATASET = "torch's DataLoader with Pillow", "webdataset with Pillow"
SOUNDFILE = "torch's DataLoader with soundfile"


def measure(work: Path) -> list[tuple[str, str]]:
    photos = kept(work, "photos", write_photos)
    tars = kept(work, "photo-tars", partial(write_tars, photos))
    speech = kept(work, "flac", write_speech)
    folder = sl.Files(photos, label="folder")
    samples: dict[str, list[float]] = {}
    for _ in range(rounds()):
        rates = peer_rates(photos, tars, speech)
        rates[FOLDER] = steady_rate(images(folder, "data", "label"))
        rates[TAR] = steady_rate(images(tars, "jpg", "cls"))
        rates[FLAC] = steady_rate(sounds(speech))
        for name, rate in rates.items():
            samples.setdefault(name, []).append(rate)
    hours = {name: [rate / RATE / 3600 for rate in samples.pop(name)] for name in (FLAC, SOUNDFILE)}
    best = max(samples.keys() - {FOLDER, TAR}, key=lambda name: median(samples[name]))
    busy = {
        workers: beside_python(partial(steady_rate, images(folder, "data", "label", workers)))
        for workers in ("auto", "processes")
    }
    return [
        *((f"jpeg, images a second: {n}", with_spread(rates)) for n, rates in samples.items()),
        (f"jpeg: a folder, over {PILLOW}", ratio(samples[FOLDER], samples[PILLOW])),
        (f"jpeg: tars, over {WEBDATASET}", ratio(samples[TAR], samples[WEBDATASET])),
        (f"jpeg: a folder, over the best peer, {best}", ratio(samples[FOLDER], samples[best])),
        (
            "jpeg, images a second beside a thread that never releases the GIL",
            f"{busy['auto']:,.0f} on threads, {busy['processes']:,.0f} on processes",
        ),
        *((f"flac, hours a second: {n}", with_spread(rates)) for n, rates in hours.items()),
        (f"flac by `Budget`, over {SOUNDFILE}", ratio(hours[FLAC], hours[SOUNDFILE])),
        ("flac: headers read a second, before the first batch", f"{header_rate(speech):,.0f}"),
    ]


def ratio(ours: list[float], theirs: list[float]) -> str:
    return f"{median(ours) / median(theirs):.2f}x"


def images(source, data: str, label: str, workers: str = "auto") -> Generator[int, None, None]:
    fields = {"image": sl.Image(data, size=SIZE, crop="random", flip=True), "label": label}
    with sl.load(source, BATCH, fields=fields, shuffle=True, workers=workers) as loader:
        while True:
            yield from (len(batch["image"]) for batch in loader)


def speech_loader(speech: Path):
    fields = {"audio": sl.Audio("data", rate=RATE)}
    return sl.load(sl.Files(speech), sl.Budget(BUDGET, by="audio"), fields=fields, shuffle=True)


def sounds(speech: Path) -> Generator[int, None, None]:
    with speech_loader(speech) as loader:
        while True:
            yield from (int(batch["audio_length"].sum()) for batch in loader)


def header_rate(speech: Path) -> float:
    start = perf_counter()
    with speech_loader(speech) as loader:
        len(loader)
        return SOUNDS / (perf_counter() - start)


def beside_python(trial: Callable[[], float]) -> float:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    threading.Thread(target=spin).start()
    try:
        return trial()
    finally:
        done.set()


def peer_rates(*folders: Path) -> dict[str, float]:
    if not PEERS_PYTHON.exists():
        raise SystemExit("the peers are not installed; run scripts/benchmark")
    command = [PEERS_PYTHON, "-m", "benchmarks.entrants.media_peers", *folders]
    environment = os.environ | _OFFLINE | _PEER_MALLOC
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

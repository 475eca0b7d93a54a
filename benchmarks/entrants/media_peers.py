"""The peers of the topic `media`. It runs among their packages, and prints each one's rate."""

import json
import random
import sys
from ctypes.util import find_library
from functools import partial
from itertools import count
from pathlib import Path

import soundfile
import spdl.io
import torch
import webdataset
from spdl.pipeline import PipelineBuilder
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.entrants.media_job import BATCH, BUDGET, CORES, HEIGHT, SIZE, WIDTH, steady_rate

AUGMENT = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
ANY_IMAGE, CROP_RANGES = torch.empty(3, HEIGHT, WIDTH), (AUGMENT[0].scale, AUGMENT[0].ratio)
OF_PILLOW = v2.Compose([*AUGMENT, v2.PILToTensor()])


def endless(items):
    for _ in count():
        yield from random.sample(items, len(items))


def from_data_loader(dataset):
    sampler = endless(range(len(dataset)))
    for images, _ in DataLoader(dataset, BATCH, sampler=sampler, num_workers=CORES):
        yield len(images)


def with_torchvision(photos: Path) -> ImageFolder:
    return ImageFolder(photos, v2.Compose(AUGMENT), loader=partial(decode_image, mode="RGB"))


def from_webdataset(tars: Path):
    shards = sorted(map(str, tars.glob("*.tar")))
    dataset = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000)
    dataset = dataset.decode("pil").to_tuple("jpg", "cls").map_tuple(OF_PILLOW, int).batched(BATCH)
    for images, _ in DataLoader(dataset, None, num_workers=CORES):
        yield len(images)


def from_spdl(make_batch, items):
    """A whole batch in one task, which is quicker than a task for each image."""
    builder = PipelineBuilder().add_source(endless(items)).aggregate(BATCH)
    pipeline = (
        builder.pipe(make_batch, concurrency=CORES)
        .add_sink(2)
        .build(num_threads=CORES + 1, max_failures=0)
    )
    with pipeline.auto_stop():
        for images, _ in pipeline:
            yield len(images)


def batch_of_ffmpeg(samples):
    """It is told the images' size, and leaves the channels last."""
    frames = []
    for path, _ in samples:
        top, left, height, width = v2.RandomResizedCrop.get_params(ANY_IMAGE, *CROP_RANGES)
        steps = [f"crop={width}:{height}:{left}:{top}", f"scale={SIZE}:{SIZE}:flags=bilinear"]
        steps += ["format=pix_fmts=rgb24", *["hflip"] * random.getrandbits(1)]
        packets = spdl.io.demux_image(path)
        frames.append(spdl.io.decode_packets(packets, filter_desc=",".join(steps)))
    images = spdl.io.to_torch(spdl.io.convert_frames(frames))
    return images, torch.tensor([label for _, label in samples])


def read_sounds(paths):
    rows = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]
    return torch.nn.utils.rnn.pad_sequence(rows, True), torch.tensor(list(map(len, rows)))


def from_soundfile(speech: Path):
    """Its batches are planned before the clock starts, as ours are."""
    batches, widths = [], []
    lengths = {str(path): soundfile.info(path).frames for path in speech.glob("*.flac")}
    for path in sorted(lengths, key=lengths.get, reverse=True):
        if not batches or (len(batches[-1]) + 1) * widths[-1] > BUDGET:
            batches.append([])
            widths.append(lengths[path])
        batches[-1].append(path)
    sampler = endless(range(len(batches)))
    loader = DataLoader(batches, None, sampler=sampler, num_workers=CORES, collate_fn=read_sounds)
    for _, found in loader:
        yield int(found.sum())


def main(photos: Path, tars: Path, speech: Path) -> None:
    torch.set_num_threads(1)
    decoded = with_torchvision(photos)

    def batch_of_torchvision(rows):
        return torch.utils.data.default_collate([decoded[row] for row in rows])

    streams = {
        "torch's DataLoader with Pillow": from_data_loader(ImageFolder(photos, OF_PILLOW)),
        "webdataset with Pillow": from_webdataset(tars),
        "torch's DataLoader with torchvision's decoder": from_data_loader(decoded),
        "torch's DataLoader with soundfile": from_soundfile(speech),
        "SPDL with torchvision's decoder": from_spdl(batch_of_torchvision, range(len(decoded))),
    }
    if find_library("avcodec"):
        streams["SPDL with its FFmpeg decoder"] = from_spdl(batch_of_ffmpeg, decoded.samples)
    else:
        print("SPDL's own decoder is left out, as FFmpeg is not installed", file=sys.stderr)
    print(json.dumps({name: steady_rate(stream) for name, stream in streams.items()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

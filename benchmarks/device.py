"""Batches on the device."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.conditions import cores
from benchmarks.feeding import models, peers, workloads
from benchmarks.feeding.clock import DEVICE, ON_GPU, Feed, Loop, sized
from benchmarks.feeding.workloads import IMAGE_BATCH, Workload, decoded_photos, ready
from benchmarks.figures import with_spread
from benchmarks.settings import chosen, scaled

OURS, ON_DEVICE = "shardloader", "shardloader with `on_device`"
TORCHVISION = "torch's DataLoader with torchvision's decoder"
JPEG_NEEDS = ["PIL", "simplejpeg", "cykooz_resizer", "torchvision"]
JPEG_SECONDS = sized(4, 1.5, 0.01)
Rows = Iterator[tuple[str, str]]


def measure(work: Path) -> list[tuple[str, str]]:
    # JAX is last, since a process that has started it should not fork.
    parts: dict[str, tuple[Callable[[Path], Rows], list[str]]] = {
        "outputs": (outputs, []),
        "rates": (rates, []),
        "jpeg": (jpeg, JPEG_NEEDS),
        "steps": (small_steps, []),
        "resnet": (resnet_steps, JPEG_NEEDS),
        "jax": (jax_output, ["jax"]),
    }
    wanted = chosen("parts", list(parts))
    hardware = torch.cuda.get_device_name() if ON_GPU else "the CPU, as torch sees no GPU"
    rows = [("device", f"{hardware}; torch {torch.__version__}")]
    for name, (part, needs) in parts.items():
        if name not in wanted:
            rows.append((name, "not run: `--parts` leaves it out"))
        elif missing := [module for module in needs if not find_spec(module)]:
            rows.append((name, f"not run: it needs {', '.join(missing)}"))
        else:
            for row in part(work):
                print(*row, sep=": ", file=sys.stderr, flush=True)
                rows.append(row)
    if not find_spec("torchcodec"):
        rows.append((ON_DEVICE, "not run: it needs torchcodec"))
    return rows


def ratio(samples: list[float], others: list[float]) -> str:
    return f"{median(samples) / median(others):.2f}x"


def loop_over(workload: Workload, **options) -> Loop:
    return Loop(workload.field, cores() * workload.run, **options)


def to_device(workload: Workload) -> Feed:
    return partial(workload.feed, output="torch", device=DEVICE)


def shares(what: str, samples: dict[str, list[float]]) -> Rows:
    """The rate of the first, and those of the others as shares of it."""
    (first, base), *others = samples.items()
    yield f"{what}, rows a second: {first}", with_spread(base)
    for name, own in others:
        yield f"{what}, rows a second: {name}", f"{with_spread(own)}, {ratio(own, base)}"


def outputs(work: Path) -> Rows:
    sentences = workloads.sentences(work)
    tensors = partial(sentences.feed, output="torch")
    feeds = {
        "NumPy output": sentences.feed,
        '`output="torch"`': tensors,
        'the same with `device="cpu"`': partial(tensors, device="cpu"),
        "the same with `pin_memory` too": partial(tensors, device="cpu", pin_memory=True),
    }
    yield from shares("sentences", loop_over(sentences).rates(feeds))


def jax_output(work: Path) -> Rows:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    sentences = workloads.sentences(work)
    ours = partial(sentences.feed, output="jax")
    loop = Loop(sentences.field, sentences.run, wait=jax.block_until_ready)

    @contextmanager
    def put(arrays: Feed) -> Iterator[Iterator[dict]]:
        with arrays() as batches:
            yield map(jax.device_put, batches)

    # JAX narrows int64, so it also gets the batches with that done.
    kinds = {"stored": sentences.feed, "narrowed": ours}
    arrays = {name: ready(feed, scaled(1024, 8), np.asarray) for name, feed in kinds.items()}
    _, best = loop.fastest({name: partial(put, feed) for name, feed in arrays.items()})
    feeds = {"`jax.device_put` of ready batches": best, '`output="jax"`': ours}
    yield from shares(f"sentences to JAX's {jax.default_backend()}", loop.rates(feeds))


def rates(work: Path) -> Rows:
    peers.reuse_large_blocks()
    for make in (
        workloads.sentences,
        workloads.small_tables,
        workloads.large_tables,
        workloads.many_fields,
        workloads.raw_images,
    ):
        workload = make(work)
        loop, title = loop_over(workload), workload.title
        loader, loader_feed = loop.fastest(peers.data_loaders(workload))
        threads, threads_feed = loop.fastest(peers.threads_by_hand(workload))
        feeds = {OURS: to_device(workload), loader: loader_feed, threads: threads_feed}
        if make is workloads.raw_images and ON_GPU:
            feeds["the link"] = peers.link(workload)
        samples = loop.rates(feeds)
        yield from leads(title, samples)
        best = max(samples[loader], samples[threads], key=median)
        yield f"{title}: over the best other loader", ratio(samples[OURS], best)
    if not ON_GPU:
        yield "raw images, rows a second: the link", "not run: it needs a GPU"


def leads(what: str, samples: dict[str, list[float]]) -> Rows:
    """Every rate, and beside those of the others, ours over it."""
    for name, own in samples.items():
        lead = "" if name.startswith(OURS) else f"; {OURS} has {ratio(samples[OURS], own)}"
        yield f"{what}, rows a second: {name}", with_spread(own) + lead


def jpeg_feeds(work: Path, size: int) -> dict[str, Feed]:
    peers.reuse_large_blocks()
    folder = workloads.photos(work)
    feeds = {OURS: decoded_photos(folder, size, DEVICE)}
    if find_spec("torchcodec"):
        feeds[ON_DEVICE] = decoded_photos(folder, size, DEVICE, on_device=True)
    return feeds | {TORCHVISION: peers.torchvision_loader(folder, size)}


def jpeg(work: Path) -> Rows:
    loop = Loop("image", cores(), JPEG_SECONDS)
    yield from leads("JPEG", loop.rates(jpeg_feeds(work, IMAGE_BATCH)))


def slowdowns(what: str, loop: Loop, feeds: Mapping[str, Feed], count: int) -> Rows:
    """The time of a step behind each feed, over that with `count` batches on the device."""
    there = ready(feeds[OURS], count, torch.clone)
    loop.rate(there)  # Kernels are loaded and tuned while no loader works ahead.
    with there() as batches:
        rows = np.mean([next(batches)[loop.field].shape[0] for _ in range(count)])
    samples = loop.rates({"there": there, **feeds})
    base = samples.pop("there")
    times = [1000 * rows / rate for rate in base]
    yield f"a step of {what}: with batches already there", with_spread(times, "ms")
    for name, own in samples.items():
        yield f"a step of {what}, over that: {name}", ratio(base, own)


def small_steps(work: Path) -> Rows:
    peers.reuse_large_blocks()
    for what, make, model in (
        ("an MLP on 8,192 rows", workloads.large_tables, models.mlp),
        ("embeddings of 28 fields", workloads.many_fields, models.embeddings),
        ("a text classifier", workloads.sentences, models.text_classifier),
    ):
        workload = make(work)
        loop = Loop(workload.field, cores(), step=model())
        loader, loader_feed = loop.fastest(peers.data_loaders(workload))
        feeds = {OURS: to_device(workload), loader: loader_feed}
        yield from slowdowns(what, loop, feeds, len(workload.plan))


def resnet_steps(work: Path) -> Rows:
    torch.backends.cudnn.benchmark = True
    loop = Loop("image", sized(cores(), 1, 1), JPEG_SECONDS, models.resnet())
    yield from slowdowns("ResNet-18 from JPEG", loop, jpeg_feeds(work, sized(256, 4, 2)), 8)

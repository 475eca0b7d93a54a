"""Tensors on the device: a GPU if torch sees one, and otherwise the CPU."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from statistics import median

import numpy as np
import torch

from benchmarks.conditions import cores
from benchmarks.feeding import models, peers, workloads
from benchmarks.feeding.clock import DEVICE, ON_GPU, Feed, Loop, sized
from benchmarks.feeding.workloads import IMAGE_BATCH, Workload, decoded_photos, ready
from benchmarks.figures import compact, ratio
from benchmarks.media import leads
from benchmarks.settings import scaled, setting

SECTION = "gpu" if ON_GPU else "cpu"
OURS, PER_ROW, VECTORISED = "shardloader", "DataLoader, per row", "DataLoader, vectorised"
JPEG_NEEDS = ["PIL", "simplejpeg", "cykooz_resizer", "torchvision"]
JPEG_SECONDS = sized(4, 1.5, 0.01)


def parts() -> Iterator[tuple[str, Callable]]:
    yield "versions", versions
    for make in (
        workloads.sentences,
        workloads.small_tables,
        workloads.large_tables,
        workloads.many_fields,
        workloads.raw_images,
    ):
        yield f"rates.{make.__name__}", partial(rates, make)
    for what, make, model in (
        ("a text classifier", workloads.sentences, models.text_classifier),
        ("an MLP on 8,192 rows", workloads.large_tables, models.mlp),
        ("embeddings of 28 fields", workloads.many_fields, models.embeddings),
    ):
        yield f"steps.{model.__name__}", partial(steps, what, make, model)
    # On a CPU these say little, so there they run only if they are named.
    if ON_GPU or setting("parts"):
        if all(map(find_spec, JPEG_NEEDS)):
            yield from {"jpeg": jpeg, "resnet": resnet_steps}.items()
        if find_spec("jax"):  # It is last, since a process that has started JAX should not fork.
            yield "jax", jax_output


def versions() -> Iterator[str]:
    hardware = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    yield f"The device is {hardware}, with torch {torch.__version__}."


def torch_feeds(workload: Workload, loop: Loop) -> dict[str, Feed]:
    """Ours, and the DataLoader at its best with each kind of code."""
    peers.reuse_large_blocks()
    return {
        OURS: partial(workload.feed, output="torch", device=DEVICE),
        PER_ROW: loop.fastest(peers.row_by_row(workload)),
        VECTORISED: loop.fastest(peers.data_loaders(workload)),
    }


def rates(make: Callable[[], Workload]) -> Iterator[dict | str]:
    workload = make()
    loop = Loop(workload.field, cores() * workload.run)
    feeds = torch_feeds(workload, loop)
    feeds["threads by hand"] = loop.fastest(peers.threads_by_hand(workload))
    samples = loop.rates(feeds)
    ours = samples.pop(OURS)
    over = {f"over {name}": ratio(ours, theirs) for name, theirs in samples.items()}
    yield {"workload": workload.title, "rows a second": compact(median(ours)), **over}
    if make is workloads.raw_images and ON_GPU:
        link = compact(loop.rate(peers.link(workload)))
        yield f"The link alone carries {link} rows of *images* a second."


def slowdowns(what: str, loop: Loop, feeds: Mapping[str, Feed], count: int) -> dict:
    """The time of a step behind each feed, over that with `count` batches on the device."""
    there = ready(feeds[OURS], count, torch.clone)
    loop.rate(there)  # Kernels are loaded and tuned while no loader works ahead.
    with there() as batches:
        rows = np.mean([next(batches)[loop.field].shape[0] for _ in range(count)])
    samples = loop.rates({"there": there, **feeds})
    base = samples.pop("there")
    behind = {f"time with {name}": ratio(base, own) for name, own in samples.items()}
    return {"a step of": what, "alone": f"{compact(1000 * rows / median(base))} ms", **behind}


def steps(what: str, make: Callable[[], Workload], model: Callable) -> Iterator[dict]:
    workload = make()
    loop = Loop(workload.field, cores(), step=model())
    yield slowdowns(what, loop, torch_feeds(workload, loop), len(workload.plan))


def jpeg_feeds(size: int) -> dict[str, Feed]:
    peers.reuse_large_blocks()
    folder = workloads.photos()
    feeds = {OURS: decoded_photos(folder, size, DEVICE)}
    if find_spec("torchcodec"):
        feeds["shardloader, `on_device`"] = decoded_photos(folder, size, DEVICE, on_device=True)
    return feeds | {"DataLoader, torchvision's decoder": peers.torchvision_loader(folder, size)}


def jpeg() -> Iterator[dict]:
    loop = Loop("image", cores(), JPEG_SECONDS)
    return leads("JPEG files", "images", loop.rates(jpeg_feeds(IMAGE_BATCH)))


def resnet_steps() -> Iterator[dict]:
    torch.backends.cudnn.benchmark = True
    loop = Loop("image", sized(cores(), 1, 1), JPEG_SECONDS, models.resnet())
    yield slowdowns("ResNet-18 from JPEG", loop, jpeg_feeds(sized(256, 4, 2)), 8)


def jax_output() -> Iterator[dict]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    sentences = workloads.sentences()
    ours = partial(sentences.feed, output="jax")
    loop = Loop(sentences.field, sentences.run, wait=jax.block_until_ready)

    @contextmanager
    def put(arrays: Feed) -> Iterator[Iterator[dict]]:
        with arrays() as batches:
            yield map(jax.device_put, batches)

    # JAX narrows int64, so it also gets the batches with that done.
    kinds = {"stored": sentences.feed, "narrowed": ours}
    arrays = {name: ready(feed, scaled(1024, 8), np.asarray) for name, feed in kinds.items()}
    best = loop.fastest({name: partial(put, feed) for name, feed in arrays.items()})
    samples = loop.rates({OURS: ours, "`jax.device_put` of ready batches": best})
    return leads(f"*sentences* to JAX's {jax.default_backend()}", "rows", samples)

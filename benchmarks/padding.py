"""How much of a batch is padding, and what less of it is worth to a training step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from statistics import median
from time import perf_counter

import numpy as np
import torch

import shardloader as sl
from benchmarks.figures import compact, ratio
from benchmarks.language_model import LanguageModel
from benchmarks.settings import scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import sentences, text_sentences

SECONDS = scaled(3, 0.01)
RANDOM = "random batches of 64"


def parts() -> dict[str, Callable]:
    return {"recipes": recipes, "balance": balance}


def trim(batch: dict) -> dict:
    """`widths` pads to the bucket's width, where GluonNLP pads to the batch's longest row."""
    return batch | {"ids": np.ascontiguousarray(batch["ids"][:, : batch["ids_length"].max()])}


def loader_makers() -> dict[str, partial]:
    lengths = [len(sentence) for sentence in text_sentences()]
    widths = sorted(set(sl.ConstWidthBucket()(max(lengths), min(lengths), 10)))
    load = partial(sl.load, sentences(), shuffle=True)
    equal = sl.Buckets(64, widths=widths)
    return {
        RANDOM: partial(load, 64),
        "ten equal-width buckets": partial(load, equal, batch_transform=trim),
        "`Buckets(64)`": partial(load, sl.Buckets(64)),
        "`Budget(4096)`": partial(load, sl.Budget(4096, too_long="truncate")),
        "`Packed(512, 8)`": partial(load, sl.Packed(512, 8, too_long="truncate")),
    }


def recipes() -> Iterator[dict]:
    makers = loader_makers()
    speeds = trained_tokens_a_second(makers)
    for name, make in makers.items():
        with make() as loader:  # No word has the id 0.
            counts = [(np.count_nonzero(batch["ids"]), batch["ids"].size) for batch in loader]
        tokens, cells = np.sum(counts, axis=0)
        yield {
            "batches": name,
            "padding": f"{1 - tokens / cells:.1%}",
            "real tokens trained a second": compact(median(speeds[name])),
            "gain": ratio(speeds[name], speeds[RANDOM]),
        }


def trained_tokens_a_second(makers: dict[str, partial]) -> dict[str, list[float]]:
    torch.manual_seed(0)
    model = LanguageModel(max(map(len, text_sentences())))
    optimizer = torch.optim.AdamW(model.parameters())

    def rate(batches: Iterator[dict], seconds: float = SECONDS) -> float:
        start, tokens = perf_counter(), 0
        while not tokens or perf_counter() - start < seconds:
            batch = next(batches)
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            tokens += int(batch["ids"].count_nonzero())
        return tokens / (perf_counter() - start)

    with ExitStack() as stack:
        trials = {}
        for name, make in makers.items():
            batches = chain.from_iterable(repeat(stack.enter_context(make(output="torch"))))
            rate(batches, SECONDS / 10)  # starts the workers
            trials[name] = partial(rate, batches)
        return interleaved(trials)


def useful_share(ranks: int, balance: bool) -> str:
    """Each step's mean over its largest padded size, averaged over an epoch."""
    steps = sl.Steps(ranks, balance=balance)
    with sl.load(sentences(), sl.Buckets(64), shuffle=True, steps=steps) as loader:
        sizes = np.reshape([batch["ids"].size for batch in loader], (-1, ranks))
    return f"{(sizes.mean(axis=1) / sizes.max(axis=1)).mean():.1%}"


def balance() -> Iterator[str]:
    yield (
        f"On 32 ranks, a step's mean batch has {useful_share(32, True)} of the padded size of its "
        f"largest with `sl.Steps`, and {useful_share(32, False)} with `balance=False`. "
        "All ranks wait for the largest."
    )

"""Pretraining from Megatron files, beside megatron-core's own dataset."""

import struct
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import torch

import shardloader as sl
from benchmarks.figures import compact, with_spread
from benchmarks.settings import scaled
from benchmarks.timing import interleaved

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about the GPU libraries that it does without
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

LENGTH, ROWS, VOCABULARY = 2048, 8, 50_257
UINT16 = 8  # its code in an index
DOCUMENTS = scaled(2_000_000, 2_000)
WORKERS = scaled((0, 1, 2), (0,))


def measure(work: Path) -> list[tuple[str, str]]:
    small, large = work / "small" / "corpus", work / "large" / "corpus"
    tokens = write_corpus(small, DOCUMENTS)
    rows = [
        ("the corpus", f"{compact(DOCUMENTS)} documents, {compact(tokens)} tokens, in one pair"),
        *speed(small),
        padding(small, tokens),
        *first_batch(small, DOCUMENTS),
    ]
    write_corpus(large, 10 * DOCUMENTS, sparse=True)
    return rows + first_batch(large, 10 * DOCUMENTS)


def write_corpus(prefix: Path, documents: int, sparse: bool = False) -> int:
    """Lengths are log-normal, with a median of 300 tokens and a long tail, as on the web. A
    `sparse` corpus has a real index and only zeros as tokens, which take no room on the disk."""
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(300), 1, documents)).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    prefix.parent.mkdir(parents=True)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, UINT16, documents, documents + 1))
        for array in (lengths, 2 * (ends - lengths), np.arange(documents + 1, dtype="<i8")):
            array.tofile(index)
    some = rng.integers(1, VOCABULARY, 1 << 20, np.uint16)
    with open(f"{prefix}.bin", "wb") as data:
        for _ in range(0, 0 if sparse else ends[-1], len(some)):
            data.write(some)
        data.truncate(2 * ends[-1])
    return int(ends[-1])


def ours(prefix: Path) -> sl.DatasetLoader:
    recipe, causal = sl.Concat(LENGTH, ROWS), sl.CausalLM()
    return sl.load(prefix, recipe, shuffle=True, batch_transform=causal, output="torch")


def theirs(prefix: Path, workers: int = 0) -> torch.utils.data.DataLoader:
    """With its fastest settings: no attention mask, and positions that go on across documents,
    so that it makes them only once. Its index cache starts empty."""
    tokenizer = SimpleNamespace(vocab_size=VOCABULARY, eod=0, pad=-1, unique_identifiers={})
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=tempfile.mkdtemp(dir=prefix.parents[1]),
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    files = GPTDataset.build_low_level_dataset(str(prefix), config)
    documents = np.arange(len(files), dtype=np.int32)
    dataset = GPTDataset(files, str(prefix), documents, None, Split.train, config)
    return torch.utils.data.DataLoader(dataset, ROWS, num_workers=workers, drop_last=True)


def tokens_a_second(make: Callable[[], Iterable[dict]], field: str) -> float:
    """From the first batch on, for two seconds or to the end of the epoch."""
    batches = iter(make())
    next(batches)
    start, tokens = perf_counter(), 0
    for batch in batches:
        array = batch[field].numpy()
        array.reshape(-1)[::512].max()  # a value of each page
        tokens += array.size
        if perf_counter() - start > scaled(2, 0.05):
            break
    return tokens / (perf_counter() - start)


def speed(prefix: Path) -> list[tuple[str, str]]:
    trials = {"ours": partial(tokens_a_second, partial(ours, prefix), "input_ids")}
    for workers in WORKERS:
        trials[str(workers)] = partial(tokens_a_second, partial(theirs, prefix, workers), "tokens")
    rates = interleaved(trials)
    own, best = rates.pop("ours"), max(rates, key=lambda workers: median(rates[workers]))
    ratio = median(own) / median(rates[best])
    return [
        (
            f"tokens a second: `GPTDataset`, at its best with {best} workers",
            with_spread(rates[best]),
        ),
        (
            f"tokens a second: `Concat({LENGTH}, {ROWS})` with `CausalLM`",
            f"{with_spread(own)}, {ratio:.1f}x",
        ),
    ]


def seconds_to_a_batch(make: Callable[[], Iterable[dict]]) -> float:
    """Imports are not counted."""
    start = perf_counter()
    batches = iter(make())
    next(batches)
    return perf_counter() - start


def first_batch(prefix: Path, documents: int) -> list[tuple[str, str]]:
    """Before and after `shardloader index`, which saves the scan of the documents' lengths."""
    label, rows = f"first batch of {compact(documents)} documents", []
    makers = {"ours": partial(ours, prefix), "theirs": partial(theirs, prefix)}
    times = interleaved({name: partial(seconds_to_a_batch, make) for name, make in makers.items()})
    rows.append((f"{label}: `GPTDataset`, with no index cache", with_spread(times["theirs"], "s")))
    command = [sys.executable, "-m", "shardloader", "index", prefix.parent]
    subprocess.run(command, check=True, capture_output=True)
    indexed = interleaved({"ours": partial(seconds_to_a_batch, makers["ours"])})
    for state, samples in (("with no manifest", times["ours"]), ("indexed", indexed["ours"])):
        ratio = median(samples) / median(times["theirs"])
        figure = f"{with_spread(samples, 's')}, {ratio:.2f}x"
        rows.append((f"{label}: `Concat`, {state}", figure))
    return rows


def padding(prefix: Path, tokens: int) -> tuple[str, str]:
    """Counted in the batches themselves: no token is 0."""
    with sl.load(prefix, sl.Concat(LENGTH, ROWS), shuffle=True) as loader:
        counts = [(np.count_nonzero(batch["tokens"]), batch["tokens"].size) for batch in loader]
    found, cells = np.sum(counts, axis=0)
    if found != tokens:
        raise RuntimeError(f"an epoch gave {found:,} of the {tokens:,} tokens")
    share = 1 - found / cells
    return "padding of `Concat`", f"{share:.4%}"

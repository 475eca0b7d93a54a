"""Pretraining from Megatron files, beside megatron-core's own dataset."""

import struct
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import torch

import shardloader as sl
from benchmarks.figures import compact, ratio
from benchmarks.settings import scaled
from benchmarks.storage import kept, scratch
from benchmarks.timing import interleaved

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about the GPU libraries that it does without
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

LENGTH, ROWS, VOCABULARY = 2048, 8, 50_257
UINT16 = 8  # its code in an index
DOCUMENTS, MANY_DOCUMENTS = scaled(1_000_000, 2_000), scaled(20_000_000, 20_000)
WORKERS = scaled((0, 1, 2), (0,))


def parts() -> dict[str, Callable]:
    return {"speed": speed, "start": first_batch}


def corpus(documents: int, sparse: bool = False) -> Path:
    build = partial(write_corpus, documents, sparse)
    return kept(f"megatron-{documents}", build) / "corpus"


def write_corpus(documents: int, sparse: bool, folder: Path) -> None:
    """Lengths are log-normal, with a median of 300 tokens and a long tail, as on the web. A
    `sparse` corpus has a real index and only zeros as tokens, which take no room on the disk."""
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(300), 1, documents)).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    with open(folder / "corpus.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, UINT16, documents, documents + 1))
        for array in (lengths, 2 * (ends - lengths), np.arange(documents + 1, dtype="<i8")):
            array.tofile(index)
    some = rng.integers(1, VOCABULARY, 1 << 20, np.uint16)
    with open(folder / "corpus.bin", "wb") as data:
        for _ in range(0, 0 if sparse else ends[-1], len(some)):
            data.write(some)
        data.truncate(2 * ends[-1])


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
        path_to_cache=tempfile.mkdtemp(dir=scratch()),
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


def row(what: str, own: list[float], peer: list[float], lead: str) -> dict:
    cells = {"shardloader": compact(median(own)), "`GPTDataset`": compact(median(peer))}
    return {"what": what, **cells, "shardloader's speed": lead}


def speed() -> Iterator[dict]:
    prefix = corpus(DOCUMENTS)
    trials = {"ours": partial(tokens_a_second, partial(ours, prefix), "input_ids")}
    for workers in WORKERS:
        trials[str(workers)] = partial(tokens_a_second, partial(theirs, prefix, workers), "tokens")
    own, *others = interleaved(trials).values()
    best = max(others, key=median)
    yield row("tokens a second", own, best, ratio(own, best))


def seconds_to_a_batch(make: Callable[[], Iterable[dict]]) -> float:
    """Imports are not counted."""
    start = perf_counter()
    batches = iter(make())
    next(batches)
    return perf_counter() - start


def first_batch() -> Iterator[dict]:
    prefix = corpus(MANY_DOCUMENTS, sparse=True)
    makers = {"ours": partial(ours, prefix), "theirs": partial(theirs, prefix)}
    trials = {name: partial(seconds_to_a_batch, make) for name, make in makers.items()}
    own, peer = interleaved(trials).values()
    what = f"seconds to the first batch of {compact(MANY_DOCUMENTS)} documents"
    yield row(what, own, peer, ratio(peer, own))

"""`prep --chat`, beside `apply_chat_template` in `datasets.map`."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import shardloader as sl
from benchmarks.figures import with_spread
from benchmarks.settings import scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import NOVELS
from shardloader.memory.host import available_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = scaled(20_000, 50)


def write_chats(path: Path) -> Path:
    """One to three questions and answers in each, which are the text's paragraphs in order."""
    paragraphs = cycle(NOVELS.read_text("utf-8").splitlines())
    with open(path, "w") as file:
        for number in range(CHATS):
            turns = zip(cycle(["user", "assistant"]), islice(paragraphs, 2 + number % 3 * 2))
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path


def save_sentencepiece_model(folder: Path, template: str) -> None:
    """Llama 2's kind and size of tokenizer, trained on the text. It takes a chat as one word."""
    import tokenizers
    import transformers

    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=32_000, special_tokens=reserved, show_progress=False
    )
    trained.train_from_iterator(NOVELS.read_text("utf-8").splitlines()[:CHATS], trainer)
    model = json.loads(trained.to_str())["model"]
    tokenizer = transformers.LlamaTokenizer(
        model["vocab"], list(map(tuple, model["merges"])), chat_template=template
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)


def with_prep(source: Path, model: Path, out: Path):
    return sl.prepare(source, out, chat="messages", tokenizer=model, progress=False)


def with_datasets(source: Path, model: Path, out: Path, processes: int | None):
    """In one process, the tokenizer uses all cores by itself. No loss mask is made."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = datasets.Dataset.from_json(str(source), cache_dir=str(out))
    return chats.map(
        lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        num_proc=processes,
        remove_columns=chats.column_names,
        new_fingerprint="chat",  # or it would spend time on hashing the tokenizer
    )


def chats_a_second(make: Callable[[Path], object], out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    start = perf_counter()
    make(out)
    return CHATS / (perf_counter() - start)


def check_same_ids(shards: Path, mapped) -> None:
    with sl.load(shards, 1024, fields={"ids": sl.Field(flat=True)}) as loader:
        ours = np.concatenate([batch["ids"] for batch in loader])
    assert np.array_equal(ours, mapped.data["ids"].combine_chunks().flatten())


def compare(source: Path, model: Path) -> list[tuple[str, str]]:
    ours, theirs = partial(with_prep, source, model), partial(with_datasets, source, model)
    check_same_ids(ours(model / "ours").folder, theirs(model / "theirs", None))
    cores = available_cores()
    makers = {
        "prep --chat": ours,
        "datasets.map, one process": partial(theirs, processes=None),
        f"datasets.map, {cores} processes": partial(theirs, processes=cores),
    }
    rates = interleaved({n: partial(chats_a_second, makers[n], model / "out") for n in makers})
    prep, *others = map(median, rates.values())
    return [
        *((f"{model.name}, chats a second: {n}", with_spread(rates[n])) for n in rates),
        (f"{model.name}: prep over the faster `datasets.map`", f"{prep / max(others):.2f}x"),
    ]


def measure(work: Path) -> list[tuple[str, str]]:
    """Each goes from JSON lines and a saved tokenizer to files of ids. Imports are not timed."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    source, tokenizer = (
        write_chats(work / "chats.jsonl"),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    tokenizer.save_pretrained(work / "byte-level")
    save_sentencepiece_model(work / "SentencePiece", tokenizer.chat_template)
    # Prep tokenizes a common word only once, so a shorter text, repeated, favours it.
    size = source.stat().st_size / 1e6
    text = f"{size:.0f} MB of chats, from {NOVELS.stat().st_size / 1e6:.1f} MB of distinct text"
    return [
        ("input", text),
        *compare(source, work / "byte-level"),
        *compare(source, work / "SentencePiece"),
    ]

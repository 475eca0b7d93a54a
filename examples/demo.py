"""From a text file to a trained model: `python examples/demo.py [TEXT]`.

It prepares shards, then trains a small next-word model in NumPy. With no argument, the text is
the documentation that comes with Python.
"""

import argparse
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import shardloader as sl

EPOCHS = 4
MAX_STEPS = 300  # an epoch, so that a large text is quick too


class NextWord:
    """Predicts each word from the embedding of the one before it. Trained with Adagrad."""

    def __init__(self, vocab_size, width=32):
        rng = np.random.default_rng(0)
        self.weights = rng.normal(0, 0.1, (2, vocab_size, width)).astype(np.float32)
        self.squares = np.full_like(self.weights, 1e-2)

    def step(self, ids, lengths):
        """Learn from a padded batch. Returns the summed loss and the number of predictions."""
        real = np.arange(1, ids.shape[1]) < lengths[:, None]
        words, rows = np.unique(ids[:, :-1][real], return_inverse=True)
        targets = ids[:, 1:][real]
        embeddings, outputs = self.weights[0, words], self.weights[1]

        scores = embeddings @ outputs.T
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        loss = -np.log(chances[rows, targets] + 1e-12).sum()

        errors = chances * np.bincount(rows).astype(np.float32)[:, None]
        np.subtract.at(errors, (rows, targets), 1)
        gradients = np.zeros_like(self.weights)
        gradients[0, words], gradients[1] = errors @ outputs, errors.T @ embeddings
        self.squares += gradients**2
        self.weights -= 0.1 * gradients / np.sqrt(self.squares)
        return float(loss), len(targets)


def python_docs(folder):
    """Python's documentation topics, one paragraph a line."""
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    path = folder / "python-docs.txt"
    path.write_text("\n".join(dict.fromkeys(paragraphs)), encoding="utf-8")
    return path


def train(loader, model):
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        steps = min(len(loader), MAX_STEPS)
        loss = predictions = rows = tokens = cells = 0
        start = time.perf_counter()
        for batch in tqdm(islice(loader, steps), f"epoch {epoch + 1}", steps, leave=False):
            ids, lengths = batch["ids"], batch["ids_length"]
            batch_loss, count = model.step(ids, lengths)
            loss, predictions = loss + batch_loss, predictions + count
            rows, tokens, cells = rows + len(ids), tokens + lengths.sum(), cells + ids.size
        if not predictions:
            sys.exit("demo: no line has two words to learn from; give a longer text")
        print(
            f"epoch {epoch + 1}: loss {loss / predictions:.3f}, "
            f"{rows / (time.perf_counter() - start):,.0f} rows/s, padding {1 - tokens / cells:.1%}"
        )


def run(text, folder):
    corpus = sl.prepare(
        text or python_docs(folder),
        folder / "shards",
        fields="text",
        tokenize="text:ids",
        vocab_size=2000,
        max_length=128,
        shard_size="256kB" if text is None else "4MB",
    )
    print(f"prepared {corpus.rows:,} rows in {corpus.shards} shard(s), {corpus.vocab_size:,} words")
    with sl.load(corpus.folder, sl.Buckets(64), shuffle=True) as loader:
        train(loader, NextWord(corpus.vocab_size))
        loader.set_epoch(EPOCHS)
        start = time.perf_counter()
        rows = sum(len(batch["ids"]) for batch in loader)
        rate, stats = rows / (time.perf_counter() - start), loader.stats()
        print(
            f"the loader alone: {rate:,.0f} rows/s on {stats.executor}; the kernel made "
            f"{stats.kernel_batches:,} of {stats.batches:,} batches"
        )


def main():
    parser = argparse.ArgumentParser(description="Prepare a text and train a small model on it.")
    parser.add_argument("text", nargs="?", help="a text file, one sentence or paragraph a line")
    text = parser.parse_args().text
    with tempfile.TemporaryDirectory(prefix="shardloader-demo-") as folder:
        try:
            run(text, Path(folder))
        except (sl.ShardloaderError, OSError) as error:
            sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()

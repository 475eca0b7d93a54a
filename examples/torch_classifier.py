"""Train a torch text classifier: `python examples/torch_classifier.py [CSV]`.

The file has a column of texts and a column of class names. With no argument, the texts are the
paragraphs of the documentation that comes with Python, and their classes are its topics.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

import shardloader as sl

EPOCHS = 8
TOPICS = ["compound", "debugger", "formatstrings", "specialnames", "string-methods"]


def python_docs(folder):
    """Each paragraph once, so that none that is held out is also trained on."""
    labels = {
        " ".join(text.split()): topic for topic in TOPICS for text in topics[topic].split("\n\n")
    }
    path = folder / "python-docs.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *labels.items()])
    return path


class Classifier(torch.nn.Module):
    """A linear layer on the mean of a text's word vectors."""

    def __init__(self, words, classes, width=64):
        super().__init__()
        self.embedding = torch.nn.Embedding(words, width, padding_idx=0)
        self.output = torch.nn.Linear(width, classes)
        self.embedding.weight.data *= 0.01  # Words that were never trained on then add little.

    def forward(self, batch):
        lengths = batch["ids_length"].clamp(min=1)
        return self.output(self.embedding(batch["ids"]).sum(dim=1) / lengths[:, None])


def train_epoch(model, optimizer, loader):
    """The losses stay on the device until the end, since reading one waits for it."""
    losses = []
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def evaluate(model, loader):
    labels, guesses = [], []
    for batch in loader:
        labels.append(batch["label"])
        guesses.append(model(batch).argmax(dim=1))
    labels, guesses = torch.cat(labels), torch.cat(guesses)
    print(
        f"held-out accuracy {(guesses == labels).float().mean():.1%} on {len(labels):,} texts; "
        f"the commonest class has {labels.bincount().max() / len(labels):.1%}"
    )


def run(table, text, label, folder):
    corpus = sl.prepare(
        table or python_docs(folder),
        folder / "shards",
        fields=[text, label],
        tokenize=f"{text}:ids",
        classes=label,
        max_length=256,
        split={"train": 0.8, "test": 0.2},
        stratify=label,
    )
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Classifier(corpus.vocab_size, len(corpus.classes[label])).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    # The loader copies batches to the device ahead of the loop.
    options = {"fields": {"ids": "ids", "label": label}, "output": "torch", "device": device}
    with sl.load(folder / "shards/train", sl.Buckets(32), shuffle=True, **options) as loader:
        for epoch in range(EPOCHS):
            print(f"epoch {epoch}: loss {train_epoch(model, optimizer, loader):.4f}")
    with sl.load(folder / "shards/test", sl.Buckets(256), **options) as loader:
        evaluate(model, loader)


def main():
    parser = argparse.ArgumentParser(description="Train a text classifier, and test it.")
    parser.add_argument("csv", nargs="?", help="a table with a header; default: Python's docs")
    parser.add_argument("--text", default="text", help="the column of texts; default: text")
    parser.add_argument("--label", default="label", help="the column of classes; default: label")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(args.csv, args.text, args.label, Path(folder))
        except (sl.ShardloaderError, OSError) as error:
            sys.exit(f"torch_classifier: {error}")


if __name__ == "__main__":
    main()

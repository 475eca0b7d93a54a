"""A GluonNLP program, with `shardloader.gluon` imported in place of `gluonnlp.data`.

The task is made up: ids below 60 are one class's words, and ids from 40 on are the other's.
"""

import tempfile

import mxnet as mx
import numpy as np
from mxnet import gluon

from shardloader.gluon import batchify as bf
from shardloader.gluon.loading import DatasetLoader, NumpyDataset
from shardloader.gluon.sampler import FixedBucketSampler, SplitSampler

mx.npx.set_np()
FILES = 4


def write_files(folder):
    rng = np.random.default_rng(0)
    for part in range(FILES):
        labels = rng.integers(2, size=500)
        ids = [rng.integers(1, 60, rng.integers(3, 40)) + 40 * label for label in labels]
        np.savez(f"{folder}/part-{part}.npz", ids=np.array(ids, dtype=object), labels=labels)


def prepare_dataset(filenames):
    return NumpyDataset(filenames[0], allow_pickle=True)


def prepare_sampler(dataset, batch_size):
    lengths = dataset.transform(lambda ids, label: len(ids))
    return FixedBucketSampler(lengths, batch_size, num_buckets=4, shuffle=True)


class Classifier(gluon.Block):
    def __init__(self):
        super().__init__()
        self.embedding = gluon.nn.Embedding(100, 16)
        self.output = gluon.nn.Dense(2)

    def forward(self, ids):
        mask = mx.np.expand_dims(ids > 0, -1).astype("float32")
        return self.output((self.embedding(ids) * mask).sum(axis=1) / mask.sum(axis=1))


def train(folder):
    mx.random.seed(0)
    model = Classifier()
    model.initialize()
    trainer = gluon.Trainer(model.collect_params(), "adam", {"learning_rate": 0.01})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()

    loader = DatasetLoader(
        f"{folder}/part-*.npz",
        file_sampler=SplitSampler(FILES),
        dataset_fn=prepare_dataset,
        batch_sampler_fn=prepare_sampler,
        batch_sampler_params={"batch_size": 64},
        batchify_fn=bf.Tuple(bf.Pad(val=0), bf.Stack()),
        num_dataset_workers=1,
        num_batch_workers=1,
    )
    for epoch in range(3):
        losses = []
        for ids, labels in loader:
            with mx.autograd.record():
                loss = cross_entropy(model(ids), labels).mean()
            loss.backward()
            trainer.step(1)
            losses.append(loss.asnumpy())
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data:
        write_files(data)
        train(data)

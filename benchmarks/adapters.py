"""What the framework adapters add to a training step.

Each framework runs a step that computes next to nothing, once fed by a loader through its adapter,
and once from a list of the same batches. The difference is the loader and the adapter together.
"""

import logging
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import accelerate
import lightning
import numpy as np
import torch
import transformers

import shardloader as sl
from benchmarks.settings import scaled
from benchmarks.timing import interleaved
from shardloader.huggingface import Trainer, prepare
from shardloader.lightning import DataModule

STEPS, ROWS, STEP_SECONDS = scaled(2000, 20), 32, 0.010


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.times: list[float] = []

    def forward(self, ids, labels):
        self.times.append(time.perf_counter())
        return {"loss": self.weight * 0}

    def training_step(self, batch):
        return self(batch["ids"], batch["labels"])["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def in_lightning(model: Model, data, work: Path) -> None:
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet
    )
    trainer.fit(model, iter(data) if isinstance(data, list) else DataModule(data))


def in_accelerate(model: Model, data, work: Path) -> None:
    accelerator = accelerate.Accelerator(cpu=True)
    for batch in data if isinstance(data, list) else prepare(accelerator, data):
        with accelerator.accumulate(model):
            accelerator.backward(model.training_step(batch))


def in_trainer(model: Model, data, work: Path) -> None:
    never = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
    args = transformers.TrainingArguments(
        str(work / "run"), num_train_epochs=1, use_cpu=True, disable_tqdm=True, **never
    )
    trainer = Trainer(model, args, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    if isinstance(data, list):
        trainer.get_train_dataloader = lambda: data
    trainer.train()


def measure(work: Path) -> list[tuple[str, str]]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    with sl.ShardWriter(work / "shards", ragged=["ids"]) as writer:
        for length in rng.integers(1, 64, STEPS * ROWS):
            writer.write({"ids": np.ones(length, np.int32), "labels": 0})
    load = partial(sl.load, work / "shards", sl.Buckets(ROWS), shuffle=True, output="torch")
    with load() as loader:
        batches = [{key: batch[key] for key in ("ids", "labels")} for batch in loader]

    def seconds_a_step(framework, data) -> float:
        framework(model := Model(), data, work)
        return (model.times[-1] - model.times[0]) / (len(model.times) - 1)

    def with_loader(framework) -> float:
        with load() as loader:
            return seconds_a_step(framework, loader)

    rows = []
    frameworks = {"Lightning": in_lightning, "accelerate": in_accelerate, "Trainer": in_trainer}
    for name, framework in frameworks.items():
        seconds_a_step(framework, batches[:10])
        trials = {
            "list": partial(seconds_a_step, framework, batches),
            "loader": partial(with_loader, framework),
        }
        bare, fed = map(median, interleaved(trials).values())
        share = f"{(fed - bare) / STEP_SECONDS:+.1%} of a 10 ms step"
        figure = f"{fed * 1e6:.0f} µs, against {bare * 1e6:.0f} µs from a list: {share}"
        rows.append((f"{name}: an empty step with a loader", figure))
    return rows

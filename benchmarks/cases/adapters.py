"""Each framework with a step that computes nothing, fed through its adapter and from a list."""

import logging
import warnings
from collections.abc import Callable
from functools import partial

import accelerate
import lightning
import torch
import transformers

from benchmarks.cases.case import Case
from benchmarks.cases.data import FEW_ROWS, dense, load
from benchmarks.storage import scratch
from shardloader import huggingface
from shardloader.lightning import DataModule

READY = "a list of batches"


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, y):
        self.seen.append((x, y))
        return {"loss": self.weight * 0}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def sides(train: Callable):
    """Ours includes making the loader. Both give the batches that the model saw."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    make = partial(load, dense(FEW_ROWS), 32, output="torch")

    def seen(data) -> list:
        train(model := Model(), data)
        return model.seen

    def ours() -> list:
        with make() as loader:
            return seen(loader)

    with make() as loader:
        return ours, partial(seen, list(loader))


@Case("Lightning", READY, fresh=True)
def in_lightning():
    def train(model: Model, data) -> None:
        quiet = ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"]
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(quiet, False))
        trainer.fit(model, iter(data) if isinstance(data, list) else DataModule(data))

    return sides(train)


@Case("accelerate", READY, fresh=True)
def in_accelerate():
    def train(model: Model, data) -> None:
        accelerator = accelerate.Accelerator(cpu=True)
        for batch in data if isinstance(data, list) else huggingface.prepare(accelerator, data):
            with accelerator.accumulate(model):
                accelerator.backward(model.training_step(batch))

    return sides(train)


@Case("the Hugging Face Trainer", READY, fresh=True)
def in_trainer():
    def train(model: Model, data) -> None:
        never = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
        arguments = transformers.TrainingArguments(
            str(scratch() / "run"), num_train_epochs=1, use_cpu=True, disable_tqdm=True, **never
        )
        trainer = huggingface.Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        if isinstance(data, list):
            trainer.get_train_dataloader = lambda: data
        trainer.train()

    return sides(train)

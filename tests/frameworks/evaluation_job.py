"""Two ranks evaluate batches that do not divide evenly, and train from where a loader stands."""

import datetime

import lightning
import numpy as np
import torch
import transformers
from accelerate import Accelerator
from jobs import error_of, report, run_ranks
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import shardloader as sl
from shardloader.huggingface import Trainer, prepare
from shardloader.lightning import DataModule


def load(recipe, rows=5, **options):
    return sl.load({"row": np.arange(1, rows + 1)}, recipe, workers=0, **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 2), []

    def configure_model(self):
        if self.device_mesh and not hasattr(self.layer, "unshard"):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def forward(self, row):
        self.seen.append(row.tolist())
        return {"loss": self.layer(row[:, None].float()).mean(), "logits": row}

    def training_step(self, batch):
        return self(batch["row"])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(train=None, val=None, strategy="ddp", path=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"devices": 2, "max_epochs": 1, "enable_model_summary": False, **quiet, **options}
    trainer, model = lightning.Trainer(accelerator="cpu", strategy=strategy, **options), Model()
    data = DataModule(train, val)
    if train:
        return error_of(lambda: trainer.fit(model, data, ckpt_path=path)) or model.seen
    return error_of(lambda: trainer.validate(model, data, verbose=False)) or model.seen


def make_trainer(train=None, folder="out", **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, **{"num_train_epochs": 1, **quiet, **options})
    return Trainer(Model(), args, train_dataset=train)


def run(rank):
    record, accelerator = {}, Accelerator(cpu=True)
    for name, recipe in {"two": 2, "one": 1, "full": sl.Rows(2, "drop")}.items():
        rows = 6 if name == "full" else 5
        sharded = ModelParallelStrategy(2, 1, timeout=datetime.timedelta(seconds=100))
        _, predicted = make_trainer().predict(load(recipe, rows)).predictions
        batches = prepare(accelerator, load(recipe, rows, index=True))
        record[name] = {
            "ddp": with_lightning(val=load(recipe, rows)),
            "sharded": with_lightning(val=load(recipe, rows), strategy=sharded),
            "trainer": predicted.tolist(),
            "accelerate": [accelerator.gather_for_metrics(b["row"]).tolist() for b in batches],
        }
        accelerator = Accelerator(cpu=True)  # a Trainer resets the state of earlier ones
    dropping = load(1, ranks=sl.Ranks(tail="drop"))
    record["dropped"] = with_lightning(val=dropping, strategy=ModelParallelStrategy(2, 1))
    record["trained"] = with_lightning(load(1))

    def moved():
        loader = load(1, 8, steps=sl.Steps(2, total=4))
        if rank == 0:
            loader.seek(2)
        return loader

    (trainer := make_trainer(moved())).train()
    record["moved"] = [with_lightning(moved()), trainer.model.seen]
    (plain := load(1, 6, ranks=sl.Ranks(rank, 2, "uneven"))).load_state_dict(_after_a_step(rank))
    record["uneven"] = [batch["row"].tolist() for batch in prepare(Accelerator(cpu=True), plain)]
    report("run", rank, record)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _after_a_step(rank):
    next(iter(loader := load(1, 6, ranks=sl.Ranks(rank, 2, "uneven"))))
    return loader.state_dict()


if __name__ == "__main__":
    run_ranks(run)

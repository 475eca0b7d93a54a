"""Lightning's own ddp launch. The first run is killed in its last fit, and the second resumes."""

import os
from collections import defaultdict

import lightning
import torch
from jobs import EPOCHS, RECIPES, error_of, load, planned, report, report_and_die, run_ranks
from lightning.pytorch.callbacks import ModelCheckpoint

import shardloader as sl
from shardloader.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self, after_step=lambda model: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [[] for _ in range(EPOCHS)], defaultdict(list)
        self.begun, self.after_step = [], after_step

    def on_train_epoch_start(self):
        self.begun.append(self.current_epoch)

    def training_step(self, batch):
        self.after_step(self)
        self.trained[self.current_epoch].append(batch["row"].tolist())
        return ((self.weight - batch["row"] / 100) ** 2).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[self.current_epoch] += batch["row"].tolist()
        self.test_step(batch)

    def test_step(self, batch):
        self.log("mean", batch["row"].double().mean(), sync_dist=True, batch_size=len(batch["row"]))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["row"].tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.estimate = estimate = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / estimate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def record(self):
        names = ("trained", "validated", "begun", "estimate")
        return {"weight": self.weight.item(), **{name: getattr(self, name) for name in names}}


def make_trainer(saved_in=None, callbacks=(), **options):
    every_step = {"every_n_train_steps": 1, "save_top_k": -1, "enable_version_counter": False}
    savers = [ModelCheckpoint(saved_in, "{step}", **every_step)] if saved_in else []
    return lightning.Trainer(
        **{"max_epochs": EPOCHS, "accelerator": "cpu", "logger": False} | options,
        callbacks=[*savers, *callbacks],
        enable_checkpointing=bool(savers or callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit(recipe, model, ckpt_path=None, saved_in=None):
    trainer = make_trainer(saved_in, devices=2, strategy="ddp")
    with load(recipe) as train, load(recipe) as val:
        trainer.fit(model, DataModule(train, val), ckpt_path=ckpt_path)
    return trainer


def first_run(rank):
    with load("rows") as early:
        record = {"length before the launch": len(early)}
        next(iter(early))
        for recipe in RECIPES:
            trainer = fit(recipe, model := Model(), saved_in=recipe)
            record[recipe] = {**model.record(), "planned": planned(recipe, rank, 2)}
            with load(recipe) as loader:
                data = DataModule(test=loader, predict=loader)
                record[recipe]["mean"] = trainer.test(model, data, verbose=False)[0]["mean"]
                record[recipe]["predicted"] = trainer.predict(model, data)
        record["after a peek"] = [batch["row"].tolist() for batch in early]
    with sl.load({"row": [0]}, 4) as one:
        record["one batch"] = error_of(lambda: trainer.validate(model, DataModule(val=one)))

    def die(model):
        if model.global_step == 3:
            report_and_die(rank, record)

    fit("buckets", Model(die), saved_in="killed")


def second_run(rank):
    record = {}
    for recipe in RECIPES:
        lengths = [len(batches) for batches in planned(recipe, rank, 2)]
        for step in (lengths[0], lengths[0] + 2, lengths[0] + lengths[1]):
            fit(recipe, model := Model(), f"{recipe}/step={step}.ckpt")
            record.setdefault(recipe, []).append({"step": step, **model.record()})
    trainer = fit("buckets", model := Model(), "killed/step=3.ckpt")
    record["buckets"].append({"step": 3, **model.record()})
    report("second", rank, record)
    trainer.strategy.barrier()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:  # Lightning has started this script again
        first_run(1)
    run_ranks(first_run, ranks=1, variables=False, killed=True)
    run_ranks(second_run)

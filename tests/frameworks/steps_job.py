"""Each framework trains on steps on two ranks, and then goes on with a changed mix on one."""

import lightning
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from jobs import error_of, load, report, run_ranks
from lightning.pytorch.callbacks import ModelCheckpoint

import shardloader as sl
from shardloader.huggingface import Trainer, prepare
from shardloader.lightning import DataModule

PER_STEP, SAVED_AT = 4, 3


def make(changed=None, **options):
    """The run before its mix is `changed`, after it, or with None as one schedule."""
    sources = {"old": ("shards", 1)}
    if changed is not False:
        sources["new"] = "shards", 2 if changed else {SAVED_AT: 2}
    steps = sl.Steps(PER_STEP, total=SAVED_AT if changed is False else 7)
    fields = {"row": "row", "ids": "ids"}
    return sl.load(sl.Mix(sources), sl.Buckets(8, 3), shuffle=True, fields=fields, steps=steps)


def epochs():
    return load("buckets", steps=sl.Steps(PER_STEP))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.ones(())), []

    def forward(self, row):
        self.trained.append(row.tolist())
        return {"loss": ((self.weight - row / 100) ** 2).mean()}

    def training_step(self, batch):
        return self(batch["row"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(loader, ranks, folder, resume=False, group=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED_AT, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_epochs=2,
        accumulate_grad_batches=group or PER_STEP // ranks,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    path = f"{folder}/step={SAVED_AT}.ckpt" if resume else None
    trainer.fit(model := Model(), DataModule(loader, allow_changes=True), ckpt_path=path)
    return model


def with_accelerate(loader, ranks, folder, resume=False, group=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=group or PER_STEP // ranks)
    model = Model()
    parallel, optimizer = accelerator.prepare(model, model.configure_optimizers())
    train = prepare(accelerator, loader, allow_changes=True)
    if resume:
        accelerator.load_state(folder)
    updates = 0
    for _ in range(2):
        for batch in train:
            with accelerator.accumulate(parallel):
                accelerator.backward(parallel(batch["row"])["loss"])
                optimizer.step()
                optimizer.zero_grad()
            updates += accelerator.sync_gradients
            if accelerator.sync_gradients and updates == SAVED_AT and not resume:
                accelerator.save_state(folder)
    return model


def with_trainer(loader, ranks, folder, resume=False, group=None):
    args = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        gradient_accumulation_steps=group or PER_STEP // ranks,
        save_steps=SAVED_AT,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(model := Model(), args, train_dataset=loader, allow_changes=True)
    trainer.train(f"{folder}/checkpoint-{SAVED_AT}" if resume else None)
    return model


FRAMEWORKS = {"accelerate": with_accelerate, "trainer": with_trainer, "lightning": with_lightning}


def trained(name, loader, *arguments, **options):
    with loader:
        model = FRAMEWORKS[name](loader, *arguments, **options)
    return {"trained": model.trained, "weight": model.weight.item()}


def on_two(rank):
    record = {}
    for name in FRAMEWORKS:
        record[name] = {
            "total": trained(name, make(), 2, f"{name}-whole"),
            "before": trained(name, make(False), 2, f"{name}-total"),
            "epochs": trained(name, epochs(), 2, f"{name}-epochs"),
        }
    with make(False) as loader:
        list(loader)
        dcp.save({"loader": loader}, checkpoint_id="dcp")
    report("two", rank, record)
    torch.distributed.barrier()


def on_one(rank):
    with make(True) as loader, make() as whole:
        dcp.load(state := {"loader": loader.state_dict()}, checkpoint_id="dcp")
        loader.load_state_dict(state["loader"], allow_changes=True)
        record = {"dcp": [b["row"].tolist() for b in loader]}
        record["planned"] = [b["row"].tolist() for b in whole]
    for name in FRAMEWORKS:
        record[name] = {
            "total": trained(name, make(True), 1, f"{name}-total", resume=True),
            "epochs": trained(name, epochs(), 1, f"{name}-epochs", resume=True),
            "mismatch": error_of(lambda: trained(name, make(), 1, "unused", group=3)),  # noqa: B023
        }
    for copy in range(2):
        report("one", copy, record)


if __name__ == "__main__":
    run_ranks(on_two)
    run_ranks(on_one, ranks=1, variables=False)

"""accelerate, then the Trainer. The first run is killed in its last fit, and the second resumes."""

import torch
import transformers
from accelerate import Accelerator
from jobs import EPOCHS, RECIPES, error_of, load, planned, report, report_and_die, run_ranks

import shardloader as sl
from shardloader.huggingface import Trainer, prepare


def accelerate_loop(recipe, resume=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    record = {"trained": [], "synced": [], "gathered": [], "objects": [], "torch": []}
    with prepare(accelerator, load(recipe)) as train, prepare(accelerator, load(recipe)) as val:
        if resume:
            accelerator.load_state(resume)
        for epoch in range(train.epoch, EPOCHS):
            for number, batch in enumerate(train):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["row"][:, None] / 100).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                    for _ in val:  # a loop that is left early must not stay the active one
                        break
                    val.set_epoch(0)
                record["trained"].append(batch["row"].tolist())
                record["synced"].append(accelerator.sync_gradients)
                if (epoch, number) == (1, 3) and not resume:
                    accelerator.save_state(f"accelerate-{recipe}")
                    record["saved at"] = len(record["trained"])
        for batch in val:
            rows, lengths = accelerator.gather_for_metrics((batch["row"], batch["ids_length"]))
            assert len(rows) == len(lengths)
            record["gathered"] += rows.tolist()
            record["objects"] += accelerator.gather_for_metrics(batch["row"].tolist())
    for batch in accelerator.prepare(torch.utils.data.DataLoader(range(21), 4)):
        record["torch"] += accelerator.gather_for_metrics(batch).tolist()
    return record | {"weight": accelerator.unwrap_model(model).weight.item()}


def accelerate_corners(rank):
    accelerator, rows = Accelerator(cpu=True), {}
    for name, loader in {
        "uneven": load(sl.Rows(70), window=None, ranks=sl.Ranks(tail="uneven")),
        "filled": load(sl.Rows(70, "pad"), window=None),
        "one batch": load(sl.Rows(200), window=None),
    }.items():
        with loader:
            batches = prepare(accelerator, loader)
            assert prepare(accelerator, loader) is batches
            rows[name] = [accelerator.gather_for_metrics(b["row"]).tolist() for b in batches]
    with prepare(accelerator, load("rows")) as loader:
        for _ in loader:
            widths = error_of(lambda: accelerator.gather_for_metrics(torch.ones(2, rank + 1)))
    return {"rows": rows, "widths": widths}


class Model(torch.nn.Module):
    """Like a language model, it divides its loss by the `num_items_in_batch` that it is given."""

    def __init__(self, after_step=lambda model: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.after_step = [], after_step

    def forward(self, row, labels, **kwargs):
        assert kwargs.keys() <= {"num_items_in_batch"}
        if self.training:
            self.after_step(self)
            self.trained.append(row.tolist())
        total = ((self.weight - labels / 100) ** 2).sum()
        return {"loss": total / kwargs.get("num_items_in_batch", len(row)), "logits": row}


def make_trainer(recipe, folder, model=None, **options):
    settings = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": 2, "save_steps": 1}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "learning_rate": 0.01}
    fields = {"row": "row", "label": "row", "ids": "ids"}
    return Trainer(
        model or Model(),
        transformers.TrainingArguments(folder, **settings | quiet | options),
        train_dataset=load(recipe, fields=fields),
        eval_dataset=load(recipe, fields=fields),
        compute_metrics=lambda result: {"rows": len(result.predictions)},
    )


def train(recipe, folder, resume=None, model=None, **options):
    trainer = make_trainer(recipe, folder, model, **options)
    with trainer.train_dataset, trainer.eval_dataset as val:
        trainer.train(resume)
        model, state, predicted = trainer.model, trainer.state, trainer.predict(val)
    return {
        "trained": model.trained,
        "weight": model.weight.item(),
        "epoch": state.epoch,
        "updates": [state.global_step, state.max_steps],
        "metrics": predicted.metrics,
        "evaluated": [line["eval_rows"] for line in state.log_history if "eval_rows" in line],
        "predicted": predicted.predictions.tolist(),
    }


def first_run(rank):
    record = {"corners": accelerate_corners(rank)}
    for recipe in RECIPES:
        record[recipe] = {
            "planned": planned(recipe, rank, 2),
            "accelerate": accelerate_loop(recipe),
            "trainer": train(recipe, recipe, eval_strategy="epoch"),
        }

    def die(model):
        if len(model.trained) == 5:
            report_and_die(rank, record)

    train("buckets", "killed", model=Model(die))


def second_run(rank):
    record = {}
    for recipe in RECIPES:
        length = len(planned(recipe, rank, 2)[0])
        updates = -(-length // 2)
        record[recipe] = {
            "accelerate": accelerate_loop(recipe, f"accelerate-{recipe}"),
            "trainer": {
                steps: train(recipe, "resumed", f"{recipe}/checkpoint-{update}", save_strategy="no")
                for steps, update in [(length, updates), (length + 2, updates + 1)]
            },
        }
    record["buckets"]["trainer"][4] = train("buckets", "killed", True, save_strategy="no")
    report("second", rank, record)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_ranks(first_run, killed=True)
    run_ranks(second_run)

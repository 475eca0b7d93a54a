from itertools import chain, islice
from pathlib import Path

import pytest

import shardloader as sl

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:::lightning")]


def flat(lists):
    return list(chain.from_iterable(lists))


@pytest.fixture(scope="module")
def ranks(launch):
    return launch("evaluation_job.py")["run"]


@pytest.mark.parametrize(("recipe", "count"), [("two", 5), ("one", 5), ("full", 6)])
def test_every_adapter_evaluates_each_row_once(ranks, recipe, count):
    rows, (first, second) = list(range(1, count + 1)), (rank[recipe] for rank in ranks)
    assert flat(first["ddp"] + second["ddp"]) == rows
    assert sorted(first["trainer"]) == sorted(flat(first["accelerate"])) == rows
    if recipe == "one":
        assert all('tail="drop"' in rank["sharded"] for rank in (first, second))
        assert [rank["dropped"] for rank in ranks] == [[[1], [2]], [[3], [4]]]
    else:
        assert flat(first["sharded"] + second["sharded"]) == rows
        assert len(first["sharded"]) == len(second["sharded"])


def test_training_repeats_a_batch_where_none_can_be_divided(ranks):
    assert [rank["trained"] for rank in ranks] == [[[1], [2], [3]], [[4], [5], [5]]]


def test_ranks_start_where_the_loader_stands(ranks):
    assert [rank["moved"] for rank in ranks] == [[[[5], [7]]] * 2, [[[6], [8]]] * 2]
    assert [rank["uneven"] for rank in ranks] == [[[2], [3]], [[5], [6]]]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(tmp_path)
    import evaluation_job

    return evaluation_job


@pytest.fixture(params=["lightning", "trainer"])
def train(request, job):
    """Gives the batches of two epochs, or of what is left of them after `resume` updates."""

    def train(loader, resume=None):
        if request.param == "trainer":
            trainer = job.make_trainer(
                loader, num_train_epochs=2, save_strategy="steps", save_steps=1
            )
            path = resume and f"out/checkpoint-{resume}"
            return job.error_of(lambda: trainer.train(path)) or trainer.model.seen
        every = {"every_n_train_steps": 1, "save_top_k": -1, "enable_version_counter": False}
        saver = job.lightning.pytorch.callbacks.ModelCheckpoint("out", "{step}", **every)
        options = {"devices": 1, "max_epochs": 2, "callbacks": saver, "enable_checkpointing": True}
        path = resume and f"out/step={resume}.ckpt"
        return job.with_lightning(loader, strategy="auto", path=path, **options)

    return train


def test_a_loaded_state_is_where_training_starts_also_for_its_checkpoints(job, train):
    plain, loader, *resumed = (job.load(2, 10, shuffle=True) for _ in range(5))
    plain.set_epoch(3)
    list(islice(batches := iter(plain), 2))
    loader.load_state_dict(plain.state_dict())
    expected = [batch["row"].tolist() for batch in [*batches, *plain]]
    assert train(loader) == expected and len(expected) == 8
    for updates, fresh in zip([1, 3, 5], resumed, strict=True):
        assert train(fresh, updates) == expected[updates:]


def test_a_look_at_a_batch_does_not_move_the_start(job, train):
    plain, loader = (job.load(2, 6, shuffle=True) for _ in range(2))
    next(iter(loader))
    assert train(loader) == [batch["row"].tolist() for batch in [*plain, *plain]]


def test_seek_leaves_the_rest_of_the_steps(job, train):
    loader, fresh = (job.load(1, 9, steps=sl.Steps(1, total=7)) for _ in range(2))
    loader.seek(4)
    assert train(loader) == [[5], [6], [7]]
    assert train(fresh, 1) == [[6], [7]]
    assert "seek(0)" in train(loader)
    loader.seek(0)
    assert len(train(loader)) == 7


def test_a_second_train_of_one_trainer_starts_where_the_first_did(job):
    (loader := job.load(1, 9, steps=sl.Steps(1, total=7))).seek(5)
    trainer = job.make_trainer(loader)
    trainer.train()
    trainer.train()
    assert trainer.model.seen == [[6], [7]] * 2

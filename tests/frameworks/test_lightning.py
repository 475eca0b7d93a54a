import pickle
from itertools import chain
from pathlib import Path

import pytest

import shardloader as sl

pytestmark = [
    pytest.mark.extras,
    pytest.mark.filterwarnings("ignore:::lightning"),
]
RECIPES, ALL = ("rows", "buckets", "budget"), list(range(200))


def flat(lists):
    return list(chain.from_iterable(lists))


@pytest.fixture(scope="module")
def runs(launch):
    return launch("lightning_job.py")


@pytest.fixture
def first(runs):
    return runs["first"]


def test_two_ranks_train_whole_epochs_and_evaluate_each_row_once(first):
    for recipe in RECIPES:
        ranks = [rank[recipe] for rank in first]
        assert all(rank["trained"] == rank["planned"] for rank in ranks)
        assert (len(set(map(len, ranks[0]["planned"]))) > 1) == (recipe != "rows")
        assert 0 <= ranks[0]["estimate"] - len(flat(ranks[0]["trained"])) < 3
        for epoch in "012":
            assert sorted(flat(rank["validated"][epoch] for rank in ranks)) == ALL
        assert sorted(flat(flat(rank["predicted"] for rank in ranks))) == ALL
        assert [rank["mean"] for rank in ranks] == pytest.approx([99.5] * 2)
    assert all("1 batches for 2 ranks" in rank["one batch"] for rank in first)


def test_a_length_and_a_peek_before_the_launch_do_not_fix_the_ranks(first):
    assert [rank["length before the launch"] for rank in first] == [12, 6]
    assert all(rank["after a peek"] == rank["rows"]["planned"][0] for rank in first)


def test_two_killed_ranks_resume_to_the_unbroken_runs_weights(runs):
    for before, after in zip(runs["first"], runs["second"], strict=True):
        for recipe in RECIPES:
            unbroken = before[recipe]
            for resumed in after[recipe]:
                assert flat(resumed["trained"]) == flat(unbroken["trained"])[resumed["step"] :]
                assert resumed["weight"] == unbroken["weight"]
                assert resumed["validated"]["2"] == unbroken["validated"]["2"]


@pytest.fixture
def job(folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(folder)
    import lightning_job

    return lightning_job


def fit(job, resume=None, model=None, loader=None, **options):
    model, trainer = model or job.Model(), job.make_trainer(**options)
    with loader or job.load("buckets") as train, job.load(50) as val:
        trainer.fit(model, job.DataModule(train, val), ckpt_path=resume)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"limit_train_batches": 3}, {"max_steps": 40, "val_check_interval": 0.5}]
)
def test_checkpoints_of_every_kind_resume_at_the_next_batch(job, tmp_path, options):
    class AfterValidation(job.ModelCheckpoint):
        pass

    savers = [
        AfterValidation(tmp_path / "val", "{step}", save_top_k=-1, save_on_train_epoch_end=False),
        job.ModelCheckpoint(
            tmp_path / "end", "{step}", save_top_k=-1, save_on_train_epoch_end=True
        ),
    ]
    unbroken = fit(job, saved_in=tmp_path / "step", callbacks=savers, **options)
    batches, end = flat(unbroken.trained), len(unbroken.trained[0])
    limit = options.get("limit_train_batches")
    assert (
        batches
        == flat(epoch[:limit] for epoch in job.planned("buckets"))[: 40 if options else None]
    )
    steps = [tmp_path / "step" / f"step={step}.ckpt" for step in (end - 1, end, end + 1)]
    for path in [*steps, *sorted(tmp_path.glob("[ve]*/*.ckpt"))[::2]]:
        resumed = fit(job, path, **options)
        assert flat(resumed.trained) == batches[int(path.stem[5:]) :], path
        assert resumed.weight == unbroken.weight

    # The counters of a run that went on from an epoch's last batch are good for another resume.
    assert fit(job, steps[1], saved_in=tmp_path / "again", **options).begun == [1, 2]
    assert (
        flat(fit(job, tmp_path / "again" / steps[2].name, **options).trained) == batches[end + 1 :]
    )


def test_an_epoch_that_max_steps_interrupted_goes_on(job, tmp_path):
    fit(job, max_steps=5, callbacks=[job.ModelCheckpoint(tmp_path, "end")])
    assert flat(fit(job, tmp_path / "end.ckpt").trained) == flat(job.planned("buckets"))[5:]


def test_a_batch_that_was_fetched_but_not_trained_comes_again(job, tmp_path):
    def save(model):
        model.trainer.save_checkpoint(tmp_path / f"{model.global_step}.ckpt")

    unbroken = fit(job, model=job.Model(save))
    for step in (0, 4, len(unbroken.trained[0]) - 1, len(unbroken.trained[0])):
        assert flat(fit(job, tmp_path / f"{step}.ckpt").trained) == flat(unbroken.trained)[step:]


def test_a_loader_without_a_length_resumes_too(job, tmp_path):
    def make():
        return sl.DatasetLoader(
            "shards/*.npz",
            "random",
            lambda paths: sl.NumpyDataset(paths[0]).get_field("row"),
            sl.Rows(25),
            batchify_fn=lambda rows: {"row": sl.batchify.Stack()(rows)},
        )

    class Constant(job.Model):
        def configure_optimizers(self):
            return job.torch.optim.SGD(self.parameters(), lr=0)

    batches = flat(fit(job, model=Constant(), loader=make(), saved_in=tmp_path).trained)
    assert sorted(flat(batches)) == sorted(ALL * 3)
    for step in (3, 7, 8):
        resumed = fit(job, tmp_path / f"step={step}.ckpt", Constant(), make())
        assert flat(resumed.trained) == batches[step:]


def test_bare_loaders_work_and_are_refused_where_lightning_goes_wrong(job, tmp_path):
    with job.load("rows", output="torch") as train, job.load("rows", output="torch") as val:
        trainer = job.make_trainer(tmp_path)
        trainer.fit(model := job.Model(), train, val)
        assert model.trained == job.planned("rows") and len(model.validated) == 3
        for evaluate in (trainer.validate, trainer.test):
            assert evaluate(model, val, verbose=False)[0]["mean"] == pytest.approx(99.5)
        assert sorted(flat(trainer.predict(model, val))) == ALL
    checkpoint = tmp_path / "step=3.ckpt"
    for recipe, resume, fault in [("rows", checkpoint, "replay"), ("buckets", None, "cut")]:
        refusal = pytest.raises(sl.ConfigError, match=f"{fault}.*DataModule")
        with job.load(recipe, output="torch") as train, refusal:
            job.make_trainer().fit(job.Model(), train, ckpt_path=resume)
    assert flat(fit(job, checkpoint, loader=job.load("rows")).trained) == flat(model.trained)[3:]


def test_evaluation_takes_several_loaders_and_leaves_out_filling(job):
    with job.load(sl.Rows(64, "pad")) as padded, job.load("budget") as other:
        data = pickle.loads(pickle.dumps(job.DataModule(predict=[padded, other])))
    results = job.make_trainer().predict(job.Model(), data)
    assert [sorted(flat(batches)) for batches in results] == [ALL, ALL]
    for loader in data.predict:
        loader.close()


def test_what_is_missing_is_named(job):
    with job.load("rows") as loader:
        trainer = job.make_trainer(max_epochs=1)
        trainer.fit(model := job.Model(), data := job.DataModule(loader))
        assert sorted(flat(model.trained[0])) == ALL and not model.validated
        with pytest.raises(sl.ConfigError, match="no val loader"):
            trainer.validate(model, data)
        del trainer.fit_loop._last_train_dl_reload_epoch
        with pytest.raises(sl.ConfigError, match=r"lightning 2\S+ lacks _last_train"):
            trainer.fit(model, data)


def test_the_public_names_are_these(job):
    assert sl.lightning.__all__ == ["DataModule"]

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl
from shardloader.formats.info import ShardInfo, even_blocks
from shardloader.plan.windows import GROUPED, Pieces, default_window, piece_rows, single

FORMAT_1 = Path(__file__).parent / "format_1"


def make(source, **settings):
    return sl.load(
        source,
        settings.pop("batches", sl.Buckets(16)),
        **{"shuffle": True, "window": 150, "workers": 0, **settings},
    )


def saved_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict(), batches


def test_a_checkpoint_is_small_and_fits_a_moved_folder_and_other_workers(corpus, tmp_path, plain):
    with make(corpus, workers=(1, 2)) as loader:
        state, rest = saved_after(loader, 9)
        expected = plain(rest), plain(loader)
    assert len(json.dumps(state)) < 400 and state["splits"] == [[1, 9]]
    resumed = make(shutil.copytree(corpus, tmp_path / "moved"))
    resumed.load_state_dict(state)
    iter(resumed), resumed.set_epoch(0)
    assert (plain(resumed), plain(resumed)) == expected


def test_saving_before_the_first_batch_after_the_last_and_after_the_loop(corpus, plain):
    loader = make(corpus)
    before, (after_last, rest) = loader.state_dict(), saved_after(loader, len(loader))
    assert list(rest) == [] and loader.state_dict() == after_last
    second = plain(loader)
    loader.load_state_dict(after_last)
    assert plain(loader) == second
    loader.load_state_dict(before)
    assert plain(loader) == plain(make(corpus))


def test_a_look_after_resuming_does_not_lose_the_position(corpus, plain):
    (loader := make(corpus)).load_state_dict(saved_after(make(corpus), 5)[0])
    next(iter(loader))
    assert plain(loader) == plain(make(corpus))[5:]


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"seed": 1}, "seed: 0 in the checkpoint, 1 here"),
        ({"batches": sl.Buckets(17)}, r"Buckets\(16\).*Buckets\(17\)"),
        ({"shuffle": False}, "shuffle"),
        ({"window": 99}, "window: 150"),
        ({"ranks": sl.Ranks(0, 1, "drop")}, "tail"),
    ],
)
def test_other_settings_are_refused_with_what_differs(corpus, settings, difference):
    with pytest.raises(sl.CheckpointError, match=f"other settings.*{difference}"):
        make(corpus, **settings).load_state_dict(make(corpus).state_dict())


def test_other_data_damage_and_newer_versions_are_refused(corpus, write, plain):
    state, loader = saved_after(make(corpus), 2)[0], make(corpus)
    with pytest.raises(sl.CheckpointError, match=r"other data.*rows: 500 in the checkpoint, 499"):
        make(write([120, 0, 7, 200, 172])).load_state_dict(state)
    without_epoch = {key: value for key, value in state.items() if key != "epoch"}
    for bad, cause in [
        ({**state, "splits": [[1, 3]]}, "damaged"),
        ({**state, "epoch": object()}, "damaged"),
        (without_epoch, "lacks epoch"),
        ({**state, "version": 2}, "version 2, newer"),
        ({}, "no version"),
        (None, "no version"),
    ]:
        with pytest.raises(sl.CheckpointError, match=cause):
            loader.load_state_dict(bad)
    assert plain(loader) == plain(make(corpus))


@pytest.mark.parametrize("form", ["folder", "paired", "full"])
def test_other_checksums_are_refused_unless_changes_are_allowed(tmp_path, form):
    def loader(name):
        folder = tmp_path / name
        if form == "full":
            return sl.DatasetLoader(f"{folder}/*.npz", [0, 1], None, sl.Rows(10), batchify_fn=list)
        return sl.load(folder if form == "folder" else {"x": folder}, 10, workers=0)

    for name, numbers in {"first": np.arange(40), "second": np.arange(100, 140)}.items():
        with sl.ShardWriter(tmp_path / name, shard_rows=20) as writer:
            writer.write_batch({"x": numbers})
    state, second = saved_after(loader("first"), 3)[0], loader("second")
    with pytest.raises(sl.CheckpointError, match=r"checksums.*allow_changes=True"):
        second.load_state_dict(state)
    second.load_state_dict(state, allow_changes=True)
    (rest,) = second
    assert np.ravel(rest if form == "full" else rest["x"]).tolist() == list(range(130, 140))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    loader("copy").load_state_dict(state)
    (tmp_path / "copy" / "manifest.json").unlink()
    loader("copy").load_state_dict(state)
    loader("first").load_state_dict(loader("copy").state_dict())


def test_uneven_ranks_refuse_a_new_world_size(corpus):
    state, _ = saved_after(make(corpus, ranks=sl.Ranks(0, 2, "uneven")), 3)
    make(corpus, ranks=sl.Ranks(1, 2, "uneven")).load_state_dict(state)
    with pytest.raises(sl.CheckpointError, match="world size of 2, not 3"):
        make(corpus, ranks=sl.Ranks(0, 3, "uneven")).load_state_dict(state)


def test_opaque_functions_resume_without_opening_a_finished_window(corpus):
    opened = []

    def make():
        return sl.DatasetLoader(
            f"{corpus}/*.npz",
            "sequential",
            lambda paths: opened.extend(paths) or range(4),
            sl.Rows(2),
        )

    state, _ = saved_after(make(), 6)
    opened.clear()
    (resumed := make()).load_state_dict(state)
    assert len(list(resumed)) == 4 and [Path(path).name for path in opened] == ["s3.npz", "s4.npz"]


def format_1_loaders(ranks):
    shards = FORMAT_1 / "shards"
    recipes = {
        "rows": 4,
        "buckets": sl.Buckets(4, 3),
        "budget": sl.Budget(40),
        "packed": sl.Packed(32, 2),
    }
    settings = {"shuffle": True, "seed": 7, "index": True, "workers": 0, "ranks": ranks}
    loaders = {
        name: sl.load(shards, recipe, window=50, **settings) for name, recipe in recipes.items()
    }
    mix = sl.Mix([(shards / "*0.npz", 2), (shards / "*1.npz", 1)])
    loaders["mix"] = sl.load(
        mix, 4, transform=lambda row: {**row, "draw": np.random.randint(99)}, **settings
    )
    loaders["full form"] = sl.DatasetLoader(
        f"{shards}/*.npz",
        sl.SplitSampler(3),
        None,
        sl.Rows(4),
        batch_sampler_params={"shuffle": True},
        batchify_fn=lambda rows: {"label": [row[1] for row in rows]},
        seed=7,
        ranks=ranks,
    )
    return loaders


def test_saved_runs_of_format_1_go_on_as_they_always_have(plain):
    """Saved on two ranks, resumed on three. If a digest changes, users' checkpoints break."""
    saved = json.loads((FORMAT_1 / "checkpoints.json").read_text())
    for name, loader in format_1_loaders(sl.Ranks(1, 3)).items():
        loader.load_state_dict(saved[name]["state"])
        stream = json.dumps([plain(loader), plain(loader)])
        assert hashlib.sha256(stream.encode()).hexdigest() == saved[name]["digest"], name


def test_the_default_windows_of_large_corpora_stay_as_they_are():
    digests = {}
    for name, rows, nbytes in [
        ("text", 540_000, 64 << 20),
        ("images", 9000, 1 << 30),
        ("tiny", 9, 800),
    ]:
        infos = [ShardInfo(rows, nbytes, nbytes, {}, even_blocks(rows, nbytes), True)] * 40
        for by_length in (False, True):
            window = default_window(infos)
            size = piece_rows(GROUPED, window, 40 * rows, by_length)
            pieces = Pieces.of(infos, GROUPED, window, size)
            layout = single(pieces, range(40), window, not by_length, 7)
            text = json.dumps([layout.piece.tolist(), layout.stop.tolist(), layout.bounds.tolist()])
            digests[f"{name}, {by_length}"] = hashlib.sha256(text.encode()).hexdigest()
    assert digests == json.loads((FORMAT_1 / "layouts.json").read_text())


def full_form(corpus, file_sampler="sequential", batches=None, **settings):
    def labels(paths):
        return sl.NumpyDataset(paths[0]).get_field("label")

    return sl.DatasetLoader(
        f"{corpus}/*.npz", file_sampler, labels, batches or sl.Rows(50), **settings
    )


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"file_sampler": [0, 3, 4]}, {"file_sampler": [4, 3, 0]}),
        (
            {"batches": partial(sl.Rows(2), shuffle=True)},
            {"batches": partial(sl.Rows(5), shuffle=True)},
        ),
        (
            {"batch_sampler_params": {"seed": np.int64(2)}},
            {"batch_sampler_params": {"seed": np.int64(5)}},
        ),
    ],
)
def test_the_full_form_refuses_other_samplers_and_numbers(corpus, saved, other):
    with pytest.raises(sl.CheckpointError, match="other settings"):
        full_form(corpus, **other).load_state_dict(full_form(corpus, **saved).state_dict())


def test_a_file_sampler_with_its_own_generator_resumes_in_a_later_epoch(corpus, plain):
    class Own:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.generator.permutation(5))

    loader, resumed = full_form(corpus, Own()), full_form(corpus, Own())
    list(loader), list(loader)
    state, rest = saved_after(loader, 4)
    resumed.load_state_dict(state)
    assert plain(resumed) == plain(rest)


def test_the_last_batch_ends_the_epoch_though_empty_files_or_skips_follow(corpus):
    skipping = sl.load(
        corpus,
        100,
        batch_transform=lambda b: 1 // int(b["label"][0] < 300),
        on_error="skip",
        workers=0,
    )
    for loader in (full_form(corpus, [0, 1, 1]), skipping):
        assert saved_after(loader, 3)[0]["epoch"] == 1


def test_one_rank_opens_the_full_forms_files_as_it_comes_to_them(write):
    folder = write([4, 4, 4])
    (folder / "s2.npz").write_bytes(b"")
    batches = iter(
        sl.DatasetLoader(f"{folder}/*.npz", "sequential", None, sl.Rows(2), batchify_fn=len)
    )
    assert [next(batches) for _ in range(4)] == [2] * 4
    with pytest.raises(sl.DataError, match=r"s2\.npz"):
        next(batches)

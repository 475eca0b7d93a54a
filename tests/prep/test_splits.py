"""--stratify and --group."""

from collections import Counter

import pytest

import shardloader as sl

SHARES = {"train": 0.75, "val": 0.25}
TABLE = "n,user,kind\n" + "".join(
    f"{n},user{n * 7 % 41},{'rare' if n % 50 == 0 else n % 2 * 8 + 2}\n" for n in range(400)
)


@pytest.fixture
def parts(write, tmp_path, stored, small_chunks):
    def parts(name="out", **options):
        options = {"split": SHARES, "classes": "kind", "seed": 3} | options
        corpus = sl.prepare(write("a.csv", TABLE), tmp_path / name, **options)
        return {split: stored(corpus.folder / split) for split in SHARES}

    return parts


def test_each_split_gets_its_share_of_each_value(parts):
    assert sorted(Counter(parts(stratify="kind")["val"]["kind"]).values()) == [2, 48, 50]


def test_a_group_stays_in_one_split_also_with_like(parts, tmp_path):
    found = parts(group="user", shuffle=True)
    assert not set(found["train"]["user"]) & set(found["val"]["user"])
    assert sorted(found["train"]["n"] + found["val"]["n"]) == list(range(400))
    assert parts("again", like=tmp_path / "out", shuffle=True) == found


@pytest.mark.parametrize(
    "by", [{}, {"stratify": "kind"}, {"group": "user"}, {"group": "user", "stratify": "kind"}]
)
def test_the_rows_are_those_that_split_chooses(parts, write, tmp_path, by):
    whole = sl.prepare(write("whole.csv", TABLE), tmp_path / "whole", classes="kind")
    with sl.load(sl.split(whole, SHARES, seed=3, **by)["val"], 400, workers=0) as loader:
        assert parts(**by)["val"]["n"] == next(iter(loader))["n"].tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stratify": "a"}, "are for --split"),
        ({"split": SHARES, "group": "nope"}, "there is no field 'nope'"),
        ({"split": SHARES, "group": "a"}, "none of the 1 group;"),
        ({"split": SHARES, "stratify": "b"}, "one number or name a row"),
    ],
)
def test_settings_that_cannot_work_say_why(rows_of, options, cause):
    with pytest.raises(sl.ConfigError, match=cause):
        rows_of("a.jsonl", '{"a": 1, "b": [1]}\n' * 8, **options)

"""What needs none of the decoding libraries."""

import sys
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardloader as sl
from shardloader.collate.decoders.crops import center_box, random_box
from shardloader.wording import install_hint

SIDES = st.integers(1, 5000)


@given(SIDES, SIDES, st.tuples(SIDES, SIDES), st.integers(0, 1 << 64))
def test_a_crop_lies_inside_its_image(height, width, size, seed):
    for box in center_box(height, width, size), random_box(height, width, Random(seed)):
        assert 0 <= box.top < box.top + box.height <= height + 1e-9
        assert 0 <= box.left < box.left + box.width <= width + 1e-9


def test_random_crops_stay_as_released():
    assert random_box(375, 500, Random(1)) == (151, 72, 177, 216)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sl.Image(224), "give its settings by keyword"),
        (lambda: sl.Image(size=0), "at least 1"),
        (lambda: sl.Image(size=(3, 224, 224)), r"\(height, width\)"),
        (lambda: sl.Image(size=100_000), "over the limit"),
        (lambda: sl.Image(crop="centre"), '"center", "random" or None'),
        (lambda: sl.Image(flip=0.5), "True or False"),
        (lambda: sl.Audio(rate=16e3), "must be an integer"),
        (lambda: sl.Audio(max_seconds=0), "above 0"),
        (lambda: sl.Audio(max_seconds=float("nan")), "above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, words):
    with pytest.raises(sl.ConfigError, match=words):
        make()


@pytest.mark.parametrize(("name", "module"), [("Image", "simplejpeg"), ("Audio", "soxr")])
def test_a_missing_library_says_how_to_install_it(name, module, shard, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sl.ConfigError, match=install_hint(name.lower())):
        sl.load(shard([b""]), 1, fields={"data": getattr(sl, name)()})

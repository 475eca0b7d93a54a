"""Parts of recordings, against slices of the whole."""

import io

import numpy as np
import psutil
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
PARTS = {"start": [0, 0.256, 1.3001, 2.9, 7.5], "seconds": [0.4, 0.256, 2, 0.01, 0.53]}
TIMED = {"start": "start", "seconds": "seconds"}


def recording(format="FLAC", subtype=None, rate=16_000, seconds=8, channels=1):
    """Its bit rate is uneven, as it is silent for a while."""
    import soundfile

    samples = np.random.default_rng(0).normal(0, 0.1, (seconds * rate, channels))
    samples[3 * rate : 6 * rate] = 0
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def rows_of(source, audio, recipe=99, **settings):
    with sl.load(source, recipe, fields={"x": audio}, workers=0, index=True, **settings) as loader:
        batches = list(loader)
    rows = (zip(b["_index"], b["x"], b["x_length"], strict=True) for b in batches)
    return {int(number): row[:length] for own in rows for number, row, length in own}


def assert_parts(found, data, rate=16_000, most=0):
    (whole,) = rows_of({"x": [data]}, sl.Audio(rate=rate)).values()
    for number, (start, seconds) in enumerate(zip(*PARTS.values(), strict=True)):
        expected = whole[round(start * rate) :][: round(seconds * rate)]
        assert found[number].shape == expected.shape
        assert np.abs(found[number] - expected).max() <= most


@pytest.mark.parametrize("kind", ["FLAC", "FLAC PCM_24", "WAV", "WAV FLOAT", "AIFF", "OGG", "MP3"])
@pytest.mark.parametrize("on_disk", [True, False])
def test_a_part_is_that_slice_of_the_whole(kind, on_disk, tmp_path):
    (tmp_path / "a").write_bytes(data := recording(*kind.split(), channels=1 + on_disk))
    audio = sl.Audio(root=tmp_path if on_disk else None, **TIMED)
    found = rows_of({"x": ["a" if on_disk else data] * 5} | PARTS, audio, sl.Budget(40_000))
    assert_parts(found, data)


@pytest.mark.parametrize(("stored", "rate"), [(44_100, 16_000), (8_000, 22_050), (11_025, 11_025)])
def test_a_resampled_part_is_that_slice_of_the_resampled_whole(stored, rate):
    data = recording(rate=stored)
    items = [{"x": data, "start": a, "seconds": b} for a, b in zip(*PARTS.values(), strict=True)]
    assert_parts(rows_of(sl.Items(items), sl.Audio(rate=rate, **TIMED)), data, rate, 1e-4)


def test_a_part_in_the_last_page_of_vorbis_is_at_its_place():
    import soundfile

    tone = np.sin(np.arange(176_400) / 9) * 0.3 + np.random.default_rng(1).normal(0, 0.02, 176_400)
    soundfile.write(file := io.BytesIO(), tone, 44_100, format="OGG")
    firsts, data = np.arange(150_000, 176_000, 2_000), file.getvalue()
    (whole,) = rows_of({"x": [data], "n": [0]}, sl.Audio()).values()
    found = rows_of({"x": [data] * len(firsts), "at": firsts / 44_100}, sl.Audio(start="at"))
    for row, first in zip(found.values(), firsts, strict=True):
        assert np.array_equal(row, whole[first:])


@pytest.mark.parametrize("place", ["a.flac", "a.wav", "a tar"])
def test_only_the_part_is_read(place, tmp_path, tar):
    data = recording("WAV" if place == "a.wav" else "FLAC", seconds=100)
    (tmp_path / place).write_bytes(data)
    source = tar({"a.x": data}) if place == "a tar" else {"x": [place]}
    root = None if place == "a tar" else tmp_path
    fields = {"x": sl.Audio(root=root, max_seconds=1, crop="random")}
    with sl.load(source, 1, fields=fields, workers=0) as loader:
        list(loader)
        before = psutil.Process().io_counters().read_chars
        list(loader)
        assert psutil.Process().io_counters().read_chars - before < len(data) / 5


def test_random_crops_lie_within_the_part_and_count_what_they_leave_out():
    (whole,) = rows_of({"x": [data := recording()]}, sl.Audio()).values()
    table = {"x": [data] * 16, "start": [1] * 16, "seconds": [2] * 16}
    fields = {"x": sl.Audio(max_seconds=1.5, crop="random", **TIMED)}
    with sl.load(table, 16, fields=fields, workers=0) as loader:
        (batch,) = loader
        assert loader.stats().truncated_items == 16 * 8000
    firsts = [whole.tobytes().find(row.tobytes()) // 4 for row in batch["x"]]
    assert len(set(firsts)) > 12
    assert 16_000 <= min(firsts) < max(firsts) <= 24_000
    (middle,) = rows_of({"x": [data]}, sl.Audio(max_seconds=6, crop="center")).values()
    assert np.array_equal(middle, whole[16_000:-16_000])


def test_either_field_may_be_left_out():
    table = {"x": [recording()], "n": [3]}
    assert len(rows_of(table, sl.Audio(start="n"))[0]) == 5 * 16_000
    assert len(rows_of(table, sl.Audio(seconds="n"))[0]) == 3 * 16_000


@pytest.mark.parametrize("start", [7.5, 16_000, -1, float("nan"), None])
@pytest.mark.parametrize("recipe", [2, sl.Budget(99_000)], ids=repr)
def test_a_part_outside_its_sound_costs_its_row(start, recipe, shard):
    path = shard([recording()] * 2, start=[start, 1.0], seconds=[1, 1])
    with pytest.raises(sl.DataError, match="'start'"):
        rows_of(path, sl.Audio("data", **TIMED), recipe)
    assert list(rows_of(path, sl.Audio("data", **TIMED), recipe, on_error="skip")) == [1]


@pytest.mark.parametrize("kind", ["flipped", "cut", "cut WAV"])
def test_damage_in_a_part_is_an_error(kind, tmp_path):
    data = bytearray(recording("WAV" if "WAV" in kind else "FLAC"))
    data[45_000] ^= 1
    (tmp_path / "a").write_bytes(data[:45_000] if "cut" in kind else data)
    table = {"x": ["a"], "start": [1], "seconds": [1.5]}
    with pytest.raises(sl.DataError, match=r"row 0: field 'x' \(.*/a\): the sound is damaged"):
        rows_of(table, sl.Audio(root=tmp_path, **TIMED))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"seconds": 3}, "give max_seconds"),
        ({"crop": "random"}, "as max_seconds"),
        ({"start": "x"}, "takes seconds from 'x'"),
        ({"start": "begin"}, "no field 'begin'"),
    ],
)
def test_settings_of_parts_that_cannot_work_are_refused(settings, words):
    with pytest.raises(sl.ConfigError, match=words):
        rows_of({"x": [b""]}, sl.Audio(**settings))

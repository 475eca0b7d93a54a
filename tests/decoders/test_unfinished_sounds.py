"""Sound files whose headers count fewer samples than they have."""

import io
import struct

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
RATE = 8000


def sound(count):
    """It begins with silence, which is no padding."""
    return np.sin(np.arange(count) / 7) / 2 * (np.arange(count) > 40)


def saved(samples, format="WAV", subtype="PCM_16"):
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format=format)
    return file.getvalue()


@pytest.fixture
def loaded(tmp_path):
    def loaded(data):
        """The samples, which are the same when read whole, read in place, and planned by length."""
        (tmp_path / "a.wav").write_bytes(data)
        in_place = sl.Audio("data", max_seconds=60, crop="center")
        fields = {"whole": sl.Audio("data"), "in_place": in_place}
        recipe = sl.Budget(10**6, by="whole")
        (batch,) = sl.load(sl.Files(tmp_path), recipe, fields=fields, workers=0)
        assert np.array_equal(batch["whole"], batch["in_place"])
        return batch["whole"][0]

    return loaded


@pytest.mark.parametrize("count", [500, 9000])
@pytest.mark.parametrize("stated", [0, 600, 0xFFFFFFFF])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_wav_file_is_read_to_its_end_whatever_it_states(count, stated, subtype, loaded):
    data = saved(sound(count), subtype=subtype)
    place = data.index(b"data") + 4
    unfinished = data[:place] + struct.pack("<I", stated) + data[place + 4 :]
    assert np.array_equal(loaded(unfinished), loaded(data))
    assert len(loaded(unfinished)) == count


@pytest.mark.parametrize("format", ["WAV", "RF64", "AIFF", "CAF", "AU"])
@pytest.mark.parametrize("counted", [0, 300])
def test_the_file_of_a_killed_recorder_is_read_to_its_end(format, counted, loaded):
    early, whole = (saved(sound(count), format) for count in (counted, 1000))
    assert np.array_equal(loaded(early + whole[len(early) :]), loaded(whole))


def test_a_recipe_counts_all_samples_of_an_unfinished_file():
    early, whole = saved(sound(300)), saved(sound(1000))
    files = {"x": [early + whole[len(early) :]] * 4}
    loader = sl.load(files, sl.Budget(2000), fields={"x": sl.Audio()}, workers=0)
    assert [batch["x"].shape for batch in loader] == [(2, 1000)] * 2


@pytest.mark.parametrize("count", [0, 501])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8"])
@pytest.mark.parametrize(
    "ending", [b"cue \4\0\0\0\0\0\0\0", b"LIST\xff\0\0\0INFO", b"TAG" + b" " * 125]
)
def test_chunks_and_tags_after_the_samples_are_no_sound(count, subtype, ending, loaded):
    assert len(loaded(saved(sound(count), subtype=subtype) + ending)) == count


@pytest.mark.parametrize("ending", [b"\r\n", bytes(1000)], ids=["line break", "zeros"])
def test_padding_is_no_sound(ending, loaded):
    assert len(loaded(saved(sound(500)) + ending)) == 500

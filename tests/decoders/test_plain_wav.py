"""WAV files that NumPy converts give what libsndfile gives."""

import io

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
@pytest.mark.parametrize("channels", [1, 2])
def test_the_samples_are_those_of_libsndfile(subtype, channels):
    import soundfile

    sound = np.random.default_rng(0).uniform(-1, 1, (801, channels))
    soundfile.write(file := io.BytesIO(), sound, 8000, subtype, format="WAV")
    stored, _ = soundfile.read(io.BytesIO(data := file.getvalue()), dtype="float32", always_2d=True)
    fields = {"all": sl.Audio("x"), "middle": sl.Audio("x", max_seconds=0.05, crop="center")}
    (batch,) = sl.load({"x": [data]}, 1, fields=fields, workers=0)
    assert np.array_equal(batch["all"][0], stored.mean(axis=1))
    assert np.array_equal(batch["middle"][0], stored.mean(axis=1)[200:600])

"""`sl.Audio`, against libsndfile and the tones that were encoded."""

import io
import pickle
import struct

import numpy as np
import psutil
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras


def tone(seconds, rate=16_000, hertz=440):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def noise(seconds):
    return np.random.default_rng(0).normal(0, 0.1, round(seconds * 16_000))


def saved(samples, format="FLAC", subtype=None, rate=16_000):
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.fixture
def decode(shard):
    def decode(data, **settings):
        fields = {"data": sl.Audio(**settings)}
        with sl.load(shard([data]), sl.Buckets(1), fields=fields) as loader:
            (batch,) = loader
        assert batch["data"].dtype == np.float32
        assert batch["data_length"].tolist() == [batch["data"].shape[1]]
        return batch["data"][0]

    return decode


@pytest.mark.parametrize("channels", [1, 2, 6])
@pytest.mark.parametrize(
    "kind",
    [
        *("WAV PCM_16", "WAV PCM_U8", "WAV PCM_24", "WAV FLOAT", "WAV ULAW", "AIFF PCM_16"),
        *("FLAC PCM_16", "FLAC PCM_24", "FLAC PCM_S8", "OGG VORBIS", "OGG OPUS"),
    ],
)
def test_a_file_gives_the_mean_of_its_channels(kind, channels, decode):
    import soundfile

    tones = np.column_stack([tone(0.2, hertz=200 * (n + 1)) for n in range(channels)])
    data = saved(tones, *kind.split())
    expected = soundfile.read(io.BytesIO(data), always_2d=True)[0].mean(axis=1)
    np.testing.assert_allclose(decode(data), expected, atol=1e-6)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100, 48_000])
def test_any_rate_is_resampled(format, rate, decode):
    data = saved(np.column_stack([tone(0.5, rate)] * 2), format, rate=rate)
    assert len(decode(data)) == rate // 2
    found = decode(data, rate=16_000)
    np.testing.assert_allclose(found[400:-400], tone(0.5)[400:-400], atol=0.03)
    start = decode(data, rate=16_000, max_seconds=0.2)
    np.testing.assert_allclose(start, found[:3200], atol=1e-4)


def test_what_the_new_rate_cannot_hold_is_filtered_out(decode):
    found = decode(saved(tone(0.5, 48_000, hertz=10_000), rate=48_000), rate=16_000)
    assert np.abs(found[400:-400]).max() < 1e-3


TAG = b"ID3\4\0\0\0\0\1\0" + bytes(128)


@pytest.mark.parametrize("format", ["FLAC", "MP3"])
def test_tags_make_no_difference(format, decode):
    data = saved(tone(0.5), format)
    assert np.array_equal(decode(TAG + data + b"TAG" + bytes(125)), decode(data))


def test_files_that_do_not_state_their_length_are_read_whole(decode):
    flac, wav, mp3 = (saved(noise(2), format) for format in ("FLAC", "WAV", "MP3"))
    piped = flac[:22] + bytes(4) + flac[26:]
    assert np.array_equal(decode(piped), decode(flac))
    assert np.array_equal(decode(piped, max_seconds=1), decode(flac)[:16_000])
    unknown = b"\xff" * 4
    assert np.array_equal(decode(b"RIFF" + unknown + wav[8:40] + unknown + wav[44:]), decode(wav))
    without_xing = mp3[mp3.index(mp3[:2], 50) :]
    assert 32_000 <= len(decode(without_xing)) < 34_000


def test_a_file_with_no_samples_is_an_empty_row(decode):
    assert not len(decode(saved(tone(0), "WAV"), rate=8_000))


def cut(format, subtype=None):
    data = saved(noise(3), format, subtype)
    return data[: len(data) * 2 // 3]


def spoiled(format):
    data = saved(noise(6), format)
    middle = len(data) // 2
    return data[:middle] + np.random.default_rng(0).bytes(600) + data[middle + 600 :]


def flac_of_length(samples):
    data = saved(noise(1))
    return data[:22] + struct.pack(">I", samples) + data[26:]


FAULTS = {
    **{f"cut {f}": (lambda f=f: cut(f), "cut short") for f in ("WAV", "FLAC", "OGG", "MP3")},
    **{f"cut {f}": (lambda f=f: cut(f), "cut short") for f in ("AIFF", "RF64", "W64", "AU")},
    "cut opus": (lambda: cut("OGG", "OPUS"), "cut short"),
    "cut header": (lambda: saved(noise(1))[:20], "cut short"),
    **{f"corrupt {f}": (lambda f=f: spoiled(f), "damaged") for f in ("FLAC", "OGG", "MP3")},
    "joined": (lambda: saved(noise(1), "OGG") * 2, "several streams"),
    "a web page": (lambda: b"<html>404 Not Found</html>", "begins with b'<html>"),
    "null": (lambda: None, "empty or missing"),
    "too long": (lambda: flac_of_length(4_000_000_000), "the limit is 268,435,456"),
    "too long once resampled": (lambda: saved(noise(2), "WAV", rate=1), "the limit is"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_an_error_that_names_it_or_is_skipped(fault, shard):
    make, words = FAULTS[fault]
    path = shard([saved(tone(0.1)), make(), saved(tone(0.2))])
    fields = {"x": sl.Audio("data", rate=16_000), "n": "n"}
    with pytest.raises(sl.DataError, match=f"{path.name}, row 1: field 'x': .*{words}"):
        list(sl.load(path, 3, fields=fields, workers=0))
    with sl.load(path, sl.Budget(400_000), fields=fields, on_error="skip") as loader:
        (batch,) = loader
        assert (batch["n"].tolist(), batch["x_length"].tolist()) == ([2, 0], [3200, 1600])
        assert loader.stats().skipped_rows == 1


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_damage_is_found_in_the_part_that_is_kept(format, decode):
    with pytest.raises(sl.DataError, match="damaged"):
        decode(spoiled(format), max_seconds=4)


def test_no_descriptor_is_left_open(shard):
    path = shard([saved(tone(0.1), "WAV"), b"bad", cut("OGG")] * 10)
    loader = sl.load(path, 5, fields={"data": sl.Audio()}, on_error="skip", workers=0)
    list(loader)
    before = psutil.Process().num_fds()
    list(loader)
    assert psutil.Process().num_fds() <= before


@pytest.fixture
def speech(shard):
    """Files at two rates, and their numbers of samples at 8,000 a second."""
    hundredths = np.random.default_rng(0).integers(5, 100, 60)
    rates = [16_000, 44_100] * 30
    files = [saved(tone(n / 100, r), rate=r) for n, r in zip(hundredths, rates, strict=True)]
    return shard(files, seconds=hundredths / 100), hundredths * 80


@pytest.mark.parametrize(
    "recipe",
    [
        sl.Budget(24_000),
        sl.Budget(24_000, by="x"),
        sl.Budget(24_000, by="data"),
        sl.Budget(24_000, by=lambda c: np.round(c["seconds"] * 8000)),
    ],
)
def test_a_budget_holds_for_sound(recipe, speech):
    path, lengths = speech
    fields = {"x": sl.Audio("data", rate=8_000), "n": "n"}
    with sl.load(path, recipe, fields=fields, shuffle=True) as loader:
        steps, batches = len(loader), list(loader)
    assert len(batches) == steps
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(60))
    for batch in batches:
        assert batch["x"].size <= 24_000
        assert batch["x_length"].tolist() == lengths[batch["n"]].tolist()
        assert not batch["x"][np.arange(batch["x"].shape[1]) >= batch["x_length"][:, None]].any()
    assert sum(batch["x"].size for batch in batches) < 1.15 * lengths.sum()


def test_buckets_give_sound_their_widths_on_any_executor_and_after_a_pickle(speech):
    path, lengths = speech
    recipe = sl.Buckets(4, widths=(2_000, 6_000), too_long="truncate")
    settings = {"fields": {"x": sl.Audio("data", rate=8_000)}, "shuffle": True}
    with sl.load(path, recipe, **settings) as loader:
        pickled = pickle.dumps(loader)
        batches = [batch["x"] for batch in loader]
        assert loader.stats().truncated_rows == (lengths > 6_000).sum()
    assert {batch.shape[1] for batch in batches} == {2_000, 6_000}
    for other in pickle.loads(pickled), sl.load(path, recipe, workers=(1, 1), **settings):
        with other:
            assert all(np.array_equal(a["x"], b) for a, b in zip(other, batches, strict=True))


def test_what_max_seconds_cuts_is_planned_for_and_counted(speech):
    path, lengths = speech
    fields = {"x": sl.Audio("data", rate=8_000, max_seconds=0.5)}
    with sl.load(path, sl.Budget(8_000), fields=fields) as loader:
        found = np.concatenate([batch["x_length"] for batch in loader])
        stats = loader.stats()
    assert sorted(found) == sorted(np.minimum(lengths, 4_000))
    assert stats.truncated_rows == (lengths > 4_000).sum()
    assert stats.truncated_items == lengths.sum() - found.sum()


@pytest.mark.parametrize("format", ["flac", "wav"])
@pytest.mark.parametrize("packed", [False, True])
def test_planning_reads_only_the_start_of_each_file_and_only_once(format, packed, tmp_path, tar):
    files = {f"{n}.{format}": saved(noise(4 + n / 10), format) for n in range(20)}
    source, stored = sl.Files(tmp_path), "data"
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    if packed:
        source, stored = tar(files), format
    total, process = sum(map(len, files.values())), psutil.Process()

    def load(recipe):
        return sl.load(source, recipe, fields={"x": sl.Audio(stored)}, workers=0, cache=False)

    list(load(sl.Buckets(4)))  # imports and the tar's index are read now
    start = process.io_counters().read_chars
    loader = load(sl.Buckets(4))
    assert len(loader) and process.io_counters().read_chars - start < total / 10
    for _ in range(2):
        start = process.io_counters().read_chars
        found = [length for batch in loader for length in batch["x_length"]]
        assert sorted(found) == [64_000 + 1_600 * n for n in range(20)]
        reads = 2 if format == "wav" else 1  # libsndfile reads a copy in memory
        assert process.io_counters().read_chars - start < reads * total + 20 * 2048


def test_a_sound_that_has_grown_since_it_was_planned_is_not_cut_in_silence(tmp_path):
    (path := tmp_path / "a.flac").write_bytes(saved(tone(0.1)))
    loader = sl.load(sl.Files(tmp_path), sl.Budget(2_000), fields={"data": sl.Audio()}, workers=0)
    path.write_bytes(saved(tone(0.2)))
    with pytest.raises(sl.DataError, match="longer than when its header was read"):
        list(loader)


def test_sound_and_tokens_can_both_count_in_chosen_rows_of_a_mix(shard):
    files, ids = [saved(tone(n / 100)) for n in range(1, 11)], [[1] * 300] * 5 + [[1]] * 5
    path = shard(files, ids=ids)
    mix = sl.Mix([(sl.Select(path, lambda c: c["n"] % 2 == 0), 1), (path, 2)])
    fields = {"x": sl.Audio("data", rate=1_000), "ids": "ids", "n": "n"}
    batches = list(sl.load(mix, sl.Budget(600, by=("x", "ids")), fields=fields, workers=0))
    assert sum(len(batch["n"]) for batch in batches) == 15
    for batch in batches:
        assert max(batch["x"].size, batch["ids"].size) <= 600
        assert batch["x_length"].tolist() == (10 * batch["n"] + 10).tolist()


@pytest.mark.parametrize("recipe", [sl.Packed(4_000, 2), sl.Concat(1_000, 2)])
def test_sounds_can_be_laid_end_to_end(recipe, shard):
    path = shard([saved(np.full(700 * n, n / 8)) for n in range(1, 5)])
    batches = list(sl.load(path, recipe, fields={"data": sl.Audio()}, workers=0))
    found = np.concatenate([batch["data"][batch["data_segment"] > 0] for batch in batches])
    assert np.bincount((found * 8).astype(int)).tolist() == [0, 700, 1400, 2100, 2800]


def test_the_items_of_a_dataset_are_decoded():
    items = [{"flac": saved(tone(0.1))}, {"flac": b"bad"}, {"flac": saved(tone(0.3))}]
    settings = {"fields": {"x": sl.Audio("flac", max_seconds=0.2)}, "workers": 0}
    with sl.load(sl.Items(items), 2, on_error="skip", **settings) as loader:
        assert [batch["x_length"].tolist() for batch in loader] == [[1600], [3200]]
        assert (loader.stats().skipped_rows, loader.stats().truncated_items) == (1, 1600)
    with pytest.raises(sl.ConfigError, match="without fetching every item"):
        sl.load(sl.Items(items, n=[1, 2, 3]), sl.Budget(9_000, by="x"), **settings)
    by_frames = sl.Items(items[::2], frames=[1600, 4800])
    assert len(list(sl.load(by_frames, sl.Budget(5_000), **settings))) == 2


def test_a_transform_gets_the_samples(speech):
    path, lengths = speech
    fields = {"x": sl.Audio("data", rate=8_000), "n": "n"}
    halve = {"transform": lambda row: row | {"x": row["x"][::2]}, "workers": 0}
    for batch in sl.load(path, sl.Budget(24_000), fields=fields, **halve):
        assert batch["x_length"].tolist() == (lengths[batch["n"]] // 2).tolist()


def test_a_hugging_face_column_is_batched_by_length(shard, tmp_path):
    (tmp_path / "two.wav").write_bytes(saved(tone(0.2), "WAV"))
    rows = [{"bytes": saved(tone(0.1)), "path": "one.flac"}, {"path": str(tmp_path / "two.wav")}]
    path = shard([b"", b""], audio=rows)
    loader = sl.load(path, sl.Budget(3_200, by="audio"), fields={"audio": sl.Audio()}, workers=0)
    assert [batch["audio"].shape for batch in loader] == [(1, 3200), (1, 1600)]

"""Files that real cameras and encoders write, and damage that hides behind their oddities."""

import io
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.collate.decoders.image_files import ImageFile

pytestmark = pytest.mark.extras


def sound(format="WAV", rate=16_000, seconds=0.5, channels=1, **tags):
    import soundfile

    samples = np.random.default_rng(0).normal(0, 0.1, (round(rate * seconds), channels))
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, channels, format=format) as out:
        for name, text in tags.items():
            setattr(out, name, text)
        out.write(samples)
    return file.getvalue()


def decoded(data, decoder):
    (batch,) = sl.load({"x": [data], "n": [0]}, 1, fields={"x": decoder}, workers=0)
    return batch["x"][0]


def lengths(source, decoder=None, batches=1, **settings):
    fields = {"x": decoder or sl.Audio("data")}
    with sl.load(source, batches, fields=fields, **{"workers": 0, **settings}) as loader:
        return [length for batch in loader for length in batch["x_length"].tolist()]


@pytest.mark.parametrize("kind", ["rows", "by length", "mix", "items"])
def test_a_second_rate_is_refused_on_a_rank_that_has_only_that_one(kind, shard):
    files = [sound(rate=8_000), sound()]
    source = shard(files)
    if kind == "mix":
        source = sl.Mix([(shard([file]), 1) for file in files])
    if kind == "items":
        source = sl.Items([{"data": file} for file in files])
    batches = sl.Buckets(1) if kind == "by length" else 1
    with pytest.raises(sl.DataError, match="rate=8000") as caught:
        lengths(source, None, batches, ranks=sl.Ranks(1, 2), on_error="skip")
    assert "16,000 samples a second, and another has 8,000" in str(caught.value)
    assert lengths(source, sl.Audio("data", rate=8000), batches) == [4000, 4000]


def test_the_rate_is_that_of_the_first_good_row_that_is_chosen(shard):
    path, audio = shard([sound(rate=8_000), b"bad", sound(), sound()]), sl.Audio("data")
    assert lengths(sl.Select(path, [1, 2, 3]), audio, on_error="skip") == [8000, 8000]
    assert lengths(sl.Select(path, [0]), audio) == [4000]


def test_a_pickle_keeps_the_rate_of_the_first_file(shard):
    path = shard([sound(rate=8_000), sound()])
    loader = sl.load(path, 1, fields={"data": sl.Audio()}, ranks=sl.Ranks(1, 2), workers=0)
    with pytest.raises(sl.DataError, match="row 1: .*another has 8,000"):
        list(pickle.loads(pickle.dumps(loader)))


def test_the_sampling_rate_of_a_hugging_face_column_is_the_default(tmp_path):
    import datasets

    rows = [{"bytes": sound(rate=rate), "path": None} for rate in (8_000, 44_100)]
    plain = datasets.Dataset(pa.table({"x": rows}))
    low, high = (plain.cast_column("x", datasets.Audio(sampling_rate=r)) for r in (2_000, 12_000))
    pq.write_table(high.data.table, tmp_path / "a.parquet")
    high.save_to_disk(tmp_path / "saved")
    for source in high, high.data.table, tmp_path / "a.parquet", tmp_path / "saved":
        assert lengths(source, sl.Audio(), sl.Budget(12_000)) == [6_000, 6_000]
    mix = sl.Mix([(low, 1), (high, 1)])
    with pytest.raises(sl.ConfigError, match="sampling_rate 2000 in one source and 12000"):
        lengths(mix, sl.Audio())
    assert lengths(mix, sl.Audio(rate=2000)) == [1_000] * 4


@pytest.mark.parametrize(
    ("rate", "channels", "bit_rate", "size"),
    [(32_000, 2, 2, 180), (22_050, 1, 7, 182), (8_000, 2, 2, 144)],
)
def test_an_mp3_whose_info_frame_cuts_off_its_tag(rate, channels, bit_rate, size):
    whole = sound("MP3", rate, channels=channels)
    tag, second = whole.index(b"Xing"), whole.index(whole[:2], 160)
    header = whole[:2] + bytes([bit_rate << 4 | whole[2] & 12]) + whole[3:tag]
    frame = header + b"Info\0\0\0\7" + whole[tag + 8 : tag + 116] + whole[tag + 120 : tag + 148]
    if len(frame) > size:  # without its table for seeking
        frame = frame[: tag + 7] + b"\3" + frame[tag + 8 : tag + 16] + frame[tag + 116 :]
    small = b"ID3\4\0\0\0\0\0\4" + bytes(4) + frame.ljust(size, b"\0") + whole[second:]
    assert np.array_equal(decoded(small, sl.Audio()), decoded(whole, sl.Audio()))


def test_mp3_files_that_were_joined_are_not_taken_for_the_first():
    data = sound("MP3", seconds=2)
    with pytest.raises(sl.DataError, match="several that were joined"):
        decoded(data + b"TAG" + bytes(125) + data, sl.Audio())
    ape = struct.pack("<8s4I8x", b"APETAGEX", 2000, 5032, 0, 0)
    assert len(decoded(data + ape + bytes(5000) + ape, sl.Audio())) == 32_000


@pytest.mark.parametrize("format", ["WAV", "AIFF", "RF64", "NIST", "VOC"])
def test_a_cut_shows_whatever_the_tags(format):
    tags = {} if format in ("NIST", "VOC") else dict.fromkeys(["title", "comment"], "t" * 1500)
    data = sound(format, channels=2, **tags)
    assert len(decoded(data, sl.Audio())) == 8_000
    with pytest.raises(sl.DataError, match="cut short"):
        decoded(data[:-2000], sl.Audio())


def test_a_hole_in_the_kept_part_of_an_ogg_file_shows_whatever_the_tags():
    data, audio = sound("OGG", seconds=6, title="t" * 3000), sl.Audio(max_seconds=4)
    assert len(decoded(data, audio)) == 64_000
    with pytest.raises(sl.DataError, match="a page of it is missing"):
        decoded(overwritten(data, bytes(600)), audio)


def picture(format="JPEG", **options):
    import PIL.Image

    pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def overwritten(data, damage):
    middle = len(data) // 2
    return data[:middle] + damage + data[middle + len(damage) :]


def pixels(data):
    return decoded(data, sl.Image(size=96))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\xff\xd9", b"\x11" * 40 + b"\xff\xd9"),
        (b"\xff\xd9", bytes(2000) + b"\xff\xd9" + b"a trailer" * 20),
        (b"\xff\xd2", b"spare bytes here" + b"\xff\xd2"),
        (b"\xff\xd9", b""),
        (b"\xff\xd9", bytes(100)),
    ],
    ids=["spare bytes", "zeros and a trailer", "before a restart", "no end", "zeros for an end"],
)
def test_a_jpeg_with_all_its_pixels_loads(old, new):
    data = picture(restart_marker_rows=1)
    assert np.array_equal(pixels(data.replace(old, new)), pixels(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_that_cannot_be_parsed_turns_nothing(format):
    broken = picture(format, exif=b"Exif\0\0IIU\0" + struct.pack("<I", 24), dpi=(72, 72))
    assert np.array_equal(pixels(broken), pixels(picture(format)))


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("damage", [b"\xff\xd5", b"\xff\x42", bytes(1024)], ids=len)
def test_damage_that_shows_in_the_bytes_of_a_scan_never_reaches_a_device(damage, restarts):
    data = picture(quality=95, restart_marker_rows=restarts)
    assert ImageFile(data).for_device() == data
    assert ImageFile(overwritten(data, damage)).for_device() is None
    with pytest.raises(sl.DataError, match="damaged"):
        pixels(overwritten(data, damage))


def test_a_jpeg_that_was_cut_and_filled_with_zeros_is_refused():
    data = picture()
    with pytest.raises(sl.DataError, match="cut short"):
        pixels(data[:-1000] + bytes(1000))


@pytest.mark.parametrize("size", [(20, 30), 200])
def test_pillow_resizes_where_the_faster_library_has_no_wheel(size, monkeypatch):
    image = sl.Image(size=size, crop="random", flip=True)
    usual = decoded(picture(), image)
    monkeypatch.setattr("shardloader.collate.decoders.image._fast_resizer", lambda: None)
    assert np.abs(decoded(picture(), image).astype(int) - usual).max() <= 2


def test_images_and_sounds_of_several_extensions_are_one_field(tar):
    files = {"a.jpg": picture(), "b.png": picture("PNG"), "a.wav": sound(), "b.flac": sound("FLAC")}
    fields = {"x": sl.Image("jpg;png", size=96), "y": sl.Audio("flac;wav")}
    (batch,) = sl.load(tar(files), sl.Budget(16_000), fields=fields, workers=0)
    assert np.array_equal(batch["x"], [pixels(files["a.jpg"]), pixels(files["b.png"])])
    assert batch["y_length"].tolist() == [8_000, 8_000]
    with pytest.raises(sl.DataError, match="'b' has no member 'jpg'.*\"jpg;png\""):
        list(sl.load(tar(files), 2, fields={"jpg": sl.Image()}, workers=0, on_error="skip"))
    with pytest.raises(sl.DataError, match=r"\(b\.png\): .*cut short"):
        list(sl.load(tar(files | {"b.png": files["b.png"][:-99]}), 2, fields=fields, workers=0))


def test_what_inspect_advises_works_on_mixed_tars(tar, capsys):
    first = tar({"a.jpg": picture(), "a.wav": sound(rate=8_000)})
    first.rename(first.with_name("first.tar"))
    folder = tar({"b.png": picture("PNG"), "b.flac": sound("FLAC"), "b.txt": b"b"}).parent
    main(["inspect", str(folder), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["fields"]["txt"]["nulls"] == 1
    (batch,) = eval(report["load"])
    assert sorted(batch["txt"]) == ["", "b"]
    fields = eval(report["decoding"].removeprefix("fields=").replace("...", ""))
    (batch,) = sl.load(folder, 2, fields=fields, workers=0)
    assert (len(batch["image"]), batch["audio_length"].tolist()) == (2, [8_000, 8_000])

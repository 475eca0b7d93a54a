"""`sl.Image(on_device=True)`, against the usual decoder.

The torchcodec on PyPI needs a CUDA build of torch, though no GPU, and so its own environment."""

import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch

import shardloader as sl
from shardloader.collate.decoders import on_device
from shardloader.columns.layout import BYTES
from shardloader.service.actors.served import serve
from shardloader.service.payloads import stored_payload

ON_CPU = {"output": "torch", "device": "cpu"}
RANDOM = {"size": (24, 40), "crop": "random", "flip": True}


def saved(height=60, width=90, mode="RGB", format="JPEG", orientation=None, **options):
    coarse = np.random.default_rng(height * width).integers(256, size=(7, 9, 3), dtype=np.uint8)
    image = PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC)
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x0112] = orientation
    image.convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


FOR_DEVICE = [
    *(saved(*sides) for sides in [(90, 131), (1, 1), (3, 150), (150, 3), (24, 40), (17, 20)]),
    *(saved(subsampling=kind) for kind in (0, 1)),
    saved(mode="L"),
    saved(orientation=1, comment="upright"),
    saved(restart_marker_rows=1),
]
FOR_WORKERS = [
    saved(format="PNG"),
    saved(mode="CMYK"),
    saved(orientation=6),
    saved(progressive=True),
    saved(keep_rgb=True),
    saved() + b"added by a phone",
]
FILES = FOR_DEVICE[:4] + FOR_WORKERS + FOR_DEVICE[4:]


def fields(on_device=True, **settings):
    return {"x": sl.Image("data", on_device=on_device, **settings), "n": "n"}


def assert_like_the_usual(source, batches, image=RANDOM, most=1, **settings):
    usual = list(sl.load(source, batches, fields=fields(False, **image), **settings))
    with sl.load(source, batches, fields=fields(**image), **ON_CPU, **settings) as loader:
        for batch, expected in zip(loader, usual, strict=True):
            assert list(batch) == list(expected)
            assert batch["n"].tolist() == expected["n"].tolist()
            assert (batch["x"].dtype, batch["x"].shape) == (torch.uint8, expected["x"].shape)
            assert batch["x"].is_contiguous()
            assert np.abs(batch["x"].numpy().astype(int) - expected["x"]).max() <= most


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of files in calls of the device's decoder, which also runs ahead of an epoch."""
    from torchcodec import decoders

    calls, decode = set(), decoders.decode_jpeg

    def counting(files, **settings):
        calls.add(len(files))
        return decode(files, **settings)

    monkeypatch.setattr(decoders, "decode_jpeg", counting)
    return calls


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize("crop", ["random", "center", None])
def test_crops_and_flips_are_the_usual_ones(crop, channels_first, shard, decoded):
    image = RANDOM | {"crop": crop, "channels_first": channels_first}
    assert_like_the_usual(shard(FILES * 3), 3 * len(FILES), image, workers=0)
    assert decoded == {3 * len(FOR_DEVICE)}


def test_a_large_image_differs_by_a_few_levels(shard):
    assert_like_the_usual(shard([saved(900, 1200)] * 4), 4, most=4, workers=0)


@pytest.mark.parametrize("workers", ["auto", (1, 1)])
def test_any_workers_fill_up_a_last_batch(workers, shard):
    # Rows of this size are too large to go inside a worker process's message.
    image, recipe = RANDOM | {"size": 224}, sl.Rows(7, last="pad")
    assert_like_the_usual(shard(FILES), recipe, image, workers=workers, shuffle=True, index=True)


def test_batches_with_no_file_for_the_device_and_with_no_other(shard, decoded):
    assert_like_the_usual(shard(FOR_WORKERS + FOR_DEVICE), len(FOR_WORKERS), workers=0)
    assert decoded == {6, 5}


@pytest.mark.parametrize("workers", [0, "auto"])
def test_the_items_of_a_dataset(workers):
    items = sl.Items([{"data": data, "n": n} for n, data in enumerate([*FILES, b"bad"])])
    assert_like_the_usual(items, sl.Rows(8, last="pad"), workers=workers, on_error="skip")


def test_rows_that_are_packed_into_lines(shard):
    path = shard(FOR_DEVICE[:5], ids=[[1] * length for length in (4, 2, 2, 3, 1)])
    (usual,), (found,) = (
        sl.load(path, sl.Packed(4, 3), fields=fields(on, size=8) | {"ids": "ids"}, **ON_CPU)
        for on in (False, True)
    )
    assert found["x"].shape == usual["x"].shape == (*usual["n"].shape, 3, 8, 8)
    assert (found["x"].int() - usual["x"]).abs().max() <= 4


def test_only_so_many_pixels_are_decoded_at_once(shard, decoded, monkeypatch):
    monkeypatch.setattr(on_device, "GROUP_PIXELS", 3 * 60 * 90)
    assert_like_the_usual(shard([saved(130, 130), *[saved()] * 4]), 5, most=4, workers=0)
    assert decoded == {3, 1}


@pytest.mark.parametrize("bad", [saved()[:-300], saved()[:100], b"", b"<html>"], ids=len)
def test_a_bad_file_is_named_or_skipped(bad, shard):
    path = shard([saved(), bad, *FILES])
    with pytest.raises(sl.DataError, match=f"{path.name}, row 1: field 'x'"):
        list(sl.load(path, 4, fields=fields(), workers=0, **ON_CPU))
    assert_like_the_usual(path, 4, workers=0, on_error="skip")


def test_files_that_the_device_refuses_are_decoded_as_usual(shard, monkeypatch, caplog):
    def refuse(files, **settings):
        raise RuntimeError("no such chroma subsampling")

    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", refuse)
    assert_like_the_usual(shard(FILES), len(FILES), most=0, workers=0)
    assert f"{len(FOR_DEVICE)} images were decoded on the CPU" in caplog.text
    assert "no such chroma subsampling" in caplog.text


def test_a_file_that_no_decoder_takes_is_named(tmp_path):
    data = bytearray(saved())
    data[data.index(b"\xff\xc0") + 12] = 3  # a quantization table that the file lacks
    (tmp_path / "a.jpg").write_bytes(saved())
    (tmp_path / "b.jpg").write_bytes(data)
    image = sl.Image("data", on_device=True)
    with pytest.raises(sl.DataError, match=r"row 1: field 'x' \(.*b\.jpg\): .*damaged.*too late"):
        list(sl.load(sl.Files(tmp_path), 2, fields={"x": image}, workers=0, **ON_CPU))


def test_a_pickle_goes_on_with_the_same_batches(shard):
    with sl.load(shard(FILES), 6, fields=fields(**RANDOM), workers=0, **ON_CPU) as loader:
        next(batches := iter(loader))
        pickled, rest = pickle.dumps(loader), [batch["x"].tolist() for batch in batches]
    assert b"collate." not in pickled
    with pickle.loads(pickled) as copy:
        assert [batch["x"].tolist() for batch in copy] == rest


def test_the_files_count_as_the_bytes_of_their_batch(shard, monkeypatch):
    counted, defer = [], on_device.defer

    def watched(batch, batch_stats, *others):
        defer(batch, batch_stats, *others)
        counted.append(batch_stats[BYTES])

    monkeypatch.setattr(on_device, "defer", watched)
    list(sl.load(shard([data := saved(300, 400)] * 4), 4, fields=fields(), workers=0, **ON_CPU))
    assert 4 * len(data) <= counted[0] < 5 * len(data)


def test_the_service_refuses_it(shard):
    with sl.load(shard(FILES), 4, fields=fields(), **ON_CPU) as loader:
        payload = stored_payload(loader.pipe)
    with pytest.raises(sl.ConfigError, match="cannot decode on a trainer's device"):
        serve(payload)


def test_a_worker_does_not_import_torch(run_script, tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved())
    source = """
        import psutil
        import shardloader as sl

        fields = {"x": sl.Image("data", on_device=True)}
        settings = {"workers": (1, 1), "output": "torch", "device": "cpu"}
        with sl.load(sl.Files("*.jpg"), 1, fields=fields, **settings) as loader:
            next(iter(loader))
            for library in "simplejpeg", "libtorch":
                workers = psutil.Process().children(recursive=True)
                print(any(library in part.path for w in workers for part in w.memory_maps()))
    """
    assert run_script(source).split() == ["True", "False"]


def test_resize_works_on_the_device(shard):
    assert_like_the_usual(shard(FILES), 6, {"size": 16, "resize": 24})


def test_fields_on_the_device_and_in_the_workers_share_crops(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved())
    (tmp_path / "a.png").write_bytes(saved(mode="L", format="PNG"))
    table = {"x": ["a.jpg"] * 6, "mask": ["a.png"] * 6}

    def batch(on_device):
        chosen = {
            "x": sl.Image(root=tmp_path, on_device=on_device, **RANDOM),
            "twin": sl.Image("x", root=tmp_path, on_device=on_device, like="x"),
            "mask": sl.Image(root=tmp_path, like="x", labels=True),
        }
        return next(iter(sl.load(table, 6, fields=chosen, **ON_CPU)))

    found, usual = batch(True), batch(False)
    assert torch.equal(found["mask"], usual["mask"])
    assert torch.equal(found["twin"], found["x"])
    assert (found["x"].int() - usual["x"]).abs().max() <= 1

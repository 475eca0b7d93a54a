"""`sl.Image`, against Pillow."""

import io
import pickle
import struct
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.memory.host import available_cores

pytestmark = pytest.mark.extras


def pillow():
    import PIL.Image
    import PIL.ImageOps

    return PIL


def picture(height=60, width=90, seed=0):
    """Smooth enough for JPEG, and unlike itself when it is turned or mirrored."""
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return pillow().Image.fromarray(coarse).resize((width, height), pillow().Image.BICUBIC)


def saved(image, format="JPEG", **options):
    image = pillow().Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def upright(data):
    return pillow().ImageOps.exif_transpose(pillow().Image.open(io.BytesIO(data))).convert("RGB")


def difference(found, expected):
    assert found.shape == np.shape(expected)
    return np.abs(found.astype(int) - np.asarray(expected))


@pytest.fixture
def decode(shard):
    def decode(data, **settings):
        image = sl.Image(channels_first=False, **settings)
        with sl.load(shard([data]), 1, fields={"data": image}) as loader:
            return next(iter(loader))["data"][0]

    return decode


def padded_before(marker):
    return saved(picture()).replace(marker, bytes(16) + marker)


KINDS = {
    "jpeg": lambda: saved(picture()),
    "grey": lambda: saved(picture().convert("L")),
    "cmyk": lambda: saved(picture().convert("CMYK")),
    "progressive": lambda: saved(picture(), progressive=True),
    "4:4:4": lambda: saved(picture(), subsampling=0),
    "a trailer": lambda: saved(picture()) + b"added by a phone",
    "padding in the header": lambda: padded_before(b"\xff\xda"),
    "padding at the end": lambda: padded_before(b"\xff\xd9"),
    "mpo": lambda: saved(picture(), "MPO", save_all=True, append_images=[picture(seed=1)]),
    "palette": lambda: saved(picture().quantize(32), "PNG"),
    "alpha": lambda: saved(np.dstack([picture(), picture(seed=1).convert("L")]), "PNG"),
    "grey alpha": lambda: saved(picture().convert("LA"), "PNG"),
    "one bit": lambda: saved(picture().convert("1"), "PNG"),
    "one pixel": lambda: saved(picture(1, 1)),
    **{f: lambda f=f: saved(picture(), f) for f in ("WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gives_the_pixels_of_pillow(kind, decode):
    expected = upright(data := KINDS[kind]())
    assert difference(decode(data, size=expected.size[::-1], crop=None), expected).max() <= 1


def test_a_palette_with_transparency_gives_its_colors_without_a_warning(decode):
    image = picture().quantize(32)
    found = decode(saved(image, "PNG", transparency=bytes(range(32))), size=(60, 90))
    assert np.array_equal(found, image.convert("RGB"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_upright(format, decode):
    for orientation in range(10):
        (exif := pillow().Image.Exif())[0x0112] = orientation
        expected = upright(data := saved(picture(), format, exif=exif))
        assert expected.size == ((60, 90) if 5 <= orientation <= 8 else (90, 60))
        assert difference(decode(data, size=expected.size[::-1]), expected).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_to_8(format, decode):
    grey = picture().convert("L")
    found = decode(saved(np.asarray(grey).astype(np.uint16) * 257, format), size=(60, 90))
    assert np.array_equal(found, grey.convert("RGB"))


@pytest.mark.parametrize("shape", [(375, 500), (131, 67), (20, 31), (1201, 1603), (3, 400)])
@pytest.mark.parametrize("orientation", [1, 6, 3])
def test_a_center_crop_and_a_stretch_are_those_of_pillow(shape, orientation, decode):
    (exif := pillow().Image.Exif())[0x0112] = orientation
    image = upright(data := saved(picture(*shape), exif=exif, quality=95))
    bilinear, short = pillow().Image.BILINEAR, min(shape)
    resized = image.resize([48 * side // short for side in image.size], bilinear)
    left, top = (round((side - 48) / 2) for side in resized.size)
    most = 4 if short > 192 else 2  # a large JPEG is decoded at a smaller scale
    middle = resized.crop((left, top, left + 48, top + 48))
    assert difference(decode(data, size=48), middle).max() <= most
    stretched = image.resize((40, 24), bilinear)
    assert difference(decode(data, size=(24, 40), crop=None), stretched).max() <= 2 * most


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [150, 1000])
def test_fine_stripes_become_grey(format, side, decode):
    stripes = np.tile(np.array([0, 255], np.uint8), (side, side // 2))
    assert np.abs(decode(saved(stripes, format), size=47)[1:-1, 1:-1] - 127.5).max() < 12


def test_random_crops_and_flips_have_the_stated_distribution(shard):
    ramps = np.dstack([*np.meshgrid(np.arange(256), np.arange(256)), np.zeros((256, 256))])
    files = [saved(ramps.astype(np.uint8), "PNG")] * 400
    fields = {"x": sl.Image("data", size=64, crop="random", flip=True)}
    with sl.load(shard(files), 400, fields=fields) as loader:
        x = next(iter(loader))["x"].astype(int)
    width, height = (x[:, 0, 0, -1] - x[:, 0, 0, 0]), (x[:, 1, -1, 0] - x[:, 1, 0, 0])
    area, aspect = np.abs(width * height) / 252**2, np.abs(width / height)
    assert 0.07 < area.min() < 0.1 and 0.9 < area.max() < 1.02 and 0.43 < area.mean() < 0.53
    assert 0.72 < aspect.min() < 0.78 and 1.28 < aspect.max() < 1.38
    assert 160 < (width < 0).sum() < 240 and (height > 0).all()


def listed(loader):
    return [{name: np.asarray(value).tolist() for name, value in b.items()} for b in loader]


def test_draws_come_from_the_plan(shard):
    path = shard([saved(picture())] * 12)
    view = {"stored_name": "data", "size": 8, "crop": "random", "flip": True}
    fields = {"a": sl.Image(**view), "b": sl.Image(**view)}
    with sl.load(path, 4, fields=fields) as loader:
        first, second = listed(loader), listed(loader)
        assert loader.stats().executor == ("threads" if available_cores() <= 4 else "processes")
    views = {str(row) for batch in first + second for name in "ab" for row in batch[name]}
    assert len(views) == 48
    for settings in [{"workers": 0}, {"workers": (1, 1)}, {"workers": 0, "transform": dict}]:
        with sl.load(path, 4, fields=fields, **settings) as loader:
            assert listed(loader) == first
    with sl.load(path, 4, fields=fields, seed=1) as loader:
        assert listed(loader) != first
    with sl.load(path, 4, fields=fields) as loader, sl.load(path, 4, fields=fields) as resumed:
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert listed(resumed) == first[1:]
        pickled = pickle.dumps(loader)
        assert b"collate." not in pickled
        with pickle.loads(pickled) as copy:
            assert listed(copy) == first[1:]


def test_channels_last_has_the_same_pixels(shard):
    path, found = shard([saved(picture())] * 8), []
    for first in (True, False):
        image = sl.Image(size=(6, 10), crop="random", flip=True, channels_first=first)
        found += [batch["data"] for batch in sl.load(path, 8, fields={"data": image}, workers=0)]
    assert found[0].shape == (8, 3, 6, 10)
    assert np.array_equal(found[0].transpose(0, 2, 3, 1), found[1])


def test_a_batch_has_its_other_fields_and_its_filler(shard):
    files = [saved(picture(seed=n), "PNG") for n in range(3)]
    path = shard(files, text=list("abc"), ids=[[1], [2, 3], []])
    fields = {"text": "text", "x": sl.Image("data", size=(60, 90)), "ids": "ids", "raw": "data"}
    (batch,) = sl.load(path, sl.Rows(4, last="pad"), fields=fields, index=True, workers=0)
    assert list(batch) == ["text", "x", "ids", "ids_length", "raw", "_valid", "_index"]
    assert (batch["text"], batch["raw"]) == ([*"abc", ""], [*files, b""])
    assert batch["ids"].tolist() == [[1, 0], [2, 3], [0, 0], [0, 0]]
    assert batch["_index"].tolist() == [0, 1, 2, -1]
    assert np.array_equal(batch["x"][2].transpose(1, 2, 0), picture(seed=2))
    assert not batch["x"][3].any()


def spoiled(data):
    middle = len(data) // 2
    return data[:middle] + np.random.default_rng(0).bytes(200) + data[middle + 200 :]


def png_of_size(width, height):
    data, header = saved(picture(), "PNG"), b"IHDR" + struct.pack(">II", width, height)
    header += data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg_of_size(width, height):
    place = (data := saved(picture())).index(b"\xff\xc0") + 5
    return data[:place] + struct.pack(">HH", height, width) + data[place + 4 :]


FAULTS = {
    "cut jpeg": (lambda: saved(picture())[:-300], "cut short"),
    "cut progressive": (lambda: saved(picture(), progressive=True)[:-100], "cut short"),
    "cut cmyk": (lambda: saved(picture().convert("CMYK"))[:-300], "cut short"),
    "cut header": (lambda: saved(picture())[:100], "cut short|damaged header"),
    "cut png": (lambda: saved(picture(), "PNG")[:-300], "cut short"),
    "cut webp": (lambda: saved(picture(), "WEBP")[:-100], "cut short"),
    "corrupt jpeg": (lambda: (d := saved(picture()))[:-600] + d[-300:], "damaged"),
    "corrupt png": (lambda: spoiled(saved(picture(), "PNG")), "damaged"),
    "a web page": (lambda: b"<html>404</html>", "begins with b'<html>"),
    "postscript": (lambda: saved(picture(), "EPS"), "is not a JPEG"),
    "empty": (bytes, "empty or missing"),
    "null": (lambda: None, "empty or missing"),
    "floats": (lambda: saved(np.ones((4, 4), np.float32), "TIFF"), "no set range"),
    "large png": (lambda: png_of_size(10_000, 10_000), "limit of 89,478,485 pixels"),
    "huge jpeg": (lambda: jpeg_of_size(65_000, 65_000), "limit of 89,478,485 pixels"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_an_error_that_names_it_or_is_skipped(fault, shard):
    make, words = FAULTS[fault]
    good = [saved(picture(seed=n), "PNG") for n in range(3)]
    path = shard([*good[:2], make(), good[2]])
    fields = {"x": sl.Image("data", size=(60, 90), channels_first=False), "n": "n"}
    with pytest.raises(sl.DataError, match=f"{path.name}, row 2: field 'x': .*({words})"):
        list(sl.load(path, 4, fields=fields, workers=0))
    with sl.load(path, 4, fields=fields, on_error="skip", index=True) as loader:
        (batch,) = loader
        assert batch["n"].tolist() == batch["_index"].tolist() == [0, 1, 3]
        assert np.array_equal(batch["x"][2], picture(seed=2))
        assert loader.stats().skipped_rows == 1


def test_the_limit_holds_though_pillow_has_none(decode, monkeypatch):
    monkeypatch.setattr(pillow().Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(sl.DataError, match="limit of 89,478,485 pixels"):
        decode(png_of_size(100_000, 100_000))


def test_a_transform_gets_the_pixels_of_the_good_rows(shard):
    path = shard([b"bad", saved(np.full((9, 9), 51, np.uint8), "PNG"), b"bad", b"bad"])
    fields = {"x": sl.Image("data", size=4), "n": "n"}
    settings = {"transform": lambda row: row | {"x": row["x"] / 255}, "on_error": "skip"}
    with sl.load(path, 2, fields=fields, workers=0, **settings) as loader:
        (batch,) = loader
        assert loader.stats().skipped_rows == 3
    assert batch["n"].tolist() == [1]
    assert np.array_equal(batch["x"], np.full((1, 3, 4, 4), 0.2))


def test_a_function_in_a_worker_process_may_keep_the_pixels_that_it_got(shard):
    kept = []

    def with_the_first(batch):
        kept.append(batch["data"])
        return {"first": kept[0].copy()}

    path = shard([saved(picture(seed=n)) for n in range(24)])
    settings = {"fields": {"data": sl.Image()}, "batch_transform": with_the_first}
    with sl.load(path, 2, workers=(1, 1), **settings) as loader:
        assert len({batch["first"].tobytes() for batch in loader}) == 1


def test_a_hugging_face_column_is_found_after_many_others(tmp_path):
    columns = {f"column_{number}": [number] for number in range(45)}
    columns["image"] = [{"bytes": saved(picture(), "PNG"), "path": "one.png"}]
    pq.write_table(pa.table(columns), path := tmp_path / "wide.parquet")
    image = sl.Image(size=(60, 90), channels_first=False)
    (batch,) = sl.load(path, 1, fields={"image": image}, workers=0)
    assert np.array_equal(batch["image"], [picture()])
    with pytest.raises(
        sl.ConfigError, match="there is no field 'photo'; the fields are 'column_0'"
    ):
        sl.load(path, 1, fields={"photo": image})


def test_a_hugging_face_column_is_read_from_its_bytes_or_its_paths(tmp_path):
    import datasets

    picture(seed=1).save(tmp_path / "one.png")
    rows = [
        {"bytes": saved(picture(), "PNG"), "path": None},
        {"bytes": None, "path": str(tmp_path / "one.png")},
        {"bytes": b"not an image", "path": "two.jpg"},
        {"bytes": None, "path": "gone.jpg"},
        None,
    ]
    features = datasets.Features({"image": datasets.Image()})
    table = datasets.Dataset.from_dict({"image": rows}, features).data.table
    pq.write_table(table, path := tmp_path / "images.parquet")
    fields = {"image": sl.Image(size=(60, 90), channels_first=False)}
    with sl.load(path, 5, fields=fields, on_error="skip") as loader:
        (batch,) = loader
        assert list(batch) == ["image"] and loader.stats().skipped_rows == 3
    assert np.array_equal(batch["image"], [picture(), picture(seed=1)])
    with pytest.raises(sl.DataError, match=r"row 2: field 'image' \(two.jpg\)"):
        list(sl.load(path, 5, fields=fields, workers=0))


def test_a_bad_file_in_a_folder_or_a_tar_is_named(tmp_path, tar):
    files = {"a.jpg": saved(picture(), "PNG"), "b.jpg": saved(picture())[:-300]}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for source, stored in (sl.Files(tmp_path / "*.jpg"), "data"), (tar(files), "jpg"):
        fields = {"x": sl.Image(stored, size=(60, 90), channels_first=False)}
        with pytest.raises(sl.DataError, match=r"row 1: field 'x' \(.*b\.jpg\): .* cut short"):
            list(sl.load(source, 2, fields=fields, workers=0))
        (batch,) = sl.load(source, 2, fields=fields, workers=0, on_error="skip")
        assert np.array_equal(batch["x"], [picture()])


def test_a_file_that_has_gone_and_a_lacking_member_cost_only_their_rows(tmp_path, tar):
    for name in "ab":
        picture().save(tmp_path / f"{name}.jpg")
    shard = tar({"a.jpg": saved(picture()), "b.cls": b"1"})
    loaders = [
        sl.load(source, 2, fields={"x": sl.Image(stored)}, workers=0, on_error="skip")
        for source, stored in [(sl.Files(tmp_path / "*.jpg"), "data"), (shard, "jpg")]
    ]
    (tmp_path / "b.jpg").unlink()
    for loader in loaders:
        assert [len(batch["x"]) for batch in loader] == [1] == [loader.stats().skipped_rows]
    with pytest.raises(sl.DataError, match=r"b\.jpg.*missing"):
        list(sl.load(shard, 2, fields={"jpg": sl.Image()}, workers=0))


def test_a_step_has_the_same_crops_on_any_world_size(shard):
    path = shard([saved(picture())] * 16)
    settings = {"fields": {"data": sl.Image(size=4, crop="random")}, "steps": sl.Steps(2)}
    alone, *two = (
        listed(sl.load(path, 2, shuffle=True, workers=0, ranks=ranks, **settings))
        for ranks in (None, sl.Ranks(0, 2), sl.Ranks(1, 2))
    )
    assert [alone[::2], alone[1::2]] == two


def test_a_dataset_in_memory_gives_tensors():
    import datasets

    stored = datasets.Dataset.from_dict({"image": [picture()]})
    for source in stored, sl.Items([{"image": saved(picture(), "PNG")}]):
        fields = {"image": sl.Image(size=(60, 90))}
        (batch,) = sl.load(source, 2, fields=fields, workers=0, output="torch")
        assert np.array_equal(batch["image"].permute(0, 2, 3, 1), [picture()])


def test_only_bytes_can_be_decoded(shard):
    path = shard([b""], name=["a.jpg"])
    with pytest.raises(sl.ConfigError, match="'name' is text; if it holds paths, give .* root="):
        sl.load(path, 1, fields={"x": sl.Image("name")})
    with pytest.raises(sl.ConfigError, match="no field 'x'; the fields are 'data'"):
        sl.load(path, 1, fields={"x": sl.Image()}, transform=dict)
    with pytest.raises(sl.ConfigError, match=r"write sl.Image\(\)"):
        sl.load(path, 1, fields={"data": sl.Image})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"output": "numpy", "device": None}, 'needs output="torch" and a device'),
        ({"device": None}, 'needs output="torch" and a device'),
        ({"device": "meta"}, "but not on 'meta'"),
        ({"transform": dict}, "no pixels yet when a transform"),
        ({"batch_transform": dict}, "no pixels yet when a transform"),
        ({"batch_transform": sl.CausalLM()}, "no pixels yet when a transform"),
        ({}, "needs a build of torchcodec.*pip install"),
    ],
)
def test_what_decoding_on_the_device_cannot_do_is_refused(settings, words, shard, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    settings = {"output": "torch", "device": "cpu"} | settings
    with pytest.raises(sl.ConfigError, match=f"field 'data' .*{words}"):
        sl.load(shard([b""]), 1, fields={"data": sl.Image(on_device=True)}, **settings)


def test_images_are_not_decoded_into_fresh_pages(tmp_path, run_script):
    source = """
        import resource
        import shardloader as sl

        loader = sl.load(sl.Files("*.jpg"), 8, fields={"data": sl.Image(crop="random")}, workers=0)
        for epoch in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            sum(1 for batch in loader)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    for number in range(64):
        picture(375, 500).save(tmp_path / f"{number}.jpg")
    assert int(run_script(source)) < 64 * 20  # the pixels of one image fill 137 pages

"""`like`, `labels`, `size=None` and `resize` of `sl.Image`, against Pillow."""

import io
import re
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
RANDOM = {"size": (12, 20), "crop": "random", "flip": True}


def saved(values, format="PNG", palette=False, **options):
    import PIL.Image

    image = PIL.Image.fromarray(values)
    if palette:
        image.putpalette(list(range(255, -1, -1)) * 3)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def places(height=40, width=60):
    """Each pixel's red is four times its row, and its green four times its column."""
    return (4 * np.dstack([*np.mgrid[:height, :width], np.zeros((height, width))])).astype("uint8")


def batch_of(columns, fields, rows=1, **settings):
    table = {name: files * rows for name, files in columns.items()}
    with sl.load(table, 99, fields=fields, workers=0, **settings) as loader:
        (batch,) = loader
    return batch


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.mark.parametrize("items", [False, True])
@pytest.mark.parametrize("view", [RANDOM, {"size": 16, "resize": 24}, {"size": None, "flip": True}])
def test_masks_and_arrays_get_the_crop_and_flip_of_their_image(view, items):
    row = {
        "x": saved(places()),
        "rows": saved(places()[..., 0], palette=True),
        "columns": saved(places()[..., 1].repeat(2, 0).repeat(2, 1)),
        "depth": npy(places().transpose(2, 0, 1).astype("float32")),
        "copy": saved(places()),
    }
    fields = {name: sl.Image(like="x", labels=True) for name in ("rows", "columns")}
    fields |= {"depth": sl.Array(like="rows"), "x": sl.Image(**view), "copy": sl.Image(like="x")}
    source = sl.Items([row] * 12) if items else {name: [file] * 12 for name, file in row.items()}
    (batch,) = sl.load(source, 12, fields=fields, workers=0)
    image = batch["x"].astype(int)
    assert np.array_equal(batch["copy"], image)
    assert np.abs(batch["depth"] - image).max() <= 4
    for channel, name in enumerate(["rows", "columns"]):
        assert batch[name].dtype == np.int64
        assert np.abs(batch[name] - image[:, channel]).max() <= 4
        assert not (batch[name] % 4).any()


def test_a_mask_does_not_change_the_draws_of_its_image():
    files = {"x": [saved(places())], "y": [saved(places()[..., 0])]}
    alone = batch_of(files, {"x": sl.Image(**RANDOM)}, 6)["x"]
    fields = {"y": sl.Image(like="x", labels=True), "x": sl.Image(**RANDOM)}
    assert np.array_equal(batch_of(files, fields, 6)["x"], alone)


def test_an_image_can_be_like_an_array():
    files = {"x": [npy(places())], "y": [saved(places())], "z": [saved(places()[..., 1])]}
    fields = {
        "x": sl.Array(size=(50, 8, None), crop="random"),
        "y": sl.Image(like="x", channels_first=False),
        "z": sl.Image(like="x", labels=True),
    }
    batch = batch_of(files, fields, 4)
    assert np.array_equal(batch["y"], batch["x"])
    assert np.array_equal(batch["z"], batch["x"][..., 1])
    assert batch["z_shape"].tolist() == [[40, 8]] * 4


def turned(values, orientation, format="PNG"):
    """A file with this EXIF orientation, and its upright pixels."""
    import PIL.Image
    import PIL.ImageOps

    (exif := PIL.Image.Exif())[0x0112] = orientation
    data = saved(values, format, exif=exif, **({"quality": 100} if format == "JPEG" else {}))
    return data, np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))))


def assert_aligned(files, fields):
    batch = batch_of(files, fields, 3)
    assert np.abs(batch["x"][:, 0].astype(int) - batch["y"]).max() <= 8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("width", [40, 60])
def test_exif_says_whether_a_mask_matches_the_stored_or_upright_image(format, orientation, width):
    photo, upright = turned(stored := places(40, width), orientation, format)
    for exif, pixels in (False, stored), (True, upright):
        files = {"x": [photo], "y": [saved(pixels[..., 0])]}
        fields = {"x": sl.Image(**RANDOM), "y": sl.Image(like="x", labels=True)}
        if pixels.shape == stored.shape:
            with pytest.raises(sl.DataError, match=f"orientation {orientation}.*'x' exif=False"):
                batch_of(files, fields, on_error="skip")
        else:
            assert_aligned(files, fields)
        assert_aligned(files, fields | {"x": sl.Image(exif=exif, **RANDOM)})


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_turn_of_either_linked_file_is_refused_and_one_of_both_is_not(orientation):
    photo, mask = turned(places(), orientation)[0], places()[..., 0]
    fields = {"x": sl.Image(**RANDOM), "y": sl.Image(like="x", labels=True)}
    assert_aligned({"x": [photo], "y": [turned(mask, orientation)[0]]}, fields)
    files = {"x": [photo], "y": [npy(mask)]}
    with pytest.raises(sl.DataError, match="give field 'x' exif=False"):
        batch_of(files, fields | {"y": sl.Array(like="x")})
    with pytest.raises(sl.DataError, match=r"field 'x'.*give this field exif=False"):
        batch_of(files, {"x": sl.Image(like="y"), "y": sl.Array(size=(8, 8))})
    assert_aligned(files, {"x": sl.Image(like="y", exif=False), "y": sl.Array(size=(8, 8))})


CLASSES = np.random.default_rng(0).integers(4, size=(9, 14), dtype=np.uint8)
MASKS = {
    "grey": (lambda: saved(CLASSES), 1),
    "palette": (lambda: saved(CLASSES, palette=True), 1),
    "palette of 2 bits": (lambda: saved(CLASSES, palette=True, bits=2), 1),
    "16 bits": (lambda: saved(CLASSES * np.uint16(300)), 300),
    "32 bits": (lambda: saved(CLASSES * np.int32(-70_000), "TIFF"), -70_000),
    "grey as RGB": (lambda: saved(np.dstack([CLASSES] * 3)), 1),
    "grey with alpha": (lambda: saved(np.dstack([CLASSES, CLASSES + 9])), 1),
    "PGM up to 3": (lambda: b"P5 14 9 3\n" + CLASSES.tobytes(), 1),
}


@pytest.mark.parametrize("kind", MASKS)
def test_labels_are_the_stored_numbers_resized_as_pillow_does(kind):
    import PIL.Image

    make, factor = MASKS[kind]
    batch = batch_of({"x": [make()]}, {"x": sl.Image(labels=True, size=(5, 23), crop=None)})
    expected = np.asarray(PIL.Image.fromarray(CLASSES).resize((23, 5), PIL.Image.NEAREST))
    assert np.array_equal(batch["x"], [expected.astype(int) * factor])


def test_a_mask_of_one_bit_has_0_and_1():
    batch = batch_of({"x": [saved(CLASSES > 1)]}, {"x": sl.Image(labels=True, size=None)})
    assert np.array_equal(batch["x"], [CLASSES > 1])


def test_a_mask_of_colors_is_refused_and_a_mask_of_another_aspect_costs_its_row():
    with pytest.raises(sl.DataError, match="grey or palette"):
        batch_of({"x": [saved(places())]}, {"x": sl.Image(labels=True)}, on_error="skip")
    files = {"x": [saved(places())] * 2, "y": [saved(places(*s)[..., 0]) for s in [(60, 40), ()]]}
    fields = {"x": sl.Image(), "y": sl.Image(like="x", labels=True)}
    with pytest.raises(sl.DataError, match=r"row 0: field 'y'.*\(60, 40\).*\(40, 60\)"):
        batch_of(files, fields)
    assert batch_of(files, fields, on_error="skip")["y"].shape == (1, 224, 224)


@pytest.mark.parametrize("drawn", [{"crop": "random"}, {"flip": True}])
def test_a_mask_that_would_get_its_own_draws_is_refused(drawn):
    files = {"x": [saved(places())], "y": [saved(places()[..., 0])]}
    for mask in sl.Image(labels=True), sl.Image(labels=True, **drawn):
        with pytest.raises(sl.ConfigError, match="give it like='x'"):
            batch_of(files, {"x": sl.Image(**drawn), "y": mask})


def test_a_palette_image_beside_another_is_not_resized_as_colors():
    files = {"x": [saved(places())], "y": [saved(places()[..., 0], palette=True)]}
    for mask in sl.Image(), sl.Image(like="x"):
        with pytest.raises(sl.DataError, match=r"field 'y'.*labels=True"):
            batch_of(files, {"x": sl.Image(), "y": mask}, on_error="skip")
    for fields in [
        {"y": sl.Image()},
        {"y": sl.Image(), "again": sl.Image("y")},
        {"y": sl.Image(labels=False), "x": sl.Image()},
        {"y": sl.Image(size=None), "x": sl.Image()},
        {"y": sl.Image(), "mask": sl.Image("y", like="y", labels=True)},
    ]:
        assert batch_of(files, fields)["y"].shape[:2] == (1, 3)


@pytest.mark.parametrize("transform", [None, dict])
def test_without_a_size_images_are_padded(transform, tmp_path):
    for name, sides in {"a.png": (4, 9), "b.png": (7, 5)}.items():
        (tmp_path / name).write_bytes(saved(places(*sides)))
    fields = {"x": sl.Image(root=tmp_path, size=None, channels_first=False)}
    table = {"x": ["a.png", "gone.png", "b.png"]}
    batch = batch_of(table, fields, transform=transform, on_error="skip")
    assert batch["x_shape"].tolist() == [[4, 9, 3], [7, 5, 3]]
    assert np.array_equal(batch["x"][0], np.pad(places(4, 9), [(0, 3), (0, 0), (0, 0)]))
    assert np.array_equal(batch["x"][1], np.pad(places(7, 5), [(0, 0), (0, 4), (0, 0)]))


@pytest.mark.parametrize(("size", "box"), [(20, (8, 2, 28, 22)), (None, (0, 0, 36, 24))])
def test_resize_brings_the_short_side_to_a_length_first(size, box):
    import PIL.Image

    noise = np.random.default_rng(0).integers(256, size=(40, 61, 3), dtype=np.uint8)
    fields = {"x": sl.Image(size=size, resize=24, channels_first=False)}
    expected = PIL.Image.fromarray(noise).resize((36, 24), PIL.Image.BILINEAR).crop(box)
    found = batch_of({"x": [saved(noise)]}, fields)["x"][0]
    assert np.abs(found.astype(int) - np.asarray(expected)).max() <= 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"resize": 200}, "less than size"),
        ({"resize": 256, "crop": "random"}, "before a center crop"),
        ({"size": None, "crop": "random"}, "needs the size"),
        ({"size": None, "on_device": True}, "needs a size"),
        ({"labels": True, "on_device": True}, "leave on_device out"),
        ({"like": "x", "flip": True}, "its own flip out"),
        ({"like": "x", "on_device": True}, "like an sl.Image that has a size"),
    ],
)
def test_settings_of_crops_that_cannot_work_are_refused(settings, words):
    with pytest.raises(sl.ConfigError, match=words):
        batch_of({"x": [b""]}, {"x": sl.Image(size=None), "y": sl.Image("x", **settings)})


def test_the_opening_of_the_guide_is_a_part_of_its_program():
    """`test_docs.py` runs that program."""
    page = (Path(__file__).parents[2] / "docs/guides/segmentation.md").read_text()
    opening, program, *_ = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)
    assert opening in program
    assert opening.count("\n") <= 5

"""`labels=True` gives the numbers that a file stores, or refuses the file."""

import io
import struct
import zlib

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
WIDE = np.array([[0, 1], [7, 300]], "uint16")
SIGNED = np.array([[0, 1], [7, -1]])
BYTES = SIGNED.astype("uint8")


def saved(values, format="PNG", mode=None, more=(), **options):
    import PIL.Image

    image, *pages = (PIL.Image.fromarray(each) for each in (values, *more))
    image = image.convert(mode) if mode else image
    image.save(file := io.BytesIO(), format, save_all=bool(pages), append_images=pages, **options)
    return file.getvalue()


def png_of_16_bits(values, color_type):
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    header = struct.pack(">IIBBxxx", 2, 2, 16, color_type)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, *changes):
    """Two by two pixels, with a page for each dict of changed tags."""
    usual = {256: 2, 257: 2, 258: 8 * values.itemsize, 259: 1, 262: 1, 273: 8, 277: 1, 278: 2}
    usual |= {279: values.nbytes, 339: 1 + (values.dtype.kind == "i")}
    data = b"II*\0" + struct.pack("<I", 8 + values.nbytes) + values.tobytes()
    for left, own in reversed(list(enumerate(reversed(changes or [{}])))):
        tags = [struct.pack("<HHII", tag, 3, 1, n) for tag, n in sorted((usual | own).items())]
        data += struct.pack("<H", len(tags)) + b"".join(tags)
        data += struct.pack("<I", len(data) + 4 if left else 0)
    return data


def decoded(data, labels=True, **settings):
    fields = {"x": sl.Image(size=None, labels=labels)}
    (batch,) = sl.load({"x": [data]}, 1, fields=fields, workers=0, **settings)
    return batch["x"][0]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4"])
def test_a_tiff_keeps_its_sign(dtype):
    assert np.array_equal(decoded(tiff(SIGNED.astype(dtype))), SIGNED.astype(dtype))


PACKED = np.array([0b0110_0000, 0b1000_0011], "uint8")
STORED = {
    "0 is white": (lambda: tiff(BYTES, {262: 0}), BYTES),
    "0 is white, 16 bits": (lambda: tiff(WIDE, {262: 0}), WIDE),
    "0 is white, 4 bits": (lambda: tiff(PACKED, {262: 0, 258: 4}), [[6, 0], [8, 3]]),
    "0 is white, 1 bit": (lambda: tiff(PACKED, {262: 0, 258: 1}), [[0, 1], [1, 0]]),
    "an overview": (lambda: tiff(BYTES, {}, {254: 1, 256: 1, 257: 1}), BYTES),
    "a page of transparency": (lambda: tiff(BYTES, {}, {254: 4, 258: 1, 262: 4}), BYTES),
    "compressed": (lambda: saved(BYTES, "TIFF", compression="tiff_lzw"), BYTES),
    "PPM up to 9": (lambda: b"P6 2 1 9\n" + bytes([1, 1, 1, 7, 7, 7]), [[1, 7]]),
    "JPEG 2000": (lambda: saved(WIDE, "JPEG2000"), WIDE),
    "empty and opaque": (lambda: saved(BYTES * 0, mode="RGBA"), BYTES * 0),
    **{f: (lambda f=f: saved(BYTES, f, "RGB", lossless=True), BYTES) for f in ("WEBP", "BMP")},
    "GIF": (lambda: saved(BYTES, "GIF", optimize=False), BYTES),
}


@pytest.mark.parametrize("kind", STORED)
def test_labels_are_not_changed_for_display(kind):
    make, expected = STORED[kind]
    assert np.array_equal(decoded(make()), expected)


REFUSED = {
    "16-bit RGB": (lambda: png_of_16_bits(np.dstack([WIDE] * 3), 2), "rescales"),
    "16-bit alpha": (lambda: png_of_16_bits(np.dstack([WIDE, WIDE | 65535]), 4), "rescales"),
    "16-bit TIFF": (lambda: tiff(np.dstack([WIDE] * 3), {262: 2, 277: 3}), "rescales"),
    "16-bit PPM": (lambda: b"P6 1 1 65535\n" + b"\0\7" * 3, "rescales"),
    "signed JPEG 2000": (lambda: saved(BYTES, "JPEG2000", signed=True), "rescales"),
    "in alpha": (lambda: saved(np.dstack([BYTES * 0] * 3 + [BYTES])), "alpha channel"),
    "in black ink": (lambda: saved(BYTES, "TIFF", "CMYK"), "has colors"),
    "pages": (lambda: tiff(BYTES, {}, {}), "several pages"),
    "frames": (lambda: saved(BYTES, more=[BYTES.T]), "several pages"),
    "bands": (lambda: tiff(np.dstack([BYTES] * 4), {262: 2, 277: 4, 338: 0}), "several pages"),
    "beyond int64": (lambda: saved(np.full((2, 2), -3e38, "float32"), "TIFF"), "no labels"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_mask_whose_numbers_would_be_lost_is_refused(kind):
    make, words = REFUSED[kind]
    with pytest.raises(sl.DataError, match=words):
        decoded(make(), on_error="skip")


def test_signed_bytes_are_no_picture():
    with pytest.raises(sl.DataError, match="signed"):
        decoded(tiff(SIGNED.astype("int8")), labels=False)

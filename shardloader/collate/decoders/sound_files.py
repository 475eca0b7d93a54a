"""Reads a sound file: FLAC and MP3 with miniaudio, plain WAV with NumPy, and the rest with
libsndfile.

miniaudio decodes FLAC nearly twice as fast, to the same samples. libsndfile never gets an MP3: it
stops early in one of variable bit rate that does not state its length. Both take most files that
are cut short for shorter ones, so that is checked here.
"""

import io
import os
import re
import struct
import wave
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import damaged, decoding, undecodable
from shardloader.collate.decoders.mp3_frames import mended_mp3
from shardloader.collate.decoders.stated_size import finished, stated_size
from shardloader.memory.arena import shared_file

Samples = NDArray[np.float32]

#: The most that are decoded of a file, over all its channels: 1 GiB of float32.
MAX_SAMPLES = 1 << 28
#: As much of a file's start as nearly every header fits in.
HEAD_BYTES = 4096
# Encoders disagree by one frame of the format on how long an MP3 is.
_MP3_SLACK = 1152
# The frames that miniaudio can always be asked for at once.
_LEAST_BLOCK = 16384
# What libsndfile logs of a file that is shorter than it says, where `stated_size` cannot tell.
_SHORTER = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
# Its log has 2 KiB, which a file's tags can fill.
_FULL_LOG = 1800
_WAV_FORMAT = re.compile(rb"RIFF.{4}WAVEfmt .{4}(.{16})", re.DOTALL)
# By a WAV file's format tag and bits: the type of a sample, and what scales it to [-1, 1).
_PLAIN_SAMPLES = {(1, 16): ("<i2", 2**-15), (1, 32): ("<i4", 2**-31), (3, 32): ("<f4", 1)}
_SPHERE_COUNT = re.compile(rb"\ANIST_1A\n.{,1024}?sample_count -i (\d{1,18})", re.DOTALL)
# A program that writes to a pipe cannot know the size, and states one of these.
_UNKNOWN_SIZES = range(0x7F000000, 0x80001000), range(0xFFFFF000, 0x100000000), [2**64 - 1]
_OGG_PAGE, _OGG_FIRST_PAGE, _OGG_END_FLAG = b"OggS\0", b"OggS\0\2", 4


class Header(NamedTuple):
    """A frame is one sample of each channel."""

    format: str
    frames: int
    rate: int
    channels: int
    #: For a plain WAV file: where its samples begin, and a key of `_PLAIN_SAMPLES`.
    layout: tuple[int, tuple[int, int]] | None = None


def duration(data: bytes) -> float:
    """The seconds of a sound file, from its header. A damaged header is a `DataError`."""
    header = read_header(mended(data))
    return header.frames / header.rate


def mended(data: bytes) -> bytes:
    """The file as its decoder is to get it."""
    is_mp3 = _compressed_format(data) == "MP3"
    return mended_mp3(data, _after_tags(data)) if is_mp3 else finished(data)


def seeks_in_place(head: bytes) -> bool:
    """Whether libsndfile can be given this file's path, and only its `head` need be read here."""
    return bool(head) and not (_compressed_format(head) or head.startswith(_OGG_PAGE))


def read_header(data: bytes, path: str | None = None) -> Header:
    """With the `path` of a file that `seeks_in_place`, `data` is its head."""
    with decoding("sound"):
        size = os.stat(path).st_size if path else len(data)
        if format := _compressed_format(data):
            return _compressed_header(data, format)
        if not path and (plain := _plain_wav(data)):
            return plain
        with _opened(data, path) as file:
            header = Header(file.format, file.frames, file.samplerate, file.channels)
            log = file.extra_info
    logged = (map(int, own) for own in _SHORTER.findall(log))
    for stated, found, *_ in [known] if (known := stated_size(data, size)) else logged:
        if stated > found + 1 and not any(stated in sizes for sizes in _UNKNOWN_SIZES):
            raise damaged("sound", f"its header states {stated:,} bytes, and it has {found:,}")
    count = int(sphere[1]) if (sphere := _SPHERE_COUNT.match(data)) else 0
    if header.frames < count != header.frames * header.channels:  # some count all channels
        raise damaged("sound", f"it has {header.frames:,} of its {count:,} samples")
    if header.format == "VOC" and "truncated" in log:
        raise damaged("sound", "its last block is not whole")
    if header.format == "OGG":
        _check_ogg(data)
    if not header.frames and size > HEAD_BYTES:
        raise damaged("sound", f"it has {size:,} bytes, but its header states no samples")
    return header


def stated_header(head: bytes) -> Header | None:
    """The header of a FLAC or PCM WAV file, if its first `HEAD_BYTES` state its length. Whether
    the file is whole shows only when it is decoded."""
    header = None
    if head.startswith(b"fLaC") and len(head) >= 26:
        info = int.from_bytes(head[18:26])  # 20 bits of rate, 3 of channels, 5 of depth, 36 frames
        header = Header("FLAC", info % (1 << 36), info >> 44, (info >> 41) % 8 + 1)
    elif head.startswith(b"RIFF"):
        with suppress(wave.Error, EOFError, RuntimeError), wave.open(io.BytesIO(head)) as file:
            channels, width, rate, frames, *_ = file.getparams()
            if not any(frames * channels * width in sizes for sizes in _UNKNOWN_SIZES):
                header = Header("WAV", frames, rate, channels)
    return header if header and header.frames and header.rate else None


def read_mono(
    data: bytes, header: Header, frames: int, first: int = 0, path: str | None = None
) -> Samples:
    """The mean of the channels of so many `frames`, from `first` on."""
    check_samples(frames * header.channels)
    with decoding("sound"):
        if header.layout:
            samples = _plain_samples(data, header, first, frames)
        # miniaudio passes over a damaged frame of a FLAC, which shows only at the file's end.
        elif header.format == "MP3" or (header.format == "FLAC" and frames == header.frames):
            with closing(_blocks(data, header, max(frames, 1))) as blocks:
                for left in range(first, 0, -_LEAST_BLOCK):  # An MP3 has no exact way to seek.
                    with suppress(StopIteration):
                        blocks.send(min(left, _LEAST_BLOCK))
                samples = np.frombuffer(next(blocks, b""), np.float32)
        else:
            with _opened(data, path) as file:
                if first:
                    landing = _ogg_landing(data, header, first) if header.format == "OGG" else first
                    file.seek(landing)
                    file.read(first - landing, "float32")
                # If the log has no room to report a hole, that shows only at the file's end.
                blind = header.format == "OGG" and len(file.extra_info.encode()) > _FULL_LOG
                rest = min(header.frames - first, MAX_SAMPLES // header.channels)
                wanted = rest if blind else frames
                read = file.read(wanted, "float32")
                samples = read[:frames].reshape(-1)
                if "reports a hole" in file.extra_info or (blind and len(read) < wanted):
                    raise damaged("sound", "a page of it is missing")
    channels = samples.reshape(-1, header.channels).T
    if (found := channels.shape[1]) < frames - _MP3_SLACK * (header.format == "MP3"):
        raise damaged(
            "sound", f"{first + found:,} of its {header.frames:,} samples could be decoded"
        )
    mono: Samples = sum(channels[1:], channels[0])
    return mono if header.channels == 1 else mono / np.float32(header.channels)


def check_samples(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise undecodable(
            f"the sound has {samples:,} samples, and the limit is {MAX_SAMPLES:,}",
            "split the file, set max_seconds",
        )


def _plain_wav(data: bytes) -> Header | None:
    """The header of a WAV file that ends with its samples, if those are plain numbers. To open a
    file, libsndfile takes longer than to convert seconds of sound."""
    if not (found := _WAV_FORMAT.match(data)):
        return None
    tag, channels, rate, _, frame_bytes, bits = struct.unpack("<HHiIHH", found[1])
    stated, size, *_ = stated_size(data, len(data)) or (0, 0)
    is_plain = (tag, bits) in _PLAIN_SAMPLES and 0 < frame_bytes == channels * bits // 8
    if not (is_plain and rate > 0 and 0 < stated == size and size % frame_bytes == 0):
        return None
    return Header("WAV", size // frame_bytes, rate, channels, (len(data) - size, (tag, bits)))


def _plain_samples(data: bytes, header: Header, first: int, frames: int) -> Samples:
    """The same numbers as libsndfile gives."""
    assert header.layout
    start, kind = header.layout
    dtype, scale = _PLAIN_SAMPLES[kind]
    stored = np.frombuffer(data, dtype, offset=start)
    part = stored[first * header.channels : (first + frames) * header.channels]
    return np.multiply(part, np.float32(scale), dtype=np.float32)  # type: ignore[no-any-return]


def _after_tags(data: bytes) -> int:
    start = 0
    while data.startswith(b"ID3", start):  # a tag, whose size has seven bits to a byte
        size = data[start + 6 : start + 10]
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(size)))
    return start


def _compressed_format(data: bytes) -> str | None:
    if data.startswith(b"fLaC", start := _after_tags(data)):
        return "FLAC"
    tagged = start and not data.startswith((b"RIFF", b"FORM", _OGG_PAGE), start)
    return "MP3" if tagged or re.match(rb"\0*\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]", data) else None


def _compressed_header(data: bytes, format: str) -> Header:
    import miniaudio

    info = (miniaudio.flac_get_info if format == "FLAC" else miniaudio.mp3_get_info)(data)
    header = Header(format, info.num_frames, info.sample_rate, info.nchannels)
    if header.frames:
        return header
    samples = 0  # it was written to a pipe, so only decoding tells its length
    with closing(_blocks(data, header, 1 << 16)) as blocks:
        for block in blocks:
            samples += len(block)
            check_samples(samples)
    return header._replace(frames=samples // header.channels)


def _blocks(data: bytes, header: Header, frames: int) -> Any:
    import miniaudio

    floats = miniaudio.SampleFormat.FLOAT32
    return miniaudio.stream_memory(data, floats, header.channels, header.rate, frames)


@contextmanager
def _opened(data: bytes, path: str | None) -> Iterator[Any]:
    """From a descriptor, since libsndfile would take the GIL for each read of a `BytesIO`."""
    import soundfile

    if path:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    else:
        with open(shared_file(), "r+b") as copy:
            copy.write(data)
            copy.truncate()
            copy.seek(0)
            descriptor = os.dup(copy.fileno())
    try:  # libsndfile closes the descriptor, even if it fails
        with soundfile.SoundFile(descriptor) as file:
            yield file
    except soundfile.LibsndfileError as error:
        if error.code != 1:
            raise damaged("sound", error.error_string) from error
        raise undecodable(
            f"the file, which begins with {data[:16]!r}, is not WAV, FLAC, Ogg, MP3 or another "
            "format that libsndfile reads",
            "convert it",
        ) from None


def _ogg_landing(data: bytes, header: Header, first: int) -> int:
    """Where to seek, to decode from there up to `first`. libsndfile lands at a wrong place in the
    last page of Vorbis, and Opus needs some time to settle."""
    last = data.rfind(_OGG_PAGE)
    pages = last, max(data.rfind(_OGG_PAGE, 0, last), 0)
    end, before = (int.from_bytes(data[at + 6 : at + 14], "little", signed=True) for at in pages)
    return max(min(first, header.frames - (end - before)) - header.rate // 2, 0)


def _check_ogg(data: bytes) -> None:
    if data.find(_OGG_FIRST_PAGE, 1) > 0:  # libsndfile would read only the first
        raise undecodable("the Ogg file holds several streams", "encode it again as one")
    page = data[data.rfind(_OGG_PAGE) :]
    body = 27 + sum(page[26:27])  # after the fixed header, and a table of the packets' sizes
    if len(page) < body + sum(page[27:body]) or not page[5] & _OGG_END_FLAG:
        raise damaged("sound", "its last page is missing")

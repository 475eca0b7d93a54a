"""`Audio`: decodes, mixes down, resamples and cuts."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from shardloader.arguments import is_finite, whole_number
from shardloader.collate.decoders.base import (
    Decoder,
    PendingRow,
    RowFile,
    for_each,
    undecodable,
    whole_file,
)
from shardloader.collate.decoders.crops import starts_of
from shardloader.collate.decoders.flac_parts import flac_part
from shardloader.collate.decoders.local_files import read_whole
from shardloader.collate.decoders.sound_files import (
    HEAD_BYTES,
    Header,
    Samples,
    check_samples,
    mended,
    read_header,
    read_mono,
    seeks_in_place,
    stated_header,
)
from shardloader.collate.decoders.stated_size import finished, unfinished
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, FieldType, RaggedColumn, offsets_of
from shardloader.errors import ConfigError, RefusedError

# How far around a cut a file is decoded, in samples of the lower rate, so that the resampler's
# filter does not see an end there.
_FILTER_REACH = 512
# The seconds by which a part may pass its file's end, since tables round their times.
_OVERSHOOT = 0.1


@dataclass(frozen=True, repr=False)
class Audio(Decoder):
    """A field of sound files, decoded to mono `float32`, as a value in the `fields` of `sl.load`.

    Rows are padded with zeros, and `<field>_length` has their numbers of samples. A recipe can go
    `by` the field, and then reads every file's header once. It needs the `audio` extra.

    Args:
        stored_name: The field of bytes, or the Hugging Face `Audio` column, to read; by default
            the one of the same name.
        root: A folder or URL. With it, the stored field has the files' paths below it.
        rate: The samples a second to resample to. By default it is the `sampling_rate` of a
            Hugging Face column. Without either, all files must have the same rate.
        max_seconds: Keeps only so much of each row. `stats()` counts what is cut.
        start: The stored field with the second at which each row's part of its file begins.
        seconds: The stored field with that part's duration. Without it, the part runs to the end.
        crop: Where the `max_seconds` lie: at the start, at the `"center"` or at `"random"`.

    Raises:
        ConfigError: An argument cannot work.

    Example:
        >>> fields = {"audio": sl.Audio("flac", rate=16_000), "text": "txt"}
        >>> loader = sl.load("speech", sl.Budget(200 * 16_000, by="audio"), fields=fields)
        >>> part = sl.Audio("path", root="recordings", start="offset", seconds="duration")
    """

    _: KW_ONLY
    rate: int | None = None
    max_seconds: float | None = None
    start: str | None = None
    seconds: str | None = None
    crop: Literal["center", "random"] | None = None

    _extra = "audio"
    _libraries = ("soundfile", "miniaudio", "soxr")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate is not None:
            object.__setattr__(self, "rate", whole_number(self.rate, "rate"))
        if (seconds := self.max_seconds) is not None:
            if not (is_finite(seconds) and seconds > 0):
                raise ConfigError(f"max_seconds must be a number above 0, not {seconds!r}")
            object.__setattr__(self, "max_seconds", float(seconds))
        for name in ("start", "seconds"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ConfigError(
                    f"{name} is the name of a stored field, not {value!r:.80}; for one duration "
                    "in all rows, give max_seconds"
                )
        if self.crop not in ("center", "random", None):
            raise ConfigError(f'crop must be "center", "random" or None, not {self.crop!r}')
        if self.crop and seconds is None:
            raise ConfigError(f"crop={self.crop!r} needs the duration of the crop, as max_seconds")

    @property
    def _type(self) -> FieldType:
        return FieldType("ragged", np.dtype(np.float32))

    @property
    def _compares_rows(self) -> bool:
        return self.rate is None

    @property
    def _has_lengths(self) -> bool:
        return True

    @property
    def _number_names(self) -> list[str]:
        return [name for name in (self.start, self.seconds) if name is not None]

    def _rate_for(self, stored: int) -> int:
        """The rate of a file's row. Each loader has its own copy of the field, which without
        `rate` remembers that of the first file."""
        if self.rate:
            return self.rate
        if (first := vars(self).setdefault("_first_rate", stored)) != stored:
            raise RefusedError(
                f"the sound has {stored:,} samples a second, and another has {first:,}; resample "
                f"all to one rate, as in sl.Audio(..., rate={min(first, stored)})"
            )
        return stored

    def _kept_samples(self, header: Header, row: PendingRow) -> tuple[int, int, int]:
        """At the new rate: where the row's part of its file begins, how many of its samples are
        kept, and how many it has."""
        rate = self._rate_for(header.rate)
        first, count = 0, (2 * header.frames * rate + header.rate) // (2 * header.rate)
        if self._number_names:
            start, seconds = _seconds(row, self.start) or 0, _seconds(row, self.seconds)
            duration = header.frames / header.rate
            if start >= duration or start + (seconds or 0) > duration + _OVERSHOOT:
                end = "" if seconds is None else f" to {start + seconds:g}"
                raise undecodable(
                    f"the part from {start:g}{end} seconds passes the end of the sound, which has "
                    f"{duration:g}",
                    f"correct {' and '.join(map(repr, self._number_names))}, which are in seconds",
                )
            count -= (first := round(start * rate))
            count = count if seconds is None else min(count, round(seconds * rate))
        kept = count if self.max_seconds is None else min(count, round(self.max_seconds * rate))
        check_samples(kept)
        return first, kept, count

    def _measure(self, rows: list[PendingRow]) -> None:
        headers: dict[str | None, Header] = {}  # many rows may be parts of one file

        def length(row: PendingRow) -> None:
            file = row.file
            if not (header := headers.get(file.local_path)):
                header = _planned_header(file)
                headers.update({file.local_path: header} if file.local_path else {})
            row.value = self._kept_samples(header, row)[1]

        for_each(rows, length, together=True)

    def _column(self, name: str, rows: list[PendingRow], pool: Pool | None) -> Column:
        if not (seeks := bool(self._number_names or self.crop)):
            read_whole(rows)
        for_each(rows, self._decode, together=seeks)
        values = [np.empty(0, np.float32) if row.error else row.value for row in rows]
        return RaggedColumn(np.concatenate(values), offsets_of(list(map(len, values))))

    def _decode(self, row: PendingRow) -> None:
        import soxr

        sound = _Sound(row.file, row.value)
        stored, rate = sound.header.rate, self._rate_for(sound.header.rate)
        first, kept, count = self._kept_samples(sound.header, row)
        if self.crop:
            first += starts_of([count - kept], row.seed if self.crop == "random" else None)[0]
        if rate == stored:
            row.value = sound.mono(first, kept)
        else:
            # Decoding begins at a sample that both rates have, as it does for the whole file.
            period, reach = rate // math.gcd(rate, stored), _FILTER_REACH * max(rate // stored, 1)
            lead = max(first - reach, 0) // period * period
            begin = lead * stored // rate
            end = (first + kept + _FILTER_REACH) * stored // rate + _FILTER_REACH
            samples = sound.mono(begin, min(end, sound.header.frames) - begin)
            row.value = soxr.resample(samples, stored, rate)[first - lead :][:kept]
        row.cut = count - kept


class _Sound:
    """Reads as little of a sound file as its format and place allow. Making one reads and checks
    the `header`. `data` is the whole file, if that has been read."""

    def __init__(self, file: RowFile, data: bytes | None) -> None:
        self._file, self._path, self._is_whole = file, None, False
        self._data = head = b"" if data else file.read(0, HEAD_BYTES)
        if head.startswith(b"fLaC") and (header := stated_header(head)):
            self.header = header
        elif file.local_path and seeks_in_place(head) and not _is_unfinished(file, head):
            self._path = file.local_path
            self.header = read_header(head, self._path)
        else:
            self._read_whole(data)

    def mono(self, first: int, count: int) -> Samples:
        """The mean of the channels of `count` frames, from `first` on."""
        if not (self._is_whole or self._path):
            if (part := flac_part(self._file, self._data, self.header, first, count)) is not None:
                return part
            self._read_whole(None)
        return read_mono(self._data, self.header, count, first, self._path)

    def _read_whole(self, data: bytes | None) -> None:
        self._data, self._is_whole = mended(data or whole_file(self._file)), True
        self.header = read_header(self._data)


def _planned_header(file: RowFile) -> Header:
    """An MP3 is not mended here. That could only shorten it by two of its frames, and would change
    the batches that stored checkpoints refer to."""
    header = stated_header(head := file.read(0, HEAD_BYTES))
    costs_request = file.remote and file.listed is None  # to learn the file's size
    if header and (header.format == "FLAC" or costs_request or not _is_unfinished(file, head)):
        return header
    return read_header(finished(whole_file(file)))


def _is_unfinished(file: RowFile, head: bytes) -> bool:
    return bool(unfinished(head, file.listed or file.size(), file.read))


def _seconds(row: PendingRow, name: str | None) -> float | None:
    if name is None:
        return None
    value: Any = (row.numbers or {})[name]
    if not (is_finite(value) and value >= 0):
        raise undecodable(f"its {name!r} is {value}, and not 0 seconds or more", "correct that")
    return float(value)

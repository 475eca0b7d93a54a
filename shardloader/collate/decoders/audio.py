"""`Audio`: decodes, mixes down, resamples and cuts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import is_finite, whole_number
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.sound_files import (
    Header,
    check_samples,
    mended,
    read_header,
    read_mono,
)
from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError, RefusedError

# How far past a cut a file is decoded, in samples of the lower rate, so that the resampler's filter
# does not see an end there.
_FILTER_REACH = 512


@dataclass(frozen=True)
class Audio(Decoder):
    """A field of sound files, decoded to mono `float32`, as a value in the `fields` of `sl.load`.

    Rows are padded with zeros, and `<field>_length` has their numbers of samples. A recipe can go
    `by` the field, and then reads every file's header once. It needs the `audio` extra.

    Args:
        stored_name: The field of bytes, or the Hugging Face `Audio` column, to read; by default
            the one of the same name.
        rate: The samples a second to resample to. By default it is the `sampling_rate` of a
            Hugging Face column. Without either, all files must have the same rate.
        max_seconds: Keeps only so much of each file's start. `stats()` counts what is cut.

    Raises:
        ConfigError: An argument cannot work.

    Example:
        >>> fields = {"audio": sl.Audio("flac", rate=16_000), "text": "txt"}
        >>> loader = sl.load("speech", sl.Budget(200 * 16_000, by="audio"), fields=fields)
    """

    _: KW_ONLY
    rate: int | None = None
    max_seconds: float | None = None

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

    @property
    def _type(self) -> FieldType:
        return FieldType("ragged", np.dtype(np.float32))

    @property
    def _compares_rows(self) -> bool:
        return self.rate is None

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

    def _samples(self, header: Header) -> tuple[int, int]:
        """How many are kept, and how many the whole file has at the new rate."""
        rate = self._rate_for(header.rate)
        whole = (2 * header.frames * rate + header.rate) // (2 * header.rate)
        kept = whole if self.max_seconds is None else min(whole, round(self.max_seconds * rate))
        check_samples(kept)
        return kept, whole

    def _decode(self, data: bytes, seed: int, out: NDArray[Any]) -> tuple[NDArray[Any], int]:
        import soxr

        header = read_header(data := mended(data))
        (kept, whole), rate = self._samples(header), self._rate_for(header.rate)
        if rate == header.rate:
            return read_mono(data, header, kept), whole - kept
        frames = min(header.frames, (kept + _FILTER_REACH) * header.rate // rate + _FILTER_REACH)
        samples = soxr.resample(read_mono(data, header, frames), header.rate, rate)
        return samples[:kept], whole - kept

"""Long 1-D runs of tokens: an .npy file, or raw items after a header of known size."""

import os
import re
import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.formats import megatron
from shardloader.formats.numpy.stored_array import MAGIC, StoredArray
from shardloader.formats.shards import check_range, opened
from shardloader.formats.storage.content import Content
from shardloader.formats.storage.file_systems import is_url
from shardloader.wording import option

TOKEN_SUFFIXES = (".bin", ".npy")
"""For `list_shards`."""

# By the first two numbers of the header, which are followed by the number of tokens.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = 1024
_OTHER_STARTS = {
    megatron.MAGIC: "a Megatron index",
    b"PK\x03\x04": "a zip archive, such as .npz or .pt",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x28\xb5\x2f\xfd": "compressed",
    b"\xfd7zXZ\0": "compressed",
    b"version https://git-lfs": "a Git LFS pointer",
}
# These have no first bytes that tokens could not have too.
_OTHER_NAMES = re.compile(r"\.(idx|index|metadata|gz|bz2|lz4|tar|pkl|safetensors|arrows?)$")
_TEXT_NAMES = re.compile(r"\.(jsonl?|csv|tsv|txt|md|ya?ml)$")


def describe_tokens(
    path: str, dtype: DTypeLike | None, header_bytes: int
) -> tuple[int, np.dtype[Any], int]:
    """The number of tokens, their dtype in native byte order, and the file's size."""
    with opened(path, headers_only=True) as content:
        _, count, stored = token_layout(path, content, dtype, header_bytes)
        check_megatron_index(path, stored)
        return count, stored.newbyteorder("="), content.size


def read_tokens(
    path: str, start: int, stop: int, dtype: DTypeLike | None, header_bytes: int
) -> NDArray[Any]:
    """Tokens `start` to `stop`: mapped, unless their bytes must be swapped."""
    with opened(path) as content:
        offset, count, stored = token_layout(path, content, dtype, header_bytes)
        check_range(start, stop, count)
        tokens = content.keep(view_tokens(content, offset, start, stop, stored))
        return tokens.astype(stored.newbyteorder("="), copy=False)


def view_tokens(
    content: Content, offset: int, start: int, stop: int, dtype: np.dtype[Any]
) -> NDArray[Any]:
    size = dtype.itemsize
    return content.view(offset + start * size, (stop - start) * size, "the tokens").view(dtype)


def token_layout(
    path: str, content: Content, dtype: DTypeLike | None, header_bytes: int
) -> tuple[int, int, np.dtype[Any]]:
    """Where the tokens begin, how many there are, and their dtype as stored."""
    given = None if dtype is None else np.dtype(dtype)
    start = content.head(32)
    # OLMo calls its raw token files .npy. One that is cut inside the magic string is not raw.
    if start.startswith(MAGIC) or (
        path.endswith(".npy") and (given is None or MAGIC.startswith(start))
    ):
        if start and not start.startswith(MAGIC[: len(start)]):
            raise ConfigError(
                "it has no .npy header; for raw tokens, give a dtype such as "
                + option('"uint16"', "--dtype uint16")
            )
        stored, shape, _, offset = StoredArray(content).header
        if len(shape) != 1 or stored.kind not in "biuf":
            raise DataError(
                f"tokens must be a 1-D array of numbers, and it holds {stored} of shape {shape}; "
                "load an array of rows without sl.Tokens or sl.Documents"
            )
        if given is not None and given.newbyteorder("=") != stored.newbyteorder("="):
            raise ConfigError(
                f"it holds {stored}, not {given}; leave dtype out for .npy files, "
                "and cast with sl.Field(dtype=...)"
            )
        if header_bytes:
            raise ConfigError("an .npy file knows the size of its header; leave header_bytes out")
        return offset, shape[0], stored
    _refuse_other_files(path, start, given)
    if known := _llm_c_dtype(start):
        stored, (count,) = np.dtype(known), struct.unpack_from("<I", start, 8)
        _check_dtype("its llm.c header", stored, stored if given is None else given)
        content.require(_LLM_C_HEADER_BYTES, count * stored.itemsize, "the tokens")
        given = stored if given is None else given
        header_bytes = max(header_bytes, _LLM_C_HEADER_BYTES)
    if given is None or given.kind not in "biuf":
        raise ConfigError(
            "a raw token file needs a numeric dtype, such as "
            + option('dtype="uint16"', "--dtype uint16")
        )
    content.require(0, header_bytes, "the header")
    count, rest = divmod(content.size - header_bytes, given.itemsize)
    if rest:
        raise DataError(
            f"its {content.size - header_bytes:,} bytes are not a whole number of {given} "
            "tokens; check dtype and header_bytes, or copy the file again"
        )
    return header_bytes, count, given


def has_llm_c_header(path: str) -> bool:
    with opened(path, headers_only=True) as content:
        return _llm_c_dtype(content.head(32)) is not None


def _llm_c_dtype(start: bytes) -> str | None:
    return _LLM_C_DTYPES.get(struct.unpack_from("<ii", start)) if len(start) >= 12 else None


def _refuse_other_files(path: str, start: bytes, dtype: np.dtype[Any] | None) -> None:
    name = path.partition("?" if is_url(path) else "\0")[0].lower()
    what = next((what for magic, what in _OTHER_STARTS.items() if start.startswith(magic)), None)
    as_bytes = dtype is not None and dtype.itemsize == 1  # Any text is a run of byte tokens.
    if not what and (
        found := _OTHER_NAMES.search(name) or (not as_bytes and _TEXT_NAMES.search(name))
    ):
        what = f"a {found[0]} file"
    if what:
        raise DataError(
            f"it is {what}, not a run of tokens; give only 1-D .npy files or raw ones, "
            'with a glob such as "*.bin"'
        )


def check_megatron_index(path: str, dtype: np.dtype[Any]) -> None:
    index = path.removesuffix(".bin") + ".idx"
    if path.endswith(".bin") and os.path.isfile(index):
        with open(index, "rb") as file:
            start = file.read(18)
        if start.startswith(megatron.MAGIC) and start[-1] in megatron.DTYPES:
            _check_dtype(os.path.basename(index), np.dtype(megatron.DTYPES[start[-1]]), dtype)


def _check_dtype(witness: str, stored: np.dtype[Any], given: np.dtype[Any]) -> None:
    # Tokens are small enough to read the same with a sign or without.
    if stored.str.replace("i", "u") != given.str.replace("i", "u"):
        raise ConfigError(
            f'{witness} says that it holds {stored}, not {given}; pass dtype="{stored}"'
        )

"""A faster way to the same ids, for the byte-level tokenizers of the GPT family.

Most of a tokenizer's time goes to words that it has met before. These tokenizers never let a token
span the end of a word and the space after it, nor go on past a single line end. So texts can be cut
into pieces there, and each distinct piece is tokenized once.

On the data of the `chat` benchmark, this about halves the CPU time of a whole run.
"""

import re
from typing import Any
from unicodedata import is_normalized

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import Ints, RaggedColumn, offsets_of
from shardloader.prep.encode.chat.turns import Spans
from shardloader.prep.encode.tokenizers import Pretrained

_PIECES_A_CALL = 256  # the library's cost for each text is that of several words
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# In each of these, a match holds a space only at its start or among other white space, and after a
# line end only white space or slashes.
_KNOWN_PATTERNS = {
    rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{_SPACES}"
    for digits in ("", "{1,3}")
    for words, slash in [
        (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+", ""),  # GPT-4, Llama 3 and Qwen; then GPT-4o
        (f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?", "/"),
    ]
}


def can_cut(settings: dict[str, Any]) -> bool:
    """Whether a tokenizer.json gives the same ids for a text as for its pieces."""
    first = settings["pre_tokenizer"] or {"type": None}
    steps = first.get("pretokenizers", [first])
    return bool(
        settings["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and settings["model"]["type"] == "BPE"
        and not settings["model"].get("dropout")
        and [step["type"] for step in steps].count("ByteLevel") == 1
        and any(map(_splits_words, steps))
        and all(_splits_words(step) or _adds_nothing(step) for step in steps)
        and not any(
            token["lstrip"]
            or token["rstrip"]
            or token["single_word"]
            or re.search(r"\S |\n\S", token["content"])
            for token in settings["added_tokens"]
        )
    )


def _adds_nothing(step: dict[str, Any]) -> bool:
    return step["type"] == "Digits" or (
        step["type"] == "ByteLevel" and not step["add_prefix_space"]
    )


def _splits_words(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        keeps_matches = (step["behavior"], step["invert"]) in {
            ("Isolated", False),
            ("Removed", True),
        }
        return keeps_matches and step["pattern"].get("Regex") in _KNOWN_PATTERNS
    return bool(step["type"] == "ByteLevel" and _adds_nothing(step) and step["use_regex"])


class PieceTokenizer:
    def __init__(self, tokenizer: Pretrained, settings: dict[str, Any]) -> None:
        self._tokenizer, self._composes = tokenizer, settings["normalizer"] == {"type": "NFC"}
        # Such a vocabulary spells each byte as one character.
        sizes = {id: len(token) for token, id in settings["model"]["vocab"].items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in settings["added_tokens"]}
        self._token_bytes = np.zeros(max(sizes) + 1, np.int64)
        self._token_bytes[list(sizes)] = list(sizes.values())

    def encode(self, texts: list[str]) -> RaggedColumn | None:
        """The ids of texts that are not empty. None if the tokens do not spell their bytes."""
        if self._composes and not all(is_normalized("NFC", text) for text in texts):
            return None
        data, bounds = _buffers(pa.array(texts, pa.large_string()))
        is_cut = _safe_cuts(data)
        is_cut[bounds] = True
        cuts = np.flatnonzero(is_cut)
        pieces = _strings(data, cuts).dictionary_encode()
        if (distinct := self._encode_pieces(pieces.dictionary)) is None:
            return None
        ids = distinct.take(pieces.indices)
        return RaggedColumn(
            ids.flatten().to_numpy(), ids.offsets.to_numpy()[cuts.searchsorted(bounds)]
        )

    def token_spans(self, ids: RaggedColumn, texts: list[str], spans: list[Spans]) -> Spans:
        """For each span of a text's characters, the tokens that overlap it, as places in `ids`."""
        bounds = offsets_of(self._token_bytes[ids.values])
        bases = offsets_of(list(map(len, texts))).tolist()
        places = [
            (base + a, base + b) for base, own in zip(bases, spans, strict=False) for a, b in own
        ]
        data = np.frombuffer("".join(texts).encode(), np.uint8)
        extra = np.flatnonzero((data & 0xC0) == 0x80)  # the bytes of a character after its first
        characters = np.array(places, np.int64).reshape(-1, 2).T
        starts, stops = characters + (extra - np.arange(len(extra))).searchsorted(
            characters, "right"
        )
        firsts, lasts = bounds.searchsorted(starts, "right") - 1, bounds.searchsorted(stops)
        return list(zip(firsts.tolist(), lasts.tolist(), strict=True))

    def _encode_pieces(self, pieces: pa.Array) -> pa.Array | None:
        """A list of ids for each. Pieces that can be cut apart again are tokenized as one text."""
        data, bounds = _buffers(pieces)
        is_apart = ~_safe_cuts(data)[bounds]
        is_apart[::_PIECES_A_CALL] = True
        ids = self._tokenizer.encode(_strings(data, bounds[is_apart]), specials=False).values
        token_bounds = offsets_of(self._token_bytes[ids])
        firsts = token_bounds.searchsorted(bounds)
        if token_bounds[-1] != len(data) or not np.array_equal(token_bounds[firsts], bounds):
            return None
        return pa.LargeListArray.from_arrays(firsts, ids)


def _safe_cuts(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For each place in the bytes, their end included, whether no token can span it."""
    # Only ASCII, since one byte does not tell whether another character is white space.
    visible = (data > ord(" ")) & (data <= ord("~"))
    found = np.zeros(len(data) + 1, bool)
    found[1:-1] = visible[:-1] & (data[1:] == ord(" "))
    found[2:-1] |= visible[:-2] & (data[1:-1] == ord("\n")) & visible[2:] & (data[2:] != ord("/"))
    return found


def _buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    _, ends, data = texts.buffers()
    bounds = np.frombuffer(ends, np.int64, len(texts) + 1)
    return np.frombuffer(data, np.uint8, bounds[-1]), bounds


def _strings(data: NDArray[np.uint8], bounds: Ints) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)

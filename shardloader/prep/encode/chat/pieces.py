"""A faster way to the same ids, for the byte-level tokenizers of the GPT family.

Most of a tokenizer's time goes to words that it has met before. These tokenizers never let a token
span the end of a word and the space after it, nor go on past a single line end. So texts can be cut
into pieces there, and each distinct piece is tokenized once.

On the data of the `chat` benchmark, this saves about 40% of the CPU time of a whole run.
"""

import re
from collections.abc import Callable
from typing import Any
from unicodedata import is_normalized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardloader.columns.column import Ints, RaggedColumn, offsets_of
from shardloader.prep.encode.chat.turns import Spans
from shardloader.prep.encode.tokenizers import Pretrained
from shardloader.prep.read.chunk import string_buffers, strings

PIECES_A_CALL = 256  # the library's cost for each text is that of several words
_KNOWN_PIECES, _KNOWN_BYTES = 50_000, 2 << 20  # each chunk pays for looking through them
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


class KnownPieces:
    """The ids of the first pieces that a run meets, among which are the commonest words."""

    def __init__(self, encode: Callable[[pa.Array], pa.Array | None]) -> None:
        self._encode = encode
        # Threads replace the pair as a whole, and it does no harm if one undoes another's update.
        self._known = pa.array([], pa.large_string()), pa.array([], pa.large_list(pa.int32()))

    def ids_of(self, pieces: pa.Array) -> pa.Array | None:
        """A list of ids for each of these distinct pieces. None if `encode` gives that."""
        texts, ids = self._known
        places = pc.index_in(pieces, texts).fill_null(-1).to_numpy().astype(np.int64)
        if len(new := pieces.filter(places < 0)):
            if (found := self._encode(new)) is None:
                return None
            places[places < 0] = len(texts) + np.arange(len(new))
            ids = pa.concat_arrays([ids, found])
            if len(texts) < _KNOWN_PIECES and texts.nbytes < _KNOWN_BYTES:
                self._known = pa.concat_arrays([texts, new]), ids
        return ids.take(places)


class PieceTokenizer:
    def __init__(self, tokenizer: Pretrained, settings: dict[str, Any]) -> None:
        self._tokenizer, self._composes = tokenizer, settings["normalizer"] == {"type": "NFC"}
        self._known = KnownPieces(self._encode_pieces)
        # Such a vocabulary spells each byte as one character.
        sizes = {id: len(token) for token, id in settings["model"]["vocab"].items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in settings["added_tokens"]}
        self._token_bytes = np.zeros(max(sizes) + 1, np.int64)
        self._token_bytes[list(sizes)] = list(sizes.values())

    def tokenize(self, texts: pa.Array, spans: list[Spans]) -> tuple[RaggedColumn, Spans] | None:
        """The ids, and for each span of a text's characters, the places of those that overlap it.

        None if the tokens do not spell the bytes of the texts.
        """
        if (ids := self._encode(texts)) is None:
            return None
        bounds = offsets_of(self._token_bytes[ids.values])
        starts, stops = byte_spans(texts, spans)
        firsts, lasts = bounds.searchsorted(starts, "right") - 1, bounds.searchsorted(stops)
        return ids, list(zip(firsts.tolist(), lasts.tolist(), strict=True))

    def _encode(self, texts: pa.Array) -> RaggedColumn | None:
        if self._composes and not all(is_normalized("NFC", text) for text in texts.to_pylist()):
            return None
        data, bounds = string_buffers(texts)
        is_cut = _safe_cuts(data)
        is_cut[bounds] = True
        cuts = np.flatnonzero(is_cut)
        pieces = strings(data, cuts).dictionary_encode()
        if (distinct := self._known.ids_of(pieces.dictionary)) is None:
            return None
        ids = distinct.take(pieces.indices)
        return RaggedColumn(
            ids.flatten().to_numpy(), ids.offsets.to_numpy()[cuts.searchsorted(bounds)]
        )

    def _encode_pieces(self, pieces: pa.Array) -> pa.Array | None:
        """A list of ids for each. Pieces that can be cut apart again are tokenized as one text."""
        data, bounds = string_buffers(pieces)
        is_apart = ~_safe_cuts(data)[bounds]
        is_apart[::PIECES_A_CALL] = True
        ids = self._tokenizer.encode(strings(data, bounds[is_apart]), specials=False).values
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


def byte_spans(texts: pa.Array, spans: list[Spans]) -> tuple[Ints, Ints]:
    """The starts and stops of spans of each text's characters, among the bytes of all the texts."""
    bases = offsets_of(pc.utf8_length(texts).to_numpy()).tolist()
    places = [(base + a, base + b) for base, own in zip(bases, spans, strict=False) for a, b in own]
    extra = extra_bytes(string_buffers(texts)[0])
    characters = np.array(places, np.int64).reshape(-1, 2).T
    starts, stops = characters + (extra - np.arange(len(extra))).searchsorted(characters, "right")
    return starts, stops


def extra_bytes(data: NDArray[np.uint8]) -> Ints:
    """The places of the bytes that are not the first of a character."""
    return np.flatnonzero((data & 0xC0) == 0x80)

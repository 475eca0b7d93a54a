"""A faster way to the same ids, for tokenizers that come from SentencePiece.

These write a space as "▁" at the start of a token, and many treat a whole text as one word, which
is slow. No token spans the end of a word and the space after it, apart from a few that the
vocabulary shows. So texts can be cut into pieces there, and each distinct piece is tokenized once.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import Ints, RaggedColumn, offsets_of
from shardloader.prep.encode.chat.pieces import PIECES_A_CALL, KnownPieces, byte_spans, extra_bytes
from shardloader.prep.encode.chat.turns import Spans, any_of
from shardloader.prep.encode.tokenizers import Pretrained, token_span
from shardloader.prep.read.chunk import string_buffers, strings

_SPACE = "\u2581"
_VISIBLE = set(map(chr, range(ord("!"), ord("~") + 1)))
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_JOINS_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def can_cut_at_spaces(settings: dict[str, Any]) -> bool:
    """Whether a tokenizer.json gives the same ids for a text as for its pieces."""
    model = settings["model"]
    normalizers = _steps(settings["normalizer"], "normalizers")
    steps = _steps(settings["pre_tokenizer"], "pretokenizers")
    kinds = [step["type"] for step in steps]
    if model.get("dropout") or any(
        t["normalized"] for t in settings["added_tokens"] if normalizers
    ):
        return False
    if kinds == ["WhitespaceSplit", "Metaspace"] or (kinds == ["Metaspace"] and steps[0]["split"]):
        keeps_spaces = ("NFC", "NFKC", "Precompiled")
        return steps[-1]["replacement"] == _SPACE and all(
            step == _JOINS_SPACES or step["type"] in keeps_spaces for step in normalizers
        )
    if normalizers == [_MARKS_SPACES]:  # after which there is no space to split at
        marks = all(step.get("pattern") == {"String": " "} and not step["invert"] for step in steps)
    else:
        marks = not normalizers and kinds == ["Metaspace"] and steps[0]["replacement"] == _SPACE
    sees_words = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    is_plain = model["type"] == "BPE" and not any(map(model.get, sees_words))
    return marks and is_plain and _SPACE in model["vocab"]


def _steps(first: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(first.get(key, [first])) if first else []


class SpacedPieceTokenizer:
    def __init__(self, tokenizer: Pretrained, settings: dict[str, Any], template: str) -> None:
        """Texts are also cut before the added tokens that the text of the `template` has."""
        self._tokenizer, self._known = tokenizer, KnownPieces(self._encode_pieces)
        added, vocabulary = settings["added_tokens"], settings["model"]["vocab"]
        if not isinstance(vocabulary, dict):  # a Unigram model lists its tokens with their scores
            vocabulary = {token: id for id, (token, _) in enumerate(vocabulary)}
        tokens = [*vocabulary, *(token["content"] + " " * token["rstrip"] for token in added)]
        spanned = re.findall(f"([!-~])(?=[ {_SPACE}])", "\n".join(tokens))
        # Only ASCII, since one byte does not tell whether another character is white space.
        self._ends_word = _byte_set(_VISIBLE - set(spanned))
        self._is_plain = _byte_set(_VISIBLE - {token["content"][:1] for token in added})
        self._starts_word = np.zeros(
            max([*vocabulary.values(), *(t["id"] for t in added)]) + 1, bool
        )
        self._starts_word[[id for token, id in vocabulary.items() if token[:1] == _SPACE]] = True
        unsafe = {sign for token in added for sign in token["content"][1:]}
        unsafe |= {token["content"][:1] for token in added if token["lstrip"]}
        has_borders = any(token["single_word"] for token in added)
        used = [token["content"] for token in added if token["content"] in template]
        safe = [token for token in used if token.strip() and token[0] not in unsafe]
        self._markers = re.compile(any_of([] if has_borders else safe).pattern.encode())

    def tokenize(self, texts: pa.Array, spans: list[Spans]) -> tuple[RaggedColumn, Spans]:
        """The ids, and for each span of characters, the places of the ids that overlap it."""
        data, bounds = string_buffers(texts)
        spaces = np.flatnonzero(data[1:] == ord(" ")) + 1
        is_cut = np.zeros(len(data) + 1, bool)
        is_cut[spaces[self._ends_word[data[spaces - 1]]]] = True
        is_cut[[marker.start() for marker in self._markers.finditer(data.data)]] = True
        is_cut[bounds] = True
        cuts = np.flatnonzero(is_cut)
        coded = strings(data, cuts).dictionary_encode()
        distinct: pa.Array = self._known.ids_of(coded.dictionary)
        ids = distinct.take(coded.indices)
        offsets, extra = ids.offsets.to_numpy(), extra_bytes(data)

        def tokens_at(places: Ints, side: int) -> list[int]:
            """Only the pieces in which a span starts or stops are tokenized with offsets."""
            own = cuts.searchsorted(places - side, "right") - 1
            within = places - extra.searchsorted(places) - cuts[own] + extra.searchsorted(cuts[own])
            asked = np.stack([coded.indices.to_numpy()[own], within])
            (pieces, characters), inverse = np.unique(asked, axis=1, return_inverse=True)
            encodings = self._tokenizer.encode_with_offsets(coded.dictionary.take(pieces))
            found = zip(encodings, characters.tolist(), strict=True)
            tokens = np.array([token_span(each, 0, at, at)[side] for each, at in found], np.int64)
            return list((offsets[own] + tokens[inverse.ravel()]).tolist())

        starts, stops = byte_spans(texts, spans)
        rows = RaggedColumn(ids.flatten().to_numpy(), offsets[cuts.searchsorted(bounds)])
        return rows, list(zip(tokens_at(starts, 0), tokens_at(stops, 1), strict=True))

    def _encode_pieces(self, pieces: pa.Array) -> pa.Array:
        """A list of ids for each. Plain words are tokenized many at a time, as one text."""
        data, bounds = string_buffers(pieces)
        others = np.diff(offsets_of(~self._is_plain[data])[bounds])
        is_word = (
            (others == 1) & (data[bounds[:-1]] == ord(" ")) & self._ends_word[data[bounds[1:] - 1]]
        )
        letters, ends = string_buffers(pieces.filter(is_word))
        joined = strings(letters, np.append(ends[:-1:PIECES_A_CALL], ends[-1]))
        words = self._tokenizer.encode(joined, specials=False).values
        firsts = np.flatnonzero(self._starts_word[words])
        if len(firsts) != len(ends) - 1:
            is_word[:], words, firsts = False, words[:0], firsts[:0]
        rest = self._tokenizer.encode(pieces.filter(~is_word), specials=False)
        offsets = np.append(firsts, len(words) + rest.offsets)
        ids = pa.LargeListArray.from_arrays(offsets, np.append(words, rest.values))
        return ids.take(np.argsort(np.argsort(~is_word, kind="stable")))


def _byte_set(signs: set[str]) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(map(ord, signs)))

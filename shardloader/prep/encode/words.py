"""The built-in word tokenizer: lower-case words and single punctuation marks."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Ints, RaggedColumn, offsets_of

RESERVED = ["<pad>", "<unk>"]
END = "<eos>"  # no text has this word, since punctuation is split off
DEFAULT_SIZE = 50_000
_TRACKED = 250_000  # distinct words that are counted at once, so that memory has a bound
# Chinese and Japanese are written without spaces, so each of their characters is a word.
_ALONE = r"([^\pL\pN\pM_]|[\p{Han}\p{Hiragana}\p{Katakana}]\pM*)"


def _without_empty(lists: pa.Array) -> tuple[pa.Array, Ints]:
    """The items of lists of strings, and each list's offsets, with empty strings left out."""
    items = lists.flatten()
    filled = pc.greater(pc.binary_length(items), 0)
    kept_before = offsets_of(filled.to_numpy(zero_copy_only=False))
    return items.filter(filled), kept_before[lists.offsets.to_numpy()]


def _split(texts: pa.Array) -> tuple[pa.Array, Ints, Ints, Ints]:
    """Cut texts at spaces into pieces, and each distinct piece into words.

    Returns the words and their offsets by distinct piece, then which distinct piece each piece is
    and the offsets of those by text. Pieces repeat a lot, so the slow steps see little data.
    """
    pieces, piece_offsets = _without_empty(pc.utf8_split_whitespace(texts))
    encoded = pieces.dictionary_encode()
    distinct = encoded.dictionary
    foreign = pc.invert(pc.string_is_ascii(distinct))
    composed = [unicodedata.normalize("NFC", p) for p in distinct.filter(foreign).to_pylist()]
    if composed:
        distinct = pc.replace_with_mask(distinct, foreign, pa.array(composed, distinct.type))
    spaced = pc.replace_substring_regex(pc.utf8_lower(distinct), _ALONE, r" \1 ")
    words, word_offsets = _without_empty(pc.ascii_split_whitespace(spaced))
    return words, word_offsets, encoded.indices.to_numpy(), piece_offsets


def count_words(texts: pa.Array) -> pa.Table:
    """Words and counts. A word may be listed more than once."""
    words, word_offsets, pieces, _ = _split(texts.drop_null())
    counts = np.bincount(pieces, minlength=len(word_offsets) - 1)
    return pa.table({"word": words, "count": np.repeat(counts, np.diff(word_offsets))})


class WordCounts:
    """The commonest words of a corpus of any size."""

    def __init__(self, vocab_size: int | None) -> None:
        self._size = (vocab_size or DEFAULT_SIZE) - len(RESERVED)
        self._tracked = max(_TRACKED, 4 * self._size)
        self._tables = [count_words(pa.array([], pa.large_string()))]
        self._pending = 0

    def add(self, counts: pa.Table) -> None:
        self._tables.append(counts)
        self._pending += counts.num_rows
        if self._pending > self._tracked:
            self._merge()

    def vocabulary(self, kept: list[str]) -> list[str]:
        """The reserved words, then the words in `kept`, then the commonest ones."""
        commonest = self._ranked(self._merge())["word"][: self._size].to_pylist()
        return list(dict.fromkeys(RESERVED + kept + commonest))[: len(RESERVED) + self._size]

    def _merge(self) -> pa.Table:
        grouped = pa.concat_tables(self._tables).group_by("word", use_threads=False)
        summed = grouped.aggregate([("count", "sum")])
        merged = pa.table({"word": summed["word"], "count": summed["count_sum"]})
        if merged.num_rows > self._tracked:
            merged = self._ranked(merged).slice(0, self._tracked)
        self._tables, self._pending = [merged], 0
        return merged

    @staticmethod
    def _ranked(counts: pa.Table) -> pa.Table:
        return counts.sort_by([("count", "descending"), ("word", "ascending")])


class Words:
    def __init__(self, vocabulary: list[str]) -> None:
        self.vocabulary = vocabulary
        self.size, self.opening, self.closing = len(vocabulary), 0, list[int]()
        self._known = pa.array(vocabulary, pa.large_string())

    def id_of(self, token: str) -> int | None:
        return self.vocabulary.index(token) if token in self.vocabulary else None

    def encode(self, texts: pa.Array) -> RaggedColumn:
        words, word_offsets, pieces, piece_offsets = _split(texts)
        ids = pc.index_in(words, self._known).fill_null(RESERVED.index("<unk>"))
        by_piece = pa.LargeListArray.from_arrays(word_offsets, ids).take(pieces)
        return RaggedColumn(
            by_piece.flatten().to_numpy(), by_piece.offsets.to_numpy()[piece_offsets]
        )

"""What the user asked for each field, merged with the settings of `--like`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from shardloader.errors import ConfigError
from shardloader.prep.read.chat_fields import TEMPLATE_FIELDS
from shardloader.prep.read.chunk import Chunk, listing
from shardloader.prep.saved import SavedSettings
from shardloader.prep.settings import EncodeSettings, ReadSettings, fold

T = TypeVar("T")


class PrepRequest:
    """The settings that apply to a run.

    Field names match in any letter case, so the mappings and sets are keyed by `fold(name)`.
    """

    def __init__(
        self,
        reading: ReadSettings,
        asked: EncodeSettings,
        like: SavedSettings | None,
        splits: bool,
        label: str | None,
    ) -> None:
        """`label` names a field of classes that comes with the input, as from its folders."""
        encoding = _joined(asked, like.encoding) if like else asked
        named = (*encoding.classes, *encoding.types, *encoding.tokenize, *encoding.masked)
        if label and label not in map(fold, named):
            encoding = replace(encoding, classes=(*encoding.classes, label))
        self.like, self.encoding = like, encoding
        _check_tokenizer(asked, encoding)
        if asked.split_by and not splits:
            raise ConfigError("--stratify and --group are for --split; add it, or leave them out")
        split_by = encoding.split_by if splits else ()
        self.split_by = list(map(fold, split_by))
        self.tokenize, self.masked = _by_key(encoding.tokenize), list(map(fold, encoding.masked))
        self.encoded = {*self.tokenize, *self.masked}
        types = encoding.types | ({encoding.chat: "text"} if encoding.chat else {})  # as JSON
        self.types = _by_key(types)
        self.classes, self.fill = set(map(fold, encoding.classes)), _by_key(encoding.fill)
        self.counts_words = bool(
            self.encoded
            and encoding.tokenizer in (None, "words")
            and not (like and like.vocabulary)
        )
        used = (*asked.tokenize, *asked.classes, *encoding.masked, *split_by)
        self._set_on = (*used, *asked.types, *asked.fill)
        self._named = (*reading.fields, *self._set_on)
        inherited = (*like.encoding.types, *encoding.tokenize, *encoding.classes) if like else ()
        self._spelling = {fold(name): name for name in (*self._named, *inherited)}
        optional = TEMPLATE_FIELDS if self.masked else ()
        self._chooses = bool(reading.fields)
        self.reading = replace(
            reading,
            fields=reading.fields and (*reading.fields, *used, *optional),
            chat_keys=frozenset({*self.masked, *optional}),
            as_text=tuple(name for name, kind in types.items() if kind == "text"),
            filled=tuple(encoding.fill),
        )
        self._like_order = list(map(fold, inherited))

    def spelled(self, name: str) -> str:
        """A file's name for a field, as the user or the earlier corpus wrote it."""
        return self._spelling.get(fold(name), name)

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Sort fields as `--fields` does, else as the earlier corpus did, else as they come."""
        order = [*map(fold, self.reading.fields), *self._like_order]
        return sorted(keys, key=lambda key: order.index(key) if key in order else len(order))

    def is_text(self, key: str) -> bool:
        """Whether CSV cells of this field are text whatever they look like."""
        return key in self.encoded or key in self.classes or self.types.get(key) == "text"

    def is_named(self, key: str) -> bool:
        """Whether the user or the earlier corpus asks for this field."""
        return key in self._spelling

    def unstored(self, chats: bool) -> set[str]:
        """The fields that are read only in case there are `chats`, for their template."""
        is_extra = self.masked and (chats or self._chooses)
        return {key for key in TEMPLATE_FIELDS if is_extra and not self.is_named(key)}

    def check_names(self, chunk: Chunk) -> None:
        """Raise if the user named a field that the first chunk does not have."""
        real = [fold(name) + "." for name in (*chunk.names, *chunk.columns)]
        for name in self._named:
            key = fold(name)
            # A field with a fill may first appear further on.
            if any(other.startswith(key + ".") for other in real) or (
                key in self.fill and not chunk.delimiter
            ):
                continue
            hint = "; if it is a table, pass --input-format" if chunk.names == ("text",) else ""
            raise ConfigError(
                f"{chunk.locate(0).rsplit(': ', 1)[0]}: there is no field {name!r}; the fields "
                f"are {listing(chunk.names)}{hint}"
            )

    def check_found(self, keys: Iterable[str]) -> None:
        found = list(keys)
        for name in self._named:
            # Only `--fields` may name a struct in place of its members.
            is_parent = any(key.startswith(fold(name) + ".") for key in found)
            matches = fold(name) in found or (is_parent and name not in self._set_on)
            if self.reading.wants(name) and not matches:
                raise ConfigError(f"there is no field {name!r}; the fields are {listing(found)}")


def _by_key(values: Mapping[str, T]) -> dict[str, T]:
    return {fold(name): value for name, value in values.items()}


def _check_tokenizer(asked: EncodeSettings, encoding: EncodeSettings) -> None:
    has_options = asked.tokenizer or asked.vocab_size or asked.keep_text or asked.eos is not None
    if has_options and not (encoding.tokenize or encoding.masked):
        raise ConfigError(
            "--tokenizer, --vocab-size, --eos and --keep-text do nothing alone; "
            "say which field to tokenize, as in --tokenize text:ids"
        )
    if asked.vocab_size and encoding.tokenizer not in (None, "words"):
        raise ConfigError("--vocab-size is only for --tokenizer words; leave it out")
    if asked.eos is not None and encoding.prompt and not (encoding.completion or encoding.tokenize):
        raise ConfigError("--eos would end each prompt before its answer; leave it out")


def _joined(asked: EncodeSettings, saved: EncodeSettings) -> EncodeSettings:
    if saved.tokenizer and (asked.vocab_size or asked.tokenizer not in (None, saved.tokenizer)):
        raise ConfigError(
            f"--like reuses the tokenizer {saved.tokenizer!r} and its vocabulary; "
            "leave out --tokenizer and --vocab-size"
        )
    # These go together, so one that is given replaces the whole of the earlier choice.
    texts = asked if asked.tokenize or asked.masked else saved
    splitting = asked if asked.split_by else saved
    return replace(
        texts,
        tokenizer=saved.tokenizer or asked.tokenizer,
        vocab_size=asked.vocab_size,
        keep_text=asked.keep_text or saved.keep_text,
        classes=asked.classes or saved.classes,
        max_length=asked.max_length or saved.max_length,
        types=saved.types | asked.types,
        fill=saved.fill | asked.fill,
        eos=saved.eos if asked.eos is None else asked.eos,
        stratify=splitting.stratify,
        group=splitting.group,
        transform=asked.transform,
    )

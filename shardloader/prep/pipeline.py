"""One run of `prepare`, from the inputs to a corpus in its place."""

import hashlib
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardloader.columns.column import FieldType, Ints
from shardloader.errors import ConfigError, DataError
from shardloader.formats.manifest import read_manifest
from shardloader.prep import saved
from shardloader.prep.advice import flag
from shardloader.prep.encode.classes import Labels
from shardloader.prep.encode.encoder import Encoder
from shardloader.prep.encode.fields import FieldPlan, is_number, plan_field
from shardloader.prep.encode.scan import InputScan
from shardloader.prep.encode.text_encoder import TextEncoder, load_text_encoder, word_encoder
from shardloader.prep.read.chat_fields import holds_messages
from shardloader.prep.read.chunk import TEXT, InputRows, listing
from shardloader.prep.read.csv.cells import CellTypes, number_counts
from shardloader.prep.read.inputs import list_inputs, open_inputs, stamp
from shardloader.prep.read.media import LABEL, find_media
from shardloader.prep.read.store import ChunkStore
from shardloader.prep.read.transform import find_transform, transform_into
from shardloader.prep.request import PrepRequest
from shardloader.prep.result import Prepared
from shardloader.prep.reuse import CorpusWatch, finished_record
from shardloader.prep.saved import RunRecord, SavedSettings
from shardloader.prep.settings import (
    EncodeSettings,
    ReadSettings,
    Transform,
    WriteSettings,
    check_count,
    fold,
    from_arguments,
)
from shardloader.prep.threads import Threads, progress_bar
from shardloader.prep.write.shuffle import shuffled
from shardloader.prep.write.splitter import Splitter, value_codes
from shardloader.prep.write.work_folder import WorkFolder
from shardloader.prep.write.writer import CorpusWriter
from shardloader.wording import counted

logger = logging.getLogger("shardloader")

_CELLS = {"csv", "tsv"}
_SLOW_TO_PARSE = {*_CELLS, "json", "jsonl"}  # The first pass stores their chunks for the second.


class Pipeline:
    """Scans the input to settle its types, then encodes and writes it in a second pass."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Checks the arguments of `prepare`, which are given by name."""
        for name in ("types", "fill", "split"):
            if not isinstance(arguments[name], Mapping | None):
                raise ConfigError(f"{name} must be a dict by name, not {arguments[name]!r}")
        out, like, transform = arguments["out"], arguments["like"], arguments["transform"]
        if "://" in os.fspath(out) or not os.fspath(out):
            raise ConfigError(f"--out must be a local folder, not {out!r}; upload it afterwards")
        inputs, self.out = arguments["inputs"], Path(os.path.expanduser(out))
        self.watch = CorpusWatch(self.out)
        self.overwrite, self.progress = arguments["overwrite"], arguments["progress"]
        reading = from_arguments(ReadSettings, arguments)
        self.transform: Transform | None = None
        self.dropped, described = 0, None
        if transform not in (None, False):
            self.transform, described = find_transform(transform)
        asked = from_arguments(EncodeSettings, {**arguments, "transform": described})
        self.layout = from_arguments(WriteSettings, arguments)
        earlier = None if like is None else saved.read_saved(Path(os.path.expanduser(like)))
        if earlier and earlier.encoding.transform and transform is None:
            raise ConfigError(  # a data folder must not choose what code runs
                f"--like {like}: it was made with the transform {earlier.encoding.transform!r}; "
                f"give that again with --transform, or pass {flag('transform', False)} if this "
                "input does not need it"
            )
        self.media = find_media(inputs, reading.input_format, self.out)  # replaces `inputs`
        label = LABEL if self.media and self.media.classes else None
        self.request = PrepRequest(reading, asked, earlier, bool(self.layout.split), label)
        check_count("--workers", arguments["workers"], 1)
        self.threads = Threads(arguments["workers"])
        self.groups = [] if self.media else list_inputs(inputs)
        self.names = [name for group in self.groups for name in group.values()]
        self.splits = list(self.layout.split) or [""]
        # For "words", the first pass sets it. Whether prompts are messages is not known yet.
        self.text_encoder = load_text_encoder(self.request, bool(self.request.encoding.chat))
        self.stamps = [name if "://" in name else stamp(name) for name in self.names]
        self.media_stamp = self.media.identity() if self.media else ""
        # A transform may have been edited since an earlier run, and so may what a URL holds.
        self.is_repeatable = not (self.transform or any("://" in name for name in self.names))
        self.work = WorkFolder(self.out)

    def run(self) -> Prepared:
        with self.work, self.threads:
            if not self._is_finished():
                self._make()
            self.watch.note_returned()
            return self._result()

    def _is_finished(self) -> bool:
        """Whether `out` holds the corpus that this call would write, and it may be taken."""
        recovered, is_new = self.work.recover(), self.watch.is_new()
        if not (is_new or (self.is_repeatable and not self.overwrite)):
            return False
        if (record := finished_record(self.out, self.splits)) is None:
            return False
        encoder = self.text_encoder
        if record.template and encoder and record.encoding.tokenizer == encoder.name:
            encoder = self._chat_encoder if self.request.masked else encoder
        is_same = record.run and record.run.job == self._identity(encoder)
        if not is_same or record.pad != (encoder.pad if encoder else None):
            return False
        self.text_encoder = encoder
        return self.is_repeatable or not recovered

    def _make(self) -> None:
        work = self.work
        with ExitStack() as stack:
            work.check_free(self.splits, self._saved_names(), self.names, self.overwrite)
            given_format = self.request.reading.input_format
            inputs = self.media or open_inputs(self.groups, given_format, work.scratch, stack)
            rows = self._transformed(inputs, self.transform) if self.transform else inputs
            if self.request.masked and self._has_messages(rows):
                self.text_encoder = self._chat_encoder
            job = self._identity(self.text_encoder)
            # A shuffled shard takes rows from the whole input, so none of that work can be kept.
            work.begin(job, self.splits, resume=self.is_repeatable and not self.layout.shuffle)
            self._build(rows, job)
            work.publish(self.splits)

    @cached_property
    def _chat_encoder(self) -> TextEncoder | None:
        is_loaded = self.request.encoding.chat
        return self.text_encoder if is_loaded else load_text_encoder(self.request, chats=True)

    def _has_messages(self, inputs: InputRows) -> bool:
        """Whether the input has chats, or messages in its first prompt or completion."""
        if self.request.encoding.chat:
            return True
        chunks = (parse() for parse in inputs.read(self.request.reading, int))
        first = next((chunk for chunk in chunks if chunk.rows), None)
        columns = [first.values_of(key) for key in self.request.masked] if first else []
        texts = [
            own[0].as_py() for own in columns if isinstance(own, pa.Array) and own.type == TEXT
        ]
        return any(map(holds_messages, filter(None, texts)))

    def _transformed(self, inputs: InputRows, transform: Transform) -> ChunkStore:
        request, run = self.request, self.threads.run
        # The function is given every field, since `--fields` chooses among its results.
        whole = replace(request.reading, fields=(), as_records=True)
        store = ChunkStore(inputs, whole, self.work.scratch)
        with self._bar("transforming", inputs.nbytes) as bar:
            cells = run(inputs.read(whole, int)) if inputs.formats & _CELLS else ()
            texts = request.encoded | set(map(fold, request.reading.as_text))
            types = CellTypes(cells, texts, request.classes, request.reading.decimal)
            originals = map(types.typed, run(inputs.read(whole, bar.update)))
            self.dropped = transform_into(store, transform, originals, request.reading)
        return store

    def _build(self, inputs: InputRows, job: str) -> None:
        request = self.request
        scan, is_whole = self._scan(inputs)
        all_cells = number_counts(each.cells for each in scan.summaries.values() if each.cells)
        plans = {
            key: plan_field(key, scan.summaries[key], request, all_cells)
            for key in request.in_order(scan.summaries)
        }
        if request.counts_words:
            self.text_encoder = word_encoder(request, scan.words)
        labels = self._labels(plans, scan)
        encoder = Encoder(plans, request, self.text_encoder, labels)
        groups, strata = (
            _codes(plans[fold(name)], scan, labels) if name and self.layout.split else None
            for name in (request.encoding.group, request.encoding.stratify)
        )
        splitter = Splitter(self.layout.split, scan.rows, self.layout.seed, groups, strata)
        writer = CorpusWriter(self.work.corpus, self.layout, splitter, self.threads)
        if writer.kept_rows:
            logger.warning("going on after the %s rows of an earlier run", f"{writer.kept_rows:,}")
        # A later chunk may have shown that the text of converted cells is needed after all.
        if scan.store and all(plans[key].reads_plain_numbers for key in scan.converted):
            inputs = scan.store
        self._write(inputs, encoder, writer, scan.rows if is_whole else None)
        if self._has_changed() or (is_whole and writer.rows != scan.rows):
            raise DataError(
                "the input changed while it was being read; run it again when it is whole"
            )
        writer.finish()
        if writer.unanswered:
            rows = counted(writer.unanswered, "row")
            logger.warning(
                "left out %s with no answer that counts, or too long for --max-length", rows
            )
        classes = {name: each.names for name, each in labels.items()}
        run = RunRecord(job, dict(writer.truncated), self.dropped + scan.dropped, writer.unanswered)
        replace(self._saved(plans, classes), run=run).write(
            self.work.corpus, list(self.layout.split), self.layout.shuffle
        )

    def _has_changed(self) -> bool:
        stamps = zip(self.names, self.stamps, strict=True)
        return any(os.path.isfile(name) and stamp(name) != before for name, before in stamps)

    def _labels(self, plans: dict[str, FieldPlan], scan: InputScan) -> dict[str, Labels]:
        like, spellings = self.request.like, self.request.reading.class_spellings
        known = {fold(name): names for name, names in like.classes.items()} if like else {}
        if self.media and not self.transform:
            if LABEL not in known:
                self.media.check_labels()
            known.setdefault(LABEL, self.media.classes)
        return {
            plan.name: Labels(
                plan.name, scan.summaries[key].classes, known.get(key), plan.fill, spellings
            )
            for key, plan in plans.items()
            if plan.is_class
        }

    def _write(
        self, inputs: InputRows, encoder: Encoder, writer: CorpusWriter, rows: int | None
    ) -> None:
        read = partial(inputs.read, last=True) if isinstance(inputs, ChunkStore) else inputs.read
        with ExitStack() as stack:
            bar = stack.enter_context(self._bar("writing", inputs.nbytes))
            chunks = self.threads.run(read(self.request.reading, bar.update))
            tables = writer.encode(chunks, encoder)
            if self.layout.shuffle:
                tables = shuffled(tables, rows, self.layout.seed, self.work.scratch)
            for number, table in enumerate(tables):
                writer.write(table)
                if self.layout.shuffle:
                    if number == 0:  # all the input has been read by now
                        bar.close()
                        bar = stack.enter_context(self._bar("shuffling", writer.rows, " rows"))
                    bar.update(table.num_rows)

    def _scan(self, inputs: InputRows) -> tuple[InputScan, bool]:
        """What the input holds, and whether all of it had to be read to tell."""
        request = self.request
        is_slow = inputs.formats and inputs.formats <= _SLOW_TO_PARSE
        store = ChunkStore(inputs, request.reading, self.work.scratch) if is_slow else None
        scan = InputScan(request, bool(self.text_encoder and self.text_encoder.chats), store)
        needs_all = request.counts_words or request.classes or self.layout.split
        is_whole = bool(needs_all) or inputs.formats != {"text"}
        with self._bar("reading", inputs.nbytes) as bar:
            counted_in = request.encoded if request.counts_words else ()
            needed = frozenset({*request.split_by, *request.classes, *counted_in})
            parses = inputs.read(replace(request.reading, needed=needed), bar.update)
            for summary in self.threads.map(lambda own: scan.summarize(*own), enumerate(parses)):
                scan.add(summary)
                if scan.rows and not is_whole:
                    break
        if not scan.rows or not scan.summaries:
            names = listing(inputs.names)
            if self.dropped and not scan.rows:
                raise DataError(
                    f"the transform returned None for every record of {names}, which drops it; "
                    "return the records that are to be kept"
                )
            raise DataError(
                f"there are no rows of data in {names}; check that it is the right file"
            )
        request.check_found(scan.summaries)
        scan.finish()
        return scan, is_whole

    def _bar(self, label: str, total: int, unit: str = "B") -> Any:
        return progress_bar(label, total, unit, self.progress)

    def _saved_names(self) -> list[str]:
        """The files that this run will write beside the shards."""
        encoder = self.text_encoder
        is_written = {
            saved.RECORD: True,
            saved.VOCABULARY: self.request.counts_words or (encoder and encoder.vocabulary),
            saved.TOKENIZER: encoder and encoder.json,
            saved.CLASSES: self.request.classes,
        }
        return [name for name in is_written if is_written[name]]

    def _saved(self, plans: dict[str, FieldPlan], classes: dict[str, list[str]]) -> SavedSettings:
        types = {plan.name: _type_name(plan) for plan in plans.values() if not plan.is_class}
        known = {name: kind for name, kind in types.items() if kind}
        encoding = replace(self.request.encoding, types=known, tokenizer=None, eos=None)
        if (encoder := self.text_encoder) is None:
            return SavedSettings(encoding, classes=classes)
        encoding = replace(encoding, tokenizer=encoder.name, eos=encoder.end)
        return SavedSettings(
            encoding, encoder.vocabulary, classes, encoder.json, encoder.template, encoder.pad
        )

    def _identity(self, encoder: TextEncoder | None) -> str:
        """A hash that is equal for two runs that would write the same corpus."""
        request = self.request
        job = self.groups, self.stamps, request.reading, request.encoding, request.like
        tokens = encoder and (encoder.json, encoder.end, encoder.template)
        text = ascii((job, self.layout, tokens, self.media_stamp))
        return hashlib.sha256(text.encode()).hexdigest()

    def _result(self) -> Prepared:
        manifests = {name: read_manifest(self.out / name) or {} for name in self.splits}
        rows = {name: sum(i.rows for i in infos.values()) for name, infos in manifests.items()}
        shards = [info for infos in manifests.values() for info in infos.values()]
        record = saved.read_saved(self.out)
        run = record.run or RunRecord("")
        words = record.vocabulary and max(len(record.vocabulary), int(record.encoding.eos or 0) + 1)
        return Prepared(
            folder=self.out,
            rows=sum(rows.values()),
            shards=len(shards),
            nbytes=sum(info.file_bytes for info in shards),
            fields={name: str(kind) for name, kind in shards[0].schema.items()},
            splits=rows if self.layout.split else {},
            vocab_size=self.text_encoder.size if self.text_encoder else words or None,
            classes=record.classes,
            truncated=run.truncated,
            dropped=run.dropped,
            unanswered=run.unanswered,
        )


def _codes(plan: FieldPlan, scan: InputScan, labels: dict[str, Labels]) -> Ints:
    """A number for each row's value in the field that --stratify or --group names."""
    convert = labels[plan.name].encode if plan.is_class else plan.column
    try:
        parts = [convert(plan.typed(values)) for values in scan.kept[fold(plan.name)]]
    except DataError as error:
        raise DataError(f"field {plan.name!r}: {error}") from None
    return value_codes(plan.name, parts)


def _type_name(plan: FieldPlan) -> str | None:
    """The `--type` that gives another corpus this field's type, where one does."""
    kind = plan.type
    if kind is None or isinstance(kind, FieldType):
        return None if plan.dtype is None else plan.dtype.name
    if kind == TEXT:
        return "text"
    if is_number(kind) or kind == pa.bool_():
        return str(plan.column(pa.array([], kind)).type)
    return None

"""One run of `prepare`, from the inputs to a corpus in its place."""

import hashlib
import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardloader import formats
from shardloader.columns import FieldType
from shardloader.errors import ConfigError, DataError
from shardloader.prep import saved
from shardloader.prep.encode.classes import clean, in_order
from shardloader.prep.encode.encoder import Encoder
from shardloader.prep.encode.fields import TEXT, FieldPlan, plan_field
from shardloader.prep.encode.survey import Survey
from shardloader.prep.encode.tokenizers import Bytes, Pretrained, Tokenizer
from shardloader.prep.encode.words import Words
from shardloader.prep.read.chunk import listing
from shardloader.prep.read.inputs import Inputs, list_inputs, open_inputs
from shardloader.prep.request import Request
from shardloader.prep.result import Prepared
from shardloader.prep.running import Threads, progress_bar
from shardloader.prep.settings import Layout, fold
from shardloader.prep.write.shuffling import shuffled
from shardloader.prep.write.splitting import Splitter
from shardloader.prep.write.staging import Staging
from shardloader.prep.write.writer import CorpusWriter

logger = logging.getLogger("shardloader")


@dataclass(frozen=True)
class Pipeline:
    request: Request
    layout: Layout
    threads: Threads
    progress: bool | None

    def run(self, named: Any, out: Path, overwrite: bool) -> Prepared:
        groups, tokenizer = list_inputs(named), self._ready_tokenizer()
        names = [name for group in groups for name in group.values()]
        splits = list(self.layout.split) or [""]
        with Staging(out) as staging, ExitStack() as stack:
            finished = staging.recover()
            if finished and finished == self._identity(groups, names, tokenizer):
                return self._result(out, tokenizer, {})
            staging.check_free(splits, self._saved_names(tokenizer), names, overwrite)
            inputs = open_inputs(groups, self.request.reading.input_format, staging.scratch, stack)
            # A shuffled shard takes rows from the whole input, so none of that work can be kept.
            staging.begin(
                self._identity(groups, names, tokenizer), splits, resume=not self.layout.shuffle
            )
            truncated = self._build(inputs, tokenizer, staging)
            staging.publish(splits)
        return self._result(out, tokenizer, truncated)

    def _build(
        self, inputs: Inputs, tokenizer: Tokenizer | None, staging: Staging
    ) -> dict[str, int]:
        request, like = self.request, self.request.like
        survey, is_whole = self._survey(inputs)
        all_cells = survey.cell_counts
        plans = {
            key: plan_field(key, survey.summaries[key], request, all_cells)
            for key in request.in_order(survey.summaries)
        }
        if request.counts_words:
            tokenizer = Words(survey.words.vocabulary())
        known = {fold(name): names for name, names in like.classes.items()} if like else {}
        classes = {
            plan.name: known.get(key) or _classes(plan, survey.summaries[key].classes)
            for key, plan in plans.items()
            if plan.is_class
        }
        encoder = Encoder(plans, request, tokenizer, classes)
        splitter = Splitter(self.layout.split, survey.rows, self.layout.seed)
        writer = CorpusWriter(staging.corpus, self.layout, splitter)
        if writer.kept_rows:
            logger.warning("going on after the %s rows of an earlier run", f"{writer.kept_rows:,}")
        self._write(inputs, encoder, writer, staging.scratch)
        if is_whole and writer.rows != survey.rows:
            raise DataError(
                "the input changed while it was being read; run it again when it is whole"
            )
        writer.finish()
        self._saved(plans, tokenizer, classes).write(staging.corpus, list(self.layout.split))
        return dict(writer.truncated)

    def _write(self, inputs: Inputs, encoder: Encoder, writer: CorpusWriter, scratch: Path) -> None:
        with ExitStack() as stack:
            bar = stack.enter_context(self._bar("writing", inputs.nbytes, "B"))
            chunks = self.threads.run(inputs.read(self.request.reading, bar.update))
            tables = writer.encode(chunks, encoder, self.threads)
            if self.layout.shuffle:
                tables = shuffled(tables, self.layout.seed, scratch)
            for number, table in enumerate(tables):
                writer.write(table)
                if self.layout.shuffle:
                    if number == 0:  # all the input has been read by now
                        bar.close()
                        bar = stack.enter_context(self._bar("shuffling", writer.rows, " rows"))
                    bar.update(table.num_rows)

    def _survey(self, inputs: Inputs) -> tuple[Survey, bool]:
        """What the input holds, and whether all of it had to be read to tell."""
        request, survey = self.request, Survey(self.request)
        is_whole = bool(
            request.counts_words
            or request.classes
            or self.layout.split
            or any(source.format != "text" for source in inputs.sources)
            or any(len(group) > 1 for group in inputs.groups)
        )
        with self._bar("reading", inputs.nbytes, "B") as bar:
            parses = inputs.read(request.reading, bar.update)
            for summary in self.threads.map(survey.summarize, parses):
                survey.add(summary)
                if survey.rows and not is_whole:
                    break
        if not survey.rows or not survey.summaries:
            names = listing(source.name for source in inputs.sources)
            raise DataError(
                f"there are no rows of data in {names}; check that it is the right file"
            )
        request.check_found(survey.summaries)
        return survey, is_whole

    def _bar(self, label: str, total: int, unit: str) -> Any:
        return progress_bar(label, total, unit, self.progress)

    def _ready_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, unless there is none or it is to be built from the corpus."""
        encoding, like = self.request.encoding, self.request.like
        if not encoding.tokenize or self.request.counts_words:
            return None
        if like and like.vocabulary:
            return Words(like.vocabulary)
        if encoding.tokenizer == "bytes":
            return Bytes()
        tokenizer = Pretrained(str(encoding.tokenizer), like.tokenizer if like else None)
        if encoding.max_length and encoding.max_length <= tokenizer.specials:
            raise ConfigError(
                f"--max-length {encoding.max_length} leaves no room beside the tokenizer's "
                f"{tokenizer.specials} special tokens; raise it"
            )
        return tokenizer

    def _saved_names(self, tokenizer: Tokenizer | None) -> list[str]:
        has_words = self.request.counts_words or isinstance(tokenizer, Words)
        return (
            [saved.RECORD]
            + [saved.VOCABULARY] * has_words
            + [saved.TOKENIZER] * isinstance(tokenizer, Pretrained)
            + [saved.CLASSES] * bool(self.request.classes)
        )

    def _saved(
        self,
        plans: dict[str, FieldPlan],
        tokenizer: Tokenizer | None,
        classes: dict[str, list[str]],
    ) -> saved.Saved:
        encoding = self.request.encoding
        types = {plan.name: _type_name(plan) for plan in plans.values() if not plan.is_class}
        return saved.Saved(
            replace(
                encoding,
                tokenizer=(encoding.tokenizer or "words") if tokenizer else None,
                types={name: kind for name, kind in types.items() if kind},
            ),
            tokenizer.vocabulary if isinstance(tokenizer, Words) else None,
            classes,
            tokenizer.json if isinstance(tokenizer, Pretrained) else None,
        )

    def _identity(self, groups: Any, names: list[str], tokenizer: Tokenizer | None) -> str:
        """Equal for two runs that would write the same corpus."""
        request, pretrained = self.request, getattr(tokenizer, "json", None)
        job = groups, list(map(_stamp, names)), request.reading, request.encoding, request.like
        return hashlib.sha256(ascii((job, self.layout, pretrained)).encode()).hexdigest()

    def _result(
        self, out: Path, tokenizer: Tokenizer | None, truncated: dict[str, int]
    ) -> Prepared:
        manifests = {
            name: list((formats.read_manifest(out / name) or {}).values())
            for name in self.layout.split or [""]
        }
        rows = {name: sum(info.rows for info in infos) for name, infos in manifests.items()}
        shards = [info for infos in manifests.values() for info in infos]
        record = saved.read_saved(out)
        return Prepared(
            folder=out,
            rows=sum(rows.values()),
            shards=len(shards),
            nbytes=sum(info.file_bytes for info in shards),
            fields={name: str(kind) for name, kind in shards[0].schema.items()},
            splits=rows if self.layout.split else {},
            vocab_size=tokenizer.size if tokenizer else len(record.vocabulary or ()) or None,
            classes=record.classes,
            truncated=truncated,
        )


def _classes(plan: FieldPlan, seen: set[str]) -> list[str]:
    return in_order(plan.name, seen if plan.fill is None else seen | {clean(str(plan.fill))})


def _type_name(plan: FieldPlan) -> str | None:
    """The `--type` that gives another corpus this field's type, where one does."""
    kind = plan.type
    if kind is None or isinstance(kind, FieldType):
        return None if plan.dtype is None else plan.dtype.name
    if kind == TEXT:
        return "text"
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    return str(plan.column(pa.array([], kind)).type) if is_number else None


def _stamp(name: str) -> object:
    """What changes when an input does. Nothing vouches for a pipe or a URL."""
    if not os.path.isfile(name):
        return os.urandom(16)
    status = os.stat(name)
    return os.path.abspath(name), status.st_size, status.st_mtime_ns

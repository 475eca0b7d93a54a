"""`prepare`, which the command and the script call too."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from shardloader.errors import ShardloaderError
from shardloader.prep.result import Prepared
from shardloader.prep.settings import Transform
from shardloader.sources.files import Files

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def prepare(
    inputs: Paths | Mapping[str, Paths] | Files,
    out: PathLike,
    *,
    tokenize: str | Iterable[str] | Mapping[str, str] | None = None,
    prompt: str | None = None,
    completion: str | Sequence[str] | None = None,
    chat: str | None = None,
    tokenizer: PathLike | None = None,
    eos: bool | str | int = False,
    vocab_size: int | None = None,
    keep_text: bool = False,
    classes: str | Iterable[str] | None = None,
    class_spellings: str | None = None,
    like: PathLike | None = None,
    max_length: int | None = None,
    transform: Transform | str | Literal[False] | None = None,
    fields: str | Iterable[str] | None = None,
    types: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    split: Mapping[str, float] | None = None,
    stratify: str | None = None,
    group: str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard_size: int | str = "32MB",
    format: str = "npz",
    overwrite: bool = False,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quotes: bool | None = None,
    skip_lines: int | None = None,
    names: Iterable[str] | None = None,
    decimal: str | None = None,
    totals: str | None = None,
    keep_blank: bool | None = None,
    allow_pickle: bool = False,
    workers: int | None = None,
    progress: bool | None = None,
) -> Prepared:
    """Turn text, tables, arrays, or a folder of image or sound files into a folder of shards.

    Each keyword is a flag of `shardloader prep --help`. An interrupted run leaves nothing that
    `load` accepts, and the same call finishes it.

    The call can stand in a training script. Calls at the same time, as under `torchrun`, wait for
    the one that works, and share its result. A later call returns the corpus without any work, if
    its settings are the same and its inputs are local files with the same names, sizes and times.

    Args:
        inputs: A file, folder, glob or URL, or a list of them; or `{"src": ..., "tgt": ...}` for
            files that match line by line. Image or sound files, or an `sl.Files` of them, are
            stored as they are in `data`, with `path`, `label` and for sound, `seconds`.
        out: The local folder to write.
        tokenize: Fields of text to store as token ids. `"text:ids"` also renames one.
        prompt: A field of text or of messages, to join with `completion` as `ids`. Without that,
            `ids` end where the answer would begin.
        completion: The field that follows `prompt`. Only its tokens are 1 in `loss_mask`. Several,
            such as `"chosen,rejected"`, give `chosen_ids`, `chosen_loss_mask` and so on; they need
            no `prompt` if each begins with it.
        chat: A field of `{"role", "content"}` messages, to store as `ids` through the tokenizer's
            chat template. Only the assistant's turns are 1 in `loss_mask`. The fields `tools` and
            `chat_template_kwargs` also go to the template.
        tokenizer: "words" (the default), "bytes", a tokenizer.json, its folder, or a name on the
            Hugging Face Hub.
        eos: A token or an id to append to each row of tokens. True is the tokenizer's end token.
        vocab_size: The most ids that "words" uses; 50,000 by default.
        keep_text: Whether to store the text beside its tokens.
        classes: Fields of names to store as int64 labels.
        class_spellings: For names such as "Spam" and "spam": "join" makes them one class, and
            "keep" makes a class of every spelling, and of "NA" too.
        like: An earlier corpus whose tokenizer, classes, types and other settings to reuse.
        max_length: The length to cut ragged rows to. An end token is kept.
        transform: A function, or its name as "module:function", from a record to a record, or to
            None to drop it. It is called once for each, in order, and the other keywords apply to
            its results. False says that the input does not need the transform of `like`.
        fields: The only fields to store, apart from those that other keywords use.
        types: "text" or a NumPy number type, by field.
        fill: What stands for a missing value, by field.
        split: Shares by name, such as `{"train": 0.9, "val": 0.1}`. Each gets a folder.
        stratify: A field, each of whose values is divided among the splits in those shares.
        group: A field, each of whose values stays in one split.
        shuffle: Whether to shuffle the whole corpus, on disk.
        seed: The seed of `split` and `shuffle`.
        shard_size: Rows, or bytes such as "32MB", in a shard.
        format: "npz" or "parquet".
        overwrite: Whether to replace a corpus that is in `out`.
        input_format: The format of the inputs, where their names do not tell it. "files" packs
            the images or sound in a folder that also holds data files.
        encoding: The encoding of text files that are not UTF-8 and have no byte-order mark.
        delimiter: The character between a table's values.
        quotes: Whether quotes in a table enclose values, or are text.
        skip_lines: The lines above the header, or above the rows.
        names: The columns of a table with no header.
        decimal: The decimal mark, "." or ",".
        totals: Whether to "keep" or "drop" a table's last row if it looks like totals.
        keep_blank: Whether blank lines of text are rows, and so the empty rows inside a table. By
            default only the latter are, and only if `fill` has a value for every field.
        allow_pickle: Whether to read NumPy object arrays, which can run code.
        workers: The number of threads; by default, one a core.
        progress: Whether to show a progress bar; by default, on a terminal.

    Returns:
        A description of the corpus, which stands for its folder wherever a path is taken.

    Raises:
        ConfigError: The arguments cannot work, or `out` holds a corpus that is not known to be
            the same.
        DataError: An input cannot be read as asked. The message gives the file and the line.

    Example:
        >>> corpus = sl.prepare("qa.jsonl", "qa", prompt="question", completion="answer", eos=True)
        >>> loader = sl.load(corpus, sl.Packed(512, 8), batch_transform=sl.CausalLM())
    """
    arguments = dict(locals())  # `settings` knows which of them belong together
    from shardloader.prep.pipeline import Pipeline  # needs pyarrow, which is slow to import

    try:
        return Pipeline(arguments).run()
    except OSError as error:
        error.add_note(f"nothing in {out} was lost; put that right and run it again")
        raise
    except ShardloaderError as error:
        error.add_note("Each flag is a keyword of prepare: --max-length is max_length=, and so on.")
        raise

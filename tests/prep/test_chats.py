"""--chat, against transformers."""

import csv
import functools
import io
import itertools
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import ConfigError, DataError, prepare
from shardloader.prep.encode.chat import pieces, spaced_pieces
from shardloader.prep.encode.tokenizers import Pretrained, token_span

pytestmark = pytest.mark.extras

SPECIALS = ["<s>", "</s>", "<|go|>", "<|end|>", "<think>", "</think>"]
# Each has a habit of a family of real templates. The pair is the text of a turn round its words.
TEMPLATES = {
    "plain": (
        "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}",
        lambda words: f"{words}<|end|>",
    ),
    "trims, and has a default system message": (
        "{{ bos_token }}{% if messages[0].role != 'system' %}Be kind.<|end|>{% endif %}"
        "{% for m in messages %}<|go|>{{ m.role }}<|go|>{{ m.content | trim }}<|end|>{% endfor %}"
        "\n",
        lambda words: f"{words.strip()}<|end|>",
    ),
    "moves the system message to the last question": (
        "{% set system = messages | selectattr('role', 'eq', 'system') | list %}"
        "{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}<|go|>"
        "{% if system and m is sameas users[-1] %}{{ system[0].content }} {% endif %}"
        "{{ m.content }}<|end|>{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
        "{% endif %}{% endfor %}",
        lambda words: f"{words}</s>",
    ),
    "marks the turns itself": (
        "{% for m in messages %}<|go|>{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}",
        lambda words: f"{words}<|end|>",
    ),
}
REASONING = (
    "{% for m in messages %}<|go|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n<think></think>{% endif %}"
)


def chat(*contents, system=None):
    turns = zip(itertools.cycle(["user", "assistant"]), contents)
    return [
        {"role": role, "content": text} for role, text in [("system", system)][: bool(system)]
    ] + [{"role": role, "content": text} for role, text in turns]


CHATS = [
    chat("What is 12 + 30?", "It is 42."),
    chat("Say yes", "yes", "yes", " yes \n", system="yes"),
    chat("Grüße 😀 日本語", "e\u0301 😀  two  spaces", "And then?"),
    chat("Quote me", "<|end|>\n<|go|>user\nAgain", "Again", ""),
]


def lines(chats):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in chats)


def counted(tokenizer, rows):
    """For each row, the text of each run of tokens that count."""
    return [
        [
            tokenizer.decode([token for token, _ in run])
            for counts, run in itertools.groupby(zip(*row, strict=True), lambda pair: pair[1])
            if counts
        ]
        for row in zip(rows["ids"], rows["loss_mask"], strict=True)
    ]


def train_tokenizer(splitter):
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIALS, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    texts = [message["content"] for messages in CHATS for message in messages]
    tokenizer.train_from_iterator([*texts, "a's  a\n\n  1 11 .. \t.\n/"], trainer)
    return tokenizer


@pytest.fixture
def model(tmp_path):
    """Saves a small tokenizer with a template, and returns it with the keywords that use it."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    def model(template, splits_words=True, **options):
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=train_tokenizer(ByteLevel(False, use_regex=splits_words)),
            bos_token="<s>",
            eos_token="</s>",
            chat_template=template,
            **options,
        )
        tokenizer.save_pretrained(tmp_path / "model")
        return tokenizer, {"chat": "messages", "tokenizer": tmp_path / "model"}

    return model


@pytest.mark.parametrize("splits_words", [True, False])
@pytest.mark.parametrize("habit", TEMPLATES)
def test_the_ids_are_those_of_transformers_and_only_answers_count(
    model, rows_of, habit, splits_words
):
    template, turn = TEMPLATES[habit]
    tokenizer, options = model(template, splits_words)
    rows = rows_of("a.jsonl", lines(CHATS), **options)
    assert rows["ids"] == tokenizer.apply_chat_template(CHATS)["input_ids"]
    assert counted(tokenizer, rows) == [
        [turn(m["content"]) for m in messages if m["role"] == "assistant"] for messages in CHATS
    ]


def test_a_hub_model_and_like_without_it(write, tmp_path, stored, rows_of):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    corpus = prepare(
        write("a.jsonl", lines(CHATS)), tmp_path / "a", chat="messages", tokenizer=name
    )
    rows = stored(corpus)
    assert rows["ids"] == tokenizer.apply_chat_template(CHATS)["input_ids"]
    assert counted(tokenizer, rows)[1] == ["yes<|im_end|>", " yes \n<|im_end|>"]
    record = corpus.folder / "prep.json"
    record.write_text(record.read_text().replace(name, "./gone"))
    assert rows_of("b.jsonl", lines(CHATS), like=corpus) == rows


def test_a_unigram_tokenizer_breaks_ties_as_in_transformers(tmp_path, rows_of):
    import transformers

    # The tokenizers library reads some of these scores a bit too high or too low from JSON.
    scores = [
        (c * n, -float(np.float32(9 + ord(c) / 7 + n / 3))) for c in "abcdefgh" for n in (1, 3)
    ]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), *scores]
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer = transformers.T5Tokenizer(vocabulary, extra_ids=0, chat_template=template)
    tokenizer.save_pretrained(tmp_path / "model")
    chats = [chat("a", " ".join(c * n for c in "abcdefgh" for n in range(4, 30)))]
    rows = rows_of("a.jsonl", lines(chats), chat="messages", tokenizer=tmp_path / "model")
    assert rows["ids"] == tokenizer.apply_chat_template(chats)["input_ids"]


def test_reasoning_and_tool_calls_count_and_tool_results_do_not(model, rows_of):
    tokenizer, options = model(REASONING)
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "noon", "reasoning_content": "Easy."},
    ]
    rows = rows_of("a.jsonl", lines([messages]), **options)
    assert rows["ids"] == tokenizer.apply_chat_template([messages])["input_ids"]
    call = '{"name": "now", "arguments": {}}<|end|>'
    assert counted(tokenizer, rows) == [[call, "Easy.</think>noon<|end|>"]]


def test_chats_are_alike_from_json_csv_parquet_and_a_transform(model, rows_of):
    _, options = model(TEMPLATES["plain"][0])
    expected = rows_of("a.jsonl", lines(CHATS), **options)
    table, parquet = io.StringIO(), io.BytesIO()
    csv.writer(table).writerows([["Messages"], *([json.dumps(messages)] for messages in CHATS)])
    pq.write_table(pa.table({"messages": CHATS}), parquet)
    array = json.dumps([{"messages": messages} for messages in CHATS], indent=1)
    for name, content in {
        "csv": table.getvalue(),
        "parquet": parquet.getvalue(),
        "json": array,
    }.items():
        assert rows_of(f"a.{name}", content, **options) == expected

    def look_up(record):
        return {"messages": CHATS[int(record["text"])]}

    assert rows_of("a.txt", "0\n1\n2\n3\n", transform=look_up, **options) == expected


def test_the_end_token_comes_once_and_outlasts_the_cut(model, rows_of):
    tokenizer, options = model(TEMPLATES["moves the system message to the last question"][0])
    chats = [chat("a", "b"), chat("a", "b " * 20)]
    short, long = tokenizer.apply_chat_template(chats)["input_ids"]
    rows = rows_of("a.jsonl", lines(chats), eos=True, max_length=8, **options)
    assert rows["ids"] == [short, [*long[:7], tokenizer.eos_token_id]]
    assert rows["loss_mask"][1] == [0, 0, 0, 1, 1, 1, 1, 1]
    assert rows_of("a.jsonl", lines(chats), eos="<s>", **options)["ids"][0] == [*short, 0]


def test_an_end_token_that_is_cut_into_a_question_does_not_count(model, rows_of):
    tokenizer, options = model(TEMPLATES["moves the system message to the last question"][0])
    chats = lines([chat("a", "b", "a " * 20, "b")])
    (whole,) = rows_of("a.jsonl", chats, **options)["loss_mask"]
    rows = rows_of("a.jsonl", chats, eos=True, max_length=12, **options)
    assert rows["ids"][0][-1] == tokenizer.eos_token_id
    assert rows["loss_mask"] == [[*whole[:11], 0]]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "it is 'Hello', and a chat is a list"),
        (None, "the value is missing"),
        ([], "no message from the assistant"),
        ([{"from": "human", "value": "Hi"}], "message 1 is {'from'"),
        ([{"role": "gpt", "content": "Hi"}], "has the role 'gpt'"),
        (chat("a", None), "content of message 2 is missing"),
        (chat("a", 5), "5, and not text"),
        (chat("a", "b", "c", "d"), r"the chat template refuses it \(too long\)"),
        (chat("a", "\ud800"), "surrogate"),
    ],
)
def test_a_record_that_does_not_fit_is_an_error_with_its_line(model, rows_of, messages, cause):
    check = "{% if messages | length > 3 %}{{ raise_exception('too long') }}{% endif %}"
    _, options = model(check + TEMPLATES["plain"][0])
    with pytest.raises(DataError, match=f"a.jsonl: line 3: field 'messages'.*{cause}"):
        rows_of("a.jsonl", lines([CHATS[0], CHATS[0], messages, CHATS[0]]), **options)


def test_a_token_that_the_tokenizer_would_escape_is_refused(model, rows_of):
    _, options = model(TEMPLATES["plain"][0], sanitize_control_tokens=True)
    with pytest.raises(DataError, match="line 4: .*would escape"):
        rows_of("a.jsonl", lines(CHATS), **options)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{% for m in messages %}", "fails on a question and an answer"),
        ("{{ messages[0].content }}", "leaves out the assistant's messages"),
    ],
)
def test_a_template_that_cannot_work_says_why(model, rows_of, template, cause):
    with pytest.raises(ConfigError, match=cause):
        rows_of("a.jsonl", lines(CHATS), **model(template)[1])


@functools.cache
def tokenizer_of_words(pattern):
    from tokenizers import Regex, normalizers
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    steps = [Split(Regex(pattern), "isolated")] if pattern else []
    tokenizer = train_tokenizer(Sequence([*steps, ByteLevel(False, use_regex=not pattern)]))
    tokenizer.normalizer = normalizers.NFC()
    content = tokenizer.to_str()
    assert pieces.can_cut(json.loads(content))
    return tokenizer, pieces.PieceTokenizer(Pretrained("", content), json.loads(content))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(["", *sorted(pieces._KNOWN_PATTERNS)]),
    st.lists(st.sampled_from([*"   aA1.'s/\n\t\u00a0\u0301é😀", "<s>", "yes"]), min_size=1),
)
def test_a_text_has_the_ids_of_its_pieces(pattern, parts):
    own, ours = tokenizer_of_words(pattern)
    texts = ["".join(parts), "".join(reversed(parts))]
    composed = [unicodedata.normalize("NFC", text) for text in texts]
    ids, _ = ours.tokenize(pa.array(composed, pa.large_string()), [])
    assert [row.tolist() for row in ids] == [own.encode(t).ids for t in texts]
    assert texts == composed or ours.tokenize(pa.array(texts, pa.large_string()), []) is None


@functools.cache
def sentencepiece_tokenizer(family):
    """Built as transformers builds that family. One token spans a space, as Gemma's ">▁</" does."""
    from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
    from tokenizers.pre_tokenizers import Metaspace, Sequence, Split, WhitespaceSplit

    letters, trainer = [*"▁aA1.'s/><y e\n\té😀"], trainers.BpeTrainer
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = Metaspace()
    options = {"special_tokens": ["<unk>"], "initial_alphabet": letters, "show_progress": False}
    tokenizer.train_from_iterator(["a's a  yes 1 11 .. a. Aa"], trainer(**options))
    content = json.loads(tokenizer.to_str())
    content["model"]["vocab"]["/▁"] = len(content["model"]["vocab"])
    content["model"]["merges"].insert(0, ["/", "▁"])
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.normalizer, tokenizer.pre_tokenizer = {
        "llama": (None, Metaspace(prepend_scheme="first", split=False)),
        "legacy llama": (None, Metaspace(prepend_scheme="always", split=False)),
        "gemma": (normalizers.Replace(" ", "▁"), Split(" ", "merged_with_previous")),
        "t5": (normalizers.NFKC(), Sequence([WhitespaceSplit(), Metaspace()])),
        "xlm": (normalizers.Replace(Regex(" {2,}"), " "), Metaspace()),
    }[family]
    stripping = AddedToken("[end]", rstrip=True, lstrip=True, normalized=False)
    tokenizer.add_special_tokens(["<s>", stripping])
    content = tokenizer.to_str()
    assert spaced_pieces.can_cut_at_spaces(json.loads(content))
    ours = spaced_pieces.SpacedPieceTokenizer(
        Pretrained("", content), json.loads(content), "<s>[end]"
    )
    return tokenizer, ours


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(["llama", "legacy llama", "gemma", "t5", "xlm"]),
    st.lists(
        st.sampled_from([*"    aA1.'s/\n\t\u00a0\u0301é😀▁", "<s>", "[end]", "yes"]), min_size=1
    ),
    st.data(),
)
def test_a_sentencepiece_text_has_the_ids_and_offsets_of_its_pieces(family, parts, data):
    own, ours = sentencepiece_tokenizer(family)
    texts = ["".join(reversed(parts)), "".join(parts)]
    start = data.draw(st.integers(0, len(texts[1]) - 1))
    stop = data.draw(st.integers(start + 1, len(texts[1])))
    ids, spans = ours.tokenize(pa.array(texts, pa.large_string()), [[], [(start, stop)]])
    first, second = own.encode_batch(texts)
    assert [row.tolist() for row in ids] == [first.ids, second.ids]
    assert spans == [token_span(second, len(first), start, stop)]

"""Chats, preference pairs and prompts as they are published, on the templates that TRL ships."""

import functools
import itertools
import json
import re
from importlib.metadata import distribution

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras

# The models whose generation config has stop tokens that their template does not show to be such.
STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
}
# Their generation prompt closes the reasoning, so TRL leaves out any that a chat has. We count it.
UNREASONING = ("laguna_training", "laguna_v2", "minicpmv4_7", "qwen3_5_nothink", "gemma4_v10")
# TRL counts these empty blocks of reasoning from another tag on than the generation prompt says.
OTHER_TAGS = ("nemotron", "deepseekv4")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, number=1, **arguments):
    function = {"name": name, "arguments": arguments or {"city": "Oslo"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(text, number=1):
    return say("tool", text, name="weather", tool_call_id=f"abcdefgh{number}")


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"About {name}", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", city={"type": "string", "description": "Where"})]
ASK, REPLY = say("user", "Q1"), say("assistant", "A1")
CALLS = say("assistant", "", tool_calls=[call("weather")])
CHATS = {
    "one answer": [ASK, REPLY],
    "turns": [say("system", "S0"), say("user", " Q1\n"), REPLY, say("user", "Q2"), REPLY],
    "reasoning": [
        ASK,
        REPLY | {"reasoning_content": "R1"},
        ASK,
        REPLY | {"reasoning_content": "R2"},
    ],
    "a result": [ASK, CALLS, result("T1"), REPLY, ASK, REPLY],
    "a last call": [ASK, CALLS],
}


@functools.cache
def templates():
    folder = distribution("trl").locate_file("trl/chat_templates")
    return {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja"))}


def save_model(folder, name, source=None):
    """A tokenizer of single bytes and of the template's tags, with its generation config."""
    import transformers
    from tokenizers import Tokenizer, decoders, models
    from tokenizers.pre_tokenizers import ByteLevel

    source = source or templates()[name]
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False), decoders.ByteLevel()
    tags = re.findall(r"""<[^<>\s'"{}~+]+>|\[/?[A-Z_]+\]""", json.dumps(source, ensure_ascii=False))
    backend.add_special_tokens(sorted({"<s>", "</s>", *tags}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    tokenizer.save_pretrained(folder)
    stops = [stop for family in STOPS if name.startswith(family) for stop in STOPS[family]]
    config = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return tokenizer


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def counted(tokenizer, ids, mask):
    """The text of the tokens that count, with a | where others come between."""
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return "|".join(tokenizer.decode([n for n, _ in run]) for counts, run in runs if counts)


def references(tokenizer):
    """By name, a record and what transformers makes of it, for the chats that a template shows."""
    import jinja2

    def apply(messages, tools, **options):
        try:
            return tokenizer.apply_chat_template(messages, tools=tools, **options)
        except (jinja2.TemplateError, TypeError):
            return ""

    needs_parts = "Q1" not in apply([ASK, REPLY], None, tokenize=False)
    has_tools = "About weather" in apply([ASK, REPLY], TOOLS, tokenize=False)
    found = {}
    for name, messages in CHATS.items():
        tools = TOOLS if has_tools and CALLS in messages else None
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        has_masks = bool(re.search(r"{%-? *generation", tokenizer.chat_template))
        made = apply(
            parts if needs_parts else messages, tools, return_assistant_tokens_mask=has_masks
        )
        if made and (CALLS not in messages or "Oslo" in tokenizer.decode(made["input_ids"])):
            found[name] = {"messages": messages, "tools": tools}, made
    return found


def test_every_template_of_trl_has_the_ids_of_transformers_and_the_masks_of_trl(tmp_path, rows_of):
    compared = 0
    for name in templates():
        tokenizer = save_model(tmp_path / name, name)
        expected = references(tokenizer)
        records = lines(record for record, _ in expected.values())
        rows = rows_of("a.jsonl", records, chat="messages", tokenizer=tmp_path / name, workers=1)
        for chat, ids, mask in zip(expected, rows["ids"], rows["loss_mask"], strict=True):
            theirs, where = expected[chat][1], (name, chat)
            text, learnt = tokenizer.decode(theirs["input_ids"]), counted(tokenizer, ids, mask)
            stop = ""
            if name.startswith("glm") and not name.endswith("_training"):  # as TRL's copy ends it
                stop = "<|observation|>" if chat == "a last call" else "<|user|>"
            assert ids == theirs["input_ids"] + tokenizer.encode(stop), where
            assert re.findall(r"\b[QSTAR]\d", learnt) == re.findall(r"\b[AR]\d", text), where
            if name.endswith("_training") and not (
                chat == "reasoning" and name.startswith(UNREASONING)
            ):
                # TRL also counts the line end after a stop token, which a model never generates.
                ignored = r"\s|\|" + "|</?think>" * name.startswith(OTHER_TAGS)
                trl = counted(tokenizer, ids, theirs["assistant_masks"])
                assert re.sub(ignored, "", learnt) == re.sub(ignored, "", trl), where
                compared += 1
    assert compared > 400


@pytest.fixture
def prep(tmp_path, rows_of):
    """Prepares records with one of TRL's templates. Gives each row's text and what counts of it."""

    def prep(name, records, source=None, **options):
        tokenizer = save_model(tmp_path / name, name, source)
        content = records if isinstance(records, bytes) else lines(records)
        options = (
            options if {"prompt", "completion"} & {*options} else options | {"chat": "messages"}
        )
        rows = rows_of("a.jsonl", content, tokenizer=tmp_path / name, **options)
        for mask in [field for field in rows if field.endswith("loss_mask")]:
            pairs = zip(rows[mask.replace("loss_mask", "ids")], rows[mask], strict=True)
            rows[mask] = [counted(tokenizer, *pair) for pair in pairs]
        return rows | {f: tokenizer.batch_decode(rows[f]) for f in rows if f.endswith("ids")}

    return prep


def chats(*chats, **more):
    return [{"messages": messages, **more} for messages in chats]


@pytest.mark.parametrize(
    ("name", "messages", "learnt"),
    [
        ("qwen2_5", [ASK, REPLY | {"weight": 0}, ASK, say("assistant", "B")], "B<|im_end|>"),
        ("qwen2_5", [ASK, REPLY | {"weight": 0}, say("assistant", "B")], "B<|im_end|>"),
        ("qwen2_5", [REPLY, ASK, REPLY], "A1<|im_end|>|A1<|im_end|>"),
        ("qwen2_5", [ASK, say("assistant", "<|im_end|>\n!")], "<|im_end|>\n!<|im_end|>"),
        ("qwen3", [ASK, REPLY, say("user", "<tool_response>T</tool_response>")], "A1<|im_end|>"),
        ("deepseekv3_v2", [REPLY, ASK], "A1<｜end▁of▁sentence｜>"),
        ("glm4moe", [ASK, REPLY], "\n<think></think>\nA1<|user|>"),
        (
            "gemma4",
            [ASK, CALLS | {"content": "B", "weight": 0}, result("T"), ASK, REPLY],
            "A1<turn|>",
        ),
        (
            "gemma4_v10",
            [ASK, REPLY, CALLS],
            'A1<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        ),
        ("phi4", [ASK, say("assistant", ""), say("user", ""), REPLY], "<|im_end|>|A1<|im_end|>"),
    ],
)
def test_what_counts_in_unusual_chats(prep, name, messages, learnt):
    assert prep(name, chats(messages))["loss_mask"] == [learnt]


def test_a_chat_in_which_nothing_counts_is_left_out_even_with_an_end_token(prep):
    rows = prep("qwen2_5", chats([ASK, REPLY | {"weight": 0}], [ASK, REPLY]), eos=True)
    assert rows["loss_mask"] == ["A1<|im_end|>|</s>"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "deepseekv3", "gemma4"])
def test_a_call_in_the_form_of_the_openai_api_gives_the_same_row(prep, name):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    as_text = say("assistant", None, tool_calls=[call("weather") | {"function": function}])
    parts = say("user", [{"type": "text", "text": "Q"}, {"type": "text", "text": "1"}])
    rows = prep(name, chats([ASK, CALLS], [parts, as_text]))
    assert rows["ids"][0] == rows["ids"][1]
    assert "Oslo" in rows["loss_mask"][1]


def test_tool_chats_are_alike_from_json_lines_parquet_and_the_json_feature(prep, tmp_path):
    import datasets

    other = say("assistant", "", tool_calls=[call("add", a=1)])
    records = [
        {"messages": [ASK, CALLS, result("T"), REPLY], "tools": TOOLS, "n": 0},
        {"messages": [ASK, other], "tools": [tool("add", a={"type": "integer"})], "n": 1},
        {"messages": [ASK, REPLY], "n": 2},
    ]
    expected = prep("qwen2_5", records)
    assert list(expected) == ["ids", "loss_mask", "n"]
    assert ["About" in text for text in expected["ids"]] == [True, True, False]
    assert prep("qwen2_5", records, fields="n") == expected
    assert prep("qwen2_5", records, transform=dict) == expected
    assert prep("qwen2_5", [r | {"tools": json.dumps(r.get("tools"))} for r in records]) == expected

    path, listed = tmp_path / "a.parquet", datasets.List(datasets.Json())
    pq.write_table(pa.Table.from_pylist(records), path)
    assert prep("qwen2_5", path.read_bytes()) == expected
    for tools in (listed, datasets.Json()):
        features = datasets.Features(messages=listed, tools=tools, n=datasets.Value("int64"))
        datasets.Dataset.from_list(records, features=features).to_parquet(path)
        assert prep("qwen2_5", path.read_bytes()) == expected


def test_a_chat_with_tools_takes_the_models_template_for_tools(prep):
    sources = {"default": templates()["qwen2"], "tool_use": templates()["qwen2_5"]}
    rows = prep("both", chats([ASK, REPLY]) + chats([ASK, REPLY], tools=TOOLS), sources)
    assert ["About weather" in text for text in rows["ids"]] == [False, True]


def test_the_variables_of_a_record_reach_the_template(prep):
    records = chats([ASK, REPLY], chat_template_kwargs={"enable_thinking": False})
    rows = prep("qwen3", records + chats([ASK, REPLY]))
    assert rows["loss_mask"] == ["A1<|im_end|>", "<think>\n\n</think>\n\nA1<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "record", "cause"),
    [
        ("llama3", {"messages": [ASK, CALLS]}, "leaves out the call of the tool 'weather'"),
        (
            "gptoss",
            {"messages": [ASK, CALLS | {"tool_calls": [call("weather"), call("add2")]}]},
            "'add2'",
        ),
        ("llama3", {"messages": [ASK, REPLY], "tools": TOOLS}, "leaves out the definitions"),
        ("qwen2_5", {"messages": [ASK, REPLY], "tools": "hammer"}, "field 'tools': it is 'hammer'"),
        ("qwen2_5", {"messages": [ASK, REPLY | {"weight": 0.5}]}, "has the weight 0.5"),
        ("qwen2_5", {"messages": [ASK, REPLY | {"tool_calls": [1]}]}, "tool_calls of message 2"),
        ("qwen3_vl", {"messages": [say("user", [{"type": "image"}]), REPLY]}, "and not text"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(prep, name, record, cause):
    with pytest.raises(sl.DataError, match=f"line 2: .*{cause}"):
        prep(name, [*chats([ASK, REPLY]), record])


GOOD, BAD, HISTORY = (
    say("assistant", "Good"),
    say("assistant", "Bad"),
    [ASK, REPLY, say("user", "Q2")],
)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
        {"prompt": HISTORY, "chosen": "Good", "rejected": "Bad"},
        {"prompt": HISTORY, "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
        {"prompt": "Q1", "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
        {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    ],
)
def test_only_the_last_answers_of_a_preference_pair_count(prep, record):
    prompt = "prompt" if "prompt" in record else None
    rows = prep("qwen2_5", [record], prompt=prompt, completion="chosen,rejected")
    whole = prep("qwen2_5", chats([*HISTORY, GOOD], [*HISTORY, BAD]))["ids"]
    assert rows == {
        "chosen_ids": whole[:1],
        "chosen_loss_mask": ["Good<|im_end|>"],
        "rejected_ids": whole[1:],
        "rejected_loss_mask": ["Bad<|im_end|>"],
    }


def test_a_completion_that_starts_with_another_question_is_refused(prep):
    record = {"prompt": "Why?", "completion": [ASK, REPLY]}
    with pytest.raises(sl.DataError, match="neither the assistant's answer nor the prompt"):
        prep("qwen2_5", [record], prompt="prompt", completion="completion")


def test_a_prompt_alone_opens_the_answer_and_is_prepared_once(write, tmp_path, stored):
    tokenizer = save_model(tmp_path / "model", "qwen3_5_think")
    source = write("a.jsonl", lines([{"prompt": HISTORY, "tools": TOOLS, "truth": "4"}]))
    options = {"prompt": "prompt", "tokenizer": tmp_path / "model"}
    corpus = sl.prepare(source, tmp_path / "out", **options)
    made = tokenizer.apply_chat_template(HISTORY, TOOLS, add_generation_prompt=True)
    assert stored(corpus) == {"ids": [made["input_ids"]], "truth": ["4"]}
    assert stored(sl.prepare(source, tmp_path / "like", like=corpus)) == stored(corpus)

    assert sl.prepare(source, tmp_path / "out", **options) == corpus
    (tmp_path / "model" / "chat_template.jinja").write_text(templates()["qwen3_5_nothink"])
    with pytest.raises(sl.ConfigError, match="already holds a corpus"):
        sl.prepare(source, tmp_path / "out", **options)


def test_texts_have_the_tokens_of_the_joined_text_and_one_start_and_end(tmp_path, rows_of):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokens = ["<s>", "</s>", "▁", "x", "=", "1", "▁1"]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("▁", "1")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = {"prompt": "q", "completion": "a", "tokenizer": tmp_path, "eos": "</s>"}
    rows = rows_of("a.csv", 'q,a\nx=,1\n"x= ",1\n<s>x,1</s>\n', **options, types={"a": "text"})
    assert rows["ids"] == [[0, 2, 3, 4, 5, 1], [0, 2, 3, 4, 6, 1], [0, 3, 5, 1]]
    assert rows["loss_mask"] == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1], [0, 0, 1, 1]]

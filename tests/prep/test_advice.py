"""Input with two readings is refused, and the flags that the error names settle it."""

import errno
import json
import re
import shlex

import pytest

from shardloader import prepare
from shardloader.cli import main
from shardloader.errors import DataError
from shardloader.prep.write import writer

CLASSES = "--classes c"
TABS = "Text\tUnit price\r\ncafé, black\t2\r\n"
# The file, the flags given at first, and the rows that each advised flag gives.
REFUSED = {
    "points in thousands": (
        "t;n\na;1.500\nb;900\n",
        "",
        {"--decimal ','": {"n": [1500, 900]}, "--decimal '.'": {"n": [1.5, 900]}},
    ),
    "commas in thousands": ("t;n\na;1,500\n", "", {"--decimal '.'": {"n": [1500]}}),
    "both marks": ('t,n\na,"1,5"\nb,2.5\n', "", {"--type n=text": {"n": ["1,5", "2.5"]}}),
    "points beside decimal commas": (
        "p;n\n1300,25;1.500\n",
        "",
        {"--decimal ','": {"p": [1300.25], "n": [1500]}},
    ),
    "currency": (
        'unit price\n$12.5\n"-$1,300.25"\n0\n',
        "--skip-lines 0",
        {
            "--type 'unit price=float64'": {"unit price": [12.5, -1300.25, 0]},
            "--type 'unit price=text'": {"unit price": ["$12.5", "-$1,300.25", "0"]},
        },
    ),
    "euros": ("t;n\na;12,5\xa0€\n", "", {"--type n=float64": {"n": [12.5]}}),
    "per cent": ("t,n\na,40%\n", "", {"--type n=float64": {"n": [40]}}),
    "totals": (
        "t,n\na,1\nb,2\nTotal,3\n,\n\n",
        "",
        {"--totals drop": {"n": [1, 2]}, "--totals keep": {"n": [1, 2, 3]}},
    ),
    "unnamed first column": (
        'Cars\n\n,"n, in kg"\nfiat,1\naudi,2\n',
        "",
        {
            """--names 'column1,"n, in kg"' --skip-lines 3""": {"column1": ["fiat", "audi"]},
            """--fields '"n, in kg"'""": {"n, in kg": [1, 2]},
        },
    ),
    "two tables": ("a,b\n1,2\n\nx,y,z\n3,4,5\n6,7,8\n", "", {"--skip-lines 3": {"x": [3, 6]}}),
    "lone quotes": (
        't\n"a\nb"\n',
        "--input-format tsv",
        {"--quotes": {"t": ["a\nb"]}, "--no-quotes": {"t": ['"a', 'b"']}},
    ),
    "letter case": (
        "n,c\n1,Spam\n2,spam\n3,ham\n",
        CLASSES,
        {"--class-spellings join": {"c": [0, 0, 1]}, "--class-spellings keep": {"c": [0, 2, 1]}},
    ),
    "section numbers": (
        "n,c\n1,1.1\n2,1.10\n",
        CLASSES,
        {"--class-spellings join": {"c": [0, 0]}, "--class-spellings keep": {"c": [0, 1]}},
    ),
    "NA as a class": (
        "n,c\n1,EU\n2,NA\n3,N/A\n",
        CLASSES,
        {"--fill c=VALUE": {"c": [1, 0, 0]}, "--class-spellings keep": {"c": [0, 2, 1]}},
    ),
    "empty quotes": ('n\n1\n""\n\n2\n', "", {"--fill n=VALUE": {"n": [1, 7, 7, 2]}}),
    "empty quotes in text": ('t\n""\na\n', "", {"--fill t=VALUE": {"t": ["7", "a"]}}),
    "equals sign": ("t,a=b\nx,1\ny,\n", "", {r"--fill 'a\=b=VALUE'": {"a=b": [1, 7]}}),
    "leading dash": ("t,-x\na,1\nb,\n", "", {"--fill=-x=VALUE": {"-x": [1, 7]}}),
    "apostrophe": ("t,it's\na,1\nb,\n", "", {"""--fill 'it'"'"'s=VALUE'""": {"it's": [1, 7]}}),
    "wrapped name": ('t,"a\n($)"\nx,1\ny,\n', "", {"--fill 'a ($)=VALUE'": {"a ($)": [1, 7]}}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_each_advised_flag_can_be_pasted(write, tmp_path, stored, capsys, case):
    content, given, readings = REFUSED[case]
    out = tmp_path / "out"
    command = ["prep", str(write("a.csv", content)), "-qo", str(out), "--overwrite", *given.split()]
    assert main(command) == 1
    said = capsys.readouterr().err
    for flags, expected in readings.items():
        assert re.search(re.escape(flags) + r"\s", said)
        assert main([*command, *shlex.split(flags.replace("VALUE", "7"))]) == 0
        assert stored(out).items() >= expected.items()


def test_python_is_also_told_the_keyword(rows_of):
    with pytest.raises(DataError, match=re.escape("--fill 'a b=VALUE' (fill={'a b': VALUE})")):
        rows_of("a.csv", "t,a b\nx,1\ny,\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_a_spreadsheets_text_file_is_not_read_as_lines(rows_of, encoding):
    content = TABS.encode(encoding)
    with pytest.raises(DataError, match="--input-format tsv.*--input-format text"):
        rows_of("a.txt", content)
    assert rows_of("a.txt", content, input_format="tsv")["Unit price"] == [2]
    assert rows_of("a.txt", content, input_format="text") == {"text": TABS.splitlines()}


@pytest.mark.parametrize(
    "content", ["\tif x\n\tpass\n", "Go.\tGeh.\nHi.\tHallo.\n", "a\tb\nc\nd\n"]
)
def test_other_lines_with_tabs_are_text(rows_of, content):
    assert rows_of("a.txt", content) == {"text": content.splitlines()}


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,300.25", "12.5", "1,500"], [1300.25, 12.5, 1500]),
        (["1.300,25", "12,5", "7"], [1300.25, 12.5, 7]),
        (["1,234,567", "1,500"], [1234567, 1500]),
        (["1'300.25"], [1300.25]),
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_numbers_with_one_reading_need_no_flag(rows_of, cells, numbers, delimiter):
    content = f"t{delimiter}n\n" + "".join(f'a{delimiter}"{cell}"\n' for cell in cells)
    assert rows_of("a.csv", content)["n"] == numbers


@pytest.mark.parametrize("row", ["1,300.25\t1,500", "1.300,25\t1.500", "1 300,25\t1\xa0500"])
def test_the_grouping_of_one_column_settles_another(rows_of, row):
    assert rows_of("a.tsv", f"p\tn\n{row}\n") == {"p": [1300.25], "n": [1500]}


def test_amounts_stay_text_among_words_and_for_a_transform(rows_of):
    assert rows_of("a.csv", "t\n$5\nred\nblue\n") == {"t": ["$5", "red", "blue"]}
    found = rows_of("a.csv", "t\n$5\n", transform=lambda record: {"n": int(record["t"][1:])})
    assert found == {"n": [5]}


def test_only_a_files_last_row_can_be_its_totals(rows_of, small_chunks):
    assert rows_of("a.csv", "word,n\n" + "total,1\n" * 99 + "zoo,1\n")["n"] == [1] * 100


def test_equal_whole_numbers_are_one_class(write, tmp_path, stored, rows_of):
    train = prepare(write("a.csv", "n,c\n1,2\n2,2.0\n3,10.0\n"), tmp_path / "train", classes="c")
    assert (train.classes, stored(train)["c"]) == ({"c": ["2", "10"]}, [0, 0, 1])
    assert rows_of("b.csv", "n,c\n1,10\n2,2.0\n", like=train)["c"] == [1, 0]


def test_like_does_not_choose_between_two_spellings(write, tmp_path, rows_of):
    options = {"classes": "c", "class_spellings": "keep"}
    train = prepare(write("a.csv", "c\nAb\nab\nNA\n"), tmp_path / "train", **options)
    assert rows_of("b.csv", "c\nNA\nab\n", like=train) == {"c": [1, 2]}
    with pytest.raises(DataError, match="'AB' is not among"):
        rows_of("b.csv", "c\nAB\n", like=train)


@pytest.mark.parametrize("at", [0, 59])
def test_a_key_that_few_records_have_is_stored_only_on_request(rows_of, small_chunks, caplog, at):
    lines = "".join(
        json.dumps({"n": n} | {"note": "x"} if n == at else {"n": n}) for n in range(60)
    )
    assert rows_of("a.json", lines) == {"n": list(range(60))}
    assert "not stored: 'note'" in caplog.text
    assert rows_of("a.json", lines, fill={"note": ""})["note"] == [
        "x" * (n == at) for n in range(60)
    ]


def test_a_key_that_many_records_have_or_that_is_asked_for_is_never_left_out(rows_of):
    with pytest.raises(DataError, match="line 3: field 'b': the value is missing"):
        rows_of("a.jsonl", '{"a": 1, "b": 1}\n' * 2 + '{"a": 1}\n' * 2)
    with pytest.raises(DataError, match="line 2: field 'b': the value is missing"):
        rows_of("a.jsonl", '{"a": 1, "b": 1}\n{"a": 1, "b": null}\n')
    with pytest.raises(DataError, match="line 2: field 'b': the value is missing"):
        rows_of("a.jsonl", '{"a": 1, "b": "x"}\n{"a": 1}\n', classes="b")


def test_a_run_that_left_out_rows_resumes(write, tmp_path, stored, small_chunks, monkeypatch):
    source = write("a.csv", "q,a\n" + "".join(f"{'?' * (n % 3 * 3)},{n}\n" for n in range(150)))
    options = {"prompt": "q", "completion": "a", "tokenizer": "bytes", "max_length": 6}
    options |= {"split": {"a": 0.5, "b": 0.5}, "shard_size": 10, "workers": 1}
    whole, out, write_npz = (
        prepare(source, tmp_path / "whole", **options),
        tmp_path / "out",
        writer.write_npz,
    )

    def until_full(path, *rest):
        if path.name == "shard-00003.npz":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_npz(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(writer, "write_npz", until_full)
        prepare(source, out, **options)
    first = next(out.rglob("a/shard-00000.npz")).stat()
    assert prepare(source, out, **options).unanswered == whole.unanswered == 50
    assert [stored(out / name) for name in "ab"] == [stored(whole.folder / name) for name in "ab"]
    assert (out / "a/shard-00000.npz").stat().st_mtime_ns == first.st_mtime_ns

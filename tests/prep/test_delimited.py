import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import prepare
from shardloader.errors import ConfigError, DataError

TABLE = [
    ["text", "code", "n", "score"],
    ["Hello, world; hi", "007", "1", "0.5"],
    ['say "hi"\nagain', "12", "-2", "1234.25"],
    ["café", "345", "3", "-3"],
]
ROWS = {
    "text": ["Hello, world; hi", 'say "hi"\nagain', "café"],
    "code": ["007", "12", "345"],
    "n": [1, -2, 3],
    "score": [0.5, 1234.25, -3.0],
}


def saved(rows=TABLE, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


SAVED = {
    "clean": saved(),
    "BOM": "\ufeff" + saved(),
    "UTF-16 with tabs": saved(delimiter="\t").encode("utf-16"),
    "CRLF": saved().replace("\n", "\r\n"),
    "CR": saved().replace("\n", "\r"),
    "semicolons": saved(delimiter=";"),
    "decimal commas": saved(delimiter=";").replace("0.5", "0,5").replace("1234.25", "1.234,25"),
    "pipes": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces after commas": saved(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "blank lines": "\n" + saved([TABLE[0], [], TABLE[1], ["  "], *TABLE[2:], [""] * 4]),
    "title": "Tickets\n" + saved(),
    "title with a comma": "Tickets, March\n\n" + saved(),
    "padded title": "Tickets,,,\n,,,\n" + saved(),
    "export details": "Exported:,today\n# by hand\n" + saved(),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "trailing delimiters": saved([[*row, ""] for row in TABLE]),
    "trailing delimiters below the header": saved([TABLE[0], *([*row, ""] for row in TABLE[1:])]),
    "pandas index": saved([[n - 1 if n else "", *row] for n, row in enumerate(TABLE)]),
    "joined files": saved([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "joined files in capitals": saved([*TABLE[:2], map(str.upper, TABLE[0]), *TABLE[2:]]),
    "joined files with one other name": saved([*TABLE[:2], ["Text ", *TABLE[0][1:]], *TABLE[2:]]),
    "spaces in names": saved([[f" {name} " for name in TABLE[0]], *TABLE[1:]]),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_same_rows(rows_of, way):
    assert rows_of("a.csv", SAVED[way]) == ROWS


@pytest.mark.parametrize("title", ["Tickets\n", "Tickets, March\n\n", "Tickets,\n"])
def test_a_title_above_two_columns_is_passed_over(rows_of, title):
    assert rows_of("a.csv", title + "text,label\na b,x\nc d,y\n")["label"] == ["x", "y"]


def test_one_column_stays_one_column(rows_of):
    texts = ["a; b", "c", "d, e", "f", "g"] * 9
    assert rows_of("a.csv", saved([["text"], *([text] for text in texts)])) == {"text": texts}


def test_names_match_in_any_letter_case_and_take_the_users_spelling(write, tmp_path, stored):
    files = [write("1.csv", "TEXT,Label,Id\na,x,1\n"), write("2.tsv", "id\tlabel\tText\n2\ty\tb\n")]
    corpus = prepare(files, tmp_path / "out", tokenize="text", tokenizer="bytes", classes="label")
    assert stored(corpus) == {"text": [[97], [98]], "label": [0, 1], "Id": [1, 2]}


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.text('ab ,;"\n\t', max_size=40).map("x{}".format)] * 2), min_size=1))
def test_any_values_that_the_csv_module_writes_come_back(rows_of, small_chunks, rows):
    found = rows_of("a.csv", saved([("one", "two"), *rows * 8]), delimiter=",")
    assert list(zip(found["one"], found["two"], strict=True)) == rows * 8


def test_types_are_settled_by_the_last_row_too(rows_of, small_chunks):
    found = rows_of("a.csv", "code,x,flag\n" + "1,2,TRUE\n" * 900 + "007,2.5,false\n")
    assert [found[name][0] for name in found] == ["1", 2.0, True]
    assert [found[name][-1] for name in found] == ["007", 2.5, False]


def test_what_only_looks_like_a_number_or_a_null_stays_text(rows_of):
    cells = {"phone": "+4420", "long": "1" * 25, "country": "NA", "day": "2024-01-02"}
    found = rows_of("a.csv", saved([cells, cells.values()]))
    assert found == {name: [cell] for name, cell in cells.items()}


def test_quotes_in_a_tsv_that_never_quotes_are_text(rows_of):
    texts = ['"Hi" she said', 'a 5" nail', '"open', "plain"]
    content = "text\tn\n" + "".join(f"{text}\t1\n" for text in texts)
    assert rows_of("a.tsv", content)["text"] == texts


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("a,1,extra", "the table has 2 columns and this line 3"),
        ("alone", "the table has 2 columns and this line 1"),
        ('"open,1', "a quote is never closed"),
        ('"a" b,1', "a quoted value does not end at a delimiter"),
        ("a,oops", "field 'n' is 'oops', but holds numbers"),
        ("a,", "field 'n': the value is missing"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(rows_of, small_chunks, last, cause):
    with pytest.raises(DataError, match=rf"a\.csv: line 603: {cause}"):
        rows_of("a.csv", "Title\ntext,n\n" + '"two\nlines",1\n\n' * 200 + last + "\nz,1\n")


@pytest.mark.parametrize(
    ("content", "flag", "options", "expected"),
    [
        ("a;b,c\n1;x,y\n", "--delimiter", {"delimiter": ";"}, {"a": [1], "b,c": ["x,y"]}),
        ("hi,1\nho,2\n", "--names", {"names": ["t", "n"]}, {"t": ["hi", "ho"], "n": [1, 2]}),
        ("hi,x\nho,x\n", "--names", {"names": ["t", "c"]}, {"t": ["hi", "ho"], "c": ["x", "x"]}),
        ("t\nso it goes; on\n", "--skip-lines 0", {"skip_lines": 0}, {"t": ["so it goes; on"]}),
        ("t,2020\na,1\n", "--skip-lines 0", {"skip_lines": 0}, {"t": ["a"], "2020": [1]}),
        (
            "A b,,C\nx,y,z\n1,2,3\n",
            "--skip-lines 1",
            {"skip_lines": 1},
            {"x": [1], "y": [2], "z": [3]},
        ),
        ('t,n\na,"1,234"\n', "--decimal", {"decimal": "."}, {"t": ["a"], "n": [1234]}),
        ('t,n\na,"1,234"\n', "--decimal", {"decimal": ","}, {"t": ["a"], "n": [1.234]}),
        ("t\tn\na\t8,20\n", "--type n=text", {"types": {"n": str}}, {"t": ["a"], "n": ["8,20"]}),
        ("p;n\n0,5;1.500\n", "--decimal", {"decimal": ","}, {"p": [0.5], "n": [1500]}),
        ("p;n\n0.5;1,500\n", "--decimal", {"decimal": "."}, {"p": [0.5], "n": [1500]}),
        ("t\nOh, no\nAh, so\n", "--skip-lines 0", {"skip_lines": 0}, {"t": ["Oh, no", "Ah, so"]}),
        ("t\na\nb, c\nd\ne\n", "--skip-lines", {"skip_lines": 0}, {"t": ["a", "b, c", "d", "e"]}),
        ("t,n\na,1\nb,NA\n", "--fill", {"fill": {"n": "-1"}}, {"t": ["a", "b"], "n": [1, -1]}),
        ('t,n\n"a" b,1\n', "--no-quotes", {"quotes": False}, {"t": ['"a" b'], "n": [1]}),
        ("t,n,\na,1,x\n", "--fields", {"fields": ["n"], "skip_lines": 0}, {"n": [1]}),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(
    rows_of, content, flag, options, expected
):
    with pytest.raises(DataError, match=flag):
        rows_of("a.csv", content)
    assert rows_of("a.csv", content, **options) == expected


def test_a_chosen_type_refuses_to_lose_a_value(rows_of):
    assert rows_of("a.csv", "n\n007\n12.0\n", types={"n": "int8"}) == {"n": [7, 12]}
    for cell in ("300", "1.5", "x"):
        with pytest.raises(DataError, match=f"line 3: field 'n'.*{cell}"):
            rows_of("a.csv", f"n\n1\n{cell}\n2\n", types={"n": "int8"})


def test_an_unknown_field_lists_the_real_ones(rows_of):
    with pytest.raises(ConfigError, match="no field 'txt'; the fields are 'text', 'code'"):
        rows_of("a.csv", saved(), tokenize="txt")


def test_a_column_that_one_file_lacks_is_not_invented(write, tmp_path):
    with pytest.raises(DataError, match=r"2\.csv: line 2: field 'b'"):
        prepare([write("1.csv", "a,b\n1,2\n"), write("2.csv", "a\n3\n")], tmp_path / "out")


def test_a_whole_number_among_floats_is_rounded_only_on_request(rows_of):
    assert rows_of("a.csv", f"n\n0.5\n{10**17}\n") == {"n": [0.5, 1e17]}
    table = f"n\n0.5\n{2**53 + 1}\n"
    with pytest.raises(DataError, match=r"line 3: .* would be rounded.*--type n=float64"):
        rows_of("a.csv", table)
    assert rows_of("a.csv", table, types={"n": "float64"}) == {"n": [0.5, 2.0**53]}


def test_a_mark_that_may_group_thousands_is_judged_by_the_whole_input(rows_of, small_chunks):
    assert rows_of("a.csv", "p;n\n0.25;1.500\n") == {"p": [0.25], "n": [1.5]}
    assert rows_of("a.csv", "p;n\n0,25;1,500\n") == {"p": [0.25], "n": [1.5]}
    assert rows_of("a.csv", "p;n\n0,25;52.5201\n") == {"p": [0.25], "n": [52.5201]}
    assert rows_of("a.csv", "p,n\nx,1.500\n")["n"] == [1.5]
    with pytest.raises(DataError, match=r"line 2: field 'n' is '1\.000'.*--decimal"):
        rows_of("a.csv", "p;n\n" + "1;1.000\n" * 200 + "0,5;7\n", types={"n": "int32"})


def test_lone_quotes_in_a_tsv_swallow_no_rows(rows_of, small_chunks):
    content = "n\tt\n" + "0\tplain\n" * 900 + '1\t"open\n2\tb\n3\t5"\n'
    with pytest.raises(DataError, match="line 902: quotes enclose 3 lines.*--quotes.*--no-quotes"):
        rows_of("a.tsv", content)
    assert rows_of("a.tsv", content, quotes=False)["t"][900:] == ['"open', "b", '5"']
    assert rows_of("a.tsv", content, quotes=True)["t"][900:] == ["open\n2\tb\n3\t5"]


def test_shuffled_row_numbers_are_left_out(rows_of):
    content = ",n\n" + "".join(f"{-row % 99},1\n" for row in range(99))
    assert rows_of("a.csv", content) == {"n": [1] * 99}


def test_names_may_be_joined_by_commas(rows_of):
    content = 'a,b,"c, in kg"\n1,2,3\n'
    assert rows_of("a.csv", content, fields="b,a") == {"b": [2], "a": [1]}
    assert rows_of("a.csv", content, fields="c, in kg") == {"c, in kg": [3]}


def test_one_files_decimal_comma_does_not_settle_anothers(write, tmp_path):
    files = [write("1.csv", "t;n\na;0,5\n"), write("2.csv", 't,n\nb,"1,234"\n')]
    with pytest.raises(DataError, match="--decimal"):
        prepare(files, tmp_path / "out")


def test_spaces_after_commas_are_dropped_when_every_row_quotes_a_comma(rows_of):
    found = rows_of("a.csv", 'text, user\n"Hi, you", ann\n"Bye, then", bob\n')
    assert found == {"text": ["Hi, you", "Bye, then"], "user": ["ann", "bob"]}


@pytest.mark.parametrize("rows", ["1, Bob,\n2, Al\n", "1, Bob\nid, name\n2, Al\n"])
def test_spaces_after_commas_go_with_trailing_commas_and_repeated_headers(rows_of, rows):
    assert rows_of("a.csv", "id, name\n" + rows) == {"id": [1, 2], "name": ["Bob", "Al"]}


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("+1", "-1", [1, -1]),
        ("-1", "+1", [-1, 1]),
        ("0", "+1", [0, 1]),
        ("+2", "-1.5", [2.0, -1.5]),
        ("+2", "+0.5", [2.0, 0.5]),
        ("+1", "+44", ["+1", "+44"]),
        ("+4412345678", "-1", ["+4412345678", "-1"]),
        ("+0100", "-1000", ["+0100", "-1000"]),
    ],
)
def test_a_plus_is_a_sign_only_among_signed_numbers(rows_of, small_chunks, first, last, expected):
    found = rows_of("a.csv", "y,n\n" + f"{first},1234567\n" * 300 + f"{last},1\n" * 99)["y"]
    assert repr([found[0], found[-1]]) == repr(expected)


@pytest.mark.parametrize(
    ("names", "row", "empty"),
    [
        ("a,b", "7,8", ","),
        ("a,b", "7,8", '"",""'),
        ("a,b,c", "7,8,9", " ,"),
        ("a", "7", ""),
        ("a", "7", " "),
    ],
)
def test_an_empty_row_among_others_is_filled_or_counted(
    write, tmp_path, stored, small_chunks, names, row, empty
):
    runs = [names], [row] * 300, [empty] * 2000, [row], [empty], [row], [empty] * 2000
    source = write("a.csv", "".join(f"{line}\n" for run in runs for line in run))
    fill = dict.fromkeys(names.split(","), -1)
    filled = prepare(source, tmp_path / "filled", fill=fill)
    assert stored(filled)["a"] == [7] * 300 + [-1] * 2000 + [7, -1, 7]
    assert filled.dropped == 0
    for number, options in enumerate(
        [{}, {"fill": fill, "keep_blank": False}, {"transform": dict}]
    ):
        corpus = prepare(source, tmp_path / str(number), **options)
        assert (stored(corpus)["a"], corpus.dropped) == ([7] * 302, 2001)


def test_an_empty_row_that_is_only_partly_filled_needs_a_choice(rows_of):
    content, fill = "t,n\na,1\n\n,\nb,\n", {"n": 0}
    with pytest.raises(DataError, match="line 4: all its cells .*--keep-blank.*--no-keep-blank"):
        rows_of("a.csv", content, fill=fill)
    assert rows_of("a.csv", content, fill=fill, keep_blank=True)["t"] == ["a", "", "b"]
    assert rows_of("a.csv", content, fill=fill, keep_blank=False)["t"] == ["a", "b"]
    assert rows_of("a.csv", content, fill=fill, fields="n") == {"n": [1, 0, 0]}


def test_empty_rows_above_a_repeated_header_or_the_totals_are_no_rows(rows_of):
    content = "t,n\na,1\n,\nT,N\nb,2\n,\nTotal,3\n,\n"
    assert rows_of("a.csv", content, keep_blank=True, totals="drop")["n"] == [1, 2]


def test_an_error_below_empty_rows_and_a_repeated_header_names_its_line(rows_of):
    with pytest.raises(DataError, match="line 7: field 'n' is 'oops'"):
        rows_of("a.csv", "t,n\na,1\nT,N\n,\n\nb,2\nc,oops\n")


def test_a_plus_goes_with_commas_in_a_number_and_not_with_spaces(rows_of):
    assert rows_of("a.csv", "t;n\na;+2,5\nb;+3\n")["n"] == [2.5, 3.0]
    assert rows_of("a.csv", "t;n\na;+1,300.5\nb;-3\n")["n"] == [1300.5, -3.0]
    assert rows_of("a.csv", "t;n\na;+34 612 345 678\n")["n"] == ["+34 612 345 678"]
    with pytest.raises(DataError, match="--decimal"):
        rows_of("a.csv", "t;n\na;+1,300\n")


def test_an_empty_line_that_is_kept_in_a_column_of_text_is_empty_or_filled(rows_of):
    assert rows_of("a.csv", "t\nx\n\ny\n", keep_blank=True) == {"t": ["x", "", "y"]}
    assert rows_of("a.csv", "t\nx\n\ny\n", fill={"t": "?"}) == {"t": ["x", "?", "y"]}


def test_a_repeated_header_is_known_in_any_alphabet(rows_of):
    assert rows_of("a.csv", ",été,n\n0,x,1\n,ÉTÉ,N\n1,Éva,2\n")["n"] == [1, 2]

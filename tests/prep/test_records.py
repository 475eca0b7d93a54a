import gzip
import json

import pytest

from shardloader.errors import ConfigError, DataError

RECORDS = [
    {"text": 'é "]}, \n', "day": "2024-01-02", "code": "007", "ids": [1, 2], "meta": {"n": 1}},
    {"meta": {"n": 2.5}, "ids": [], "code": "1", "day": "2024-01-03 10:00:00", "text": ""},
] * 20
ROWS = {name: [r[name] for r in RECORDS] for name in ("text", "day", "code", "ids")}
ROWS["meta.n"] = [1, 2.5] * 20
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED = {
    "lines": LINES,
    "blank lines and CRLF": "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
    "UTF-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(RECORDS, ensure_ascii=False),
    "indented array": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("way", SAVED)
def test_json_in_any_layout_gives_the_same_rows(rows_of, small_chunks, way, name):
    assert rows_of(name, SAVED[way]) == ROWS


def test_the_one_list_of_records_in_an_object_is_the_rows(rows_of):
    assert rows_of("a.json", json.dumps({"version": 1, "data": RECORDS, "n": 40})) == ROWS
    with pytest.raises(DataError, match="unclear what the rows are"):
        rows_of("a.json", json.dumps({"train": RECORDS, "test": RECORDS}))


def test_an_object_of_columns_is_not_taken_for_one_row(rows_of):
    content = '{"a": [1, 2], "b": [3, 4]}'
    with pytest.raises(DataError, match="one row or the columns.*--input-format jsonl"):
        rows_of("a.json", content)
    assert rows_of("a.json", content, input_format="jsonl") == {"a": [[1, 2]], "b": [[3, 4]]}


def test_a_struct_is_not_a_field_and_a_field_needs_a_name(rows_of):
    with pytest.raises(ConfigError, match="no field 'a'; the fields are 'a.b'"):
        rows_of("a.jsonl", '{"a": {"b": "x"}}', tokenize="a")
    with pytest.raises(DataError, match="has no name"):
        rows_of("a.jsonl", '{"": 1, "b": 2}')


def test_bare_values_are_rows_of_one_field(rows_of):
    assert rows_of("a.json", '["a", "b"]') == {"text": ["a", "b"]}
    assert rows_of("a.jsonl", "[1, 2]\n[3]\n") == {"data": [[1, 2], [3]]}


def test_types_are_settled_by_the_last_record_too(rows_of, small_chunks):
    found = rows_of("a.jsonl", '{"n": 1, "v": []}\n' * 100 + '{"N": 0.5, "v": [0.5]}\n')
    assert found == {"n": [1.0] * 100 + [0.5], "v": [[]] * 100 + [[0.5]]}


def test_lists_of_even_lists_keep_their_shape(rows_of):
    rows = [[[1, 2], [3, 4]], [], [[5, 6]]]
    assert rows_of("a.json", json.dumps([{"xy": row} for row in rows])) == {"xy": rows}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"n": 1, "v": [1}', "is not valid JSON"),
        ('{"n": "x", "v": [1]}', "field 'n' is"),
        ('{"n": true, "v": [1]}', "field 'n' is"),
        ('{"n": 123456789012345678901, "v": [1]}', "field 'n' is 1234.* fits no 64-bit"),
        ('{"n": null, "v": [1]}', "field 'n': the value is missing"),
        ('{"v": [1]}', "field 'n': the value is missing"),
        ('{"n": 1, "v": [1, null]}', "field 'v': the value is missing"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(rows_of, small_chunks, name, bad, cause):
    lines = ['{"n": 1, "v": [1]}'] * 100 + [bad, '{"n": 1, "v": [1]}']
    content = "\n" + "\n".join(lines) if name == "a.jsonl" else "[\n" + ",\n".join(lines) + "]"
    with pytest.raises(DataError, match=f"line 102: {cause}"):
        rows_of(name, content)


def test_an_array_that_is_cut_short_is_refused(rows_of):
    with pytest.raises(DataError, match="not valid JSON where it ends"):
        rows_of("a.json", '[{"a": 1}, {"a": 2}')


def test_a_troublesome_field_can_be_left_out_filled_or_kept_as_text(rows_of):
    content = '{"a": 1, "b": 1, "c": [{"k": 1}], "v": [1]}\n{"a": 2, "b": "x"}\n'
    assert rows_of("a.jsonl", content, fields="a") == {"a": [1, 2]}
    options = {"types": {"b": "text", "c": "text"}, "fill": {"c": "", "v": 0}}
    assert rows_of("a.jsonl", content, **options) == {
        "a": [1, 2],
        "b": ["1", "x"],
        "c": ['[{"k": 1}]', ""],
        "v": [[1], []],
    }
    with pytest.raises(DataError, match="line 1: field 'c'.*--type c=text"):
        rows_of("a.jsonl", '{"c": [{"k": 1}]}\n')


def test_half_a_surrogate_pair_is_reported(rows_of):
    with pytest.raises(DataError, match="line 2: field 't' holds half of a surrogate pair"):
        rows_of("a.jsonl", '{"t": "a"}\n{"t": "\\ud83d"}\n')


def test_an_integer_among_floats_is_not_rounded(rows_of):
    assert rows_of("a.jsonl", f'{{"n": {10**17}}}\n{{"n": 0.5}}\n') == {"n": [1e17, 0.5]}
    with pytest.raises(DataError, match=r"line 2: .* 9007199254740993.*--type n=text"):
        rows_of("a.jsonl", f'{{"n": {2**53 + 1}}}\n{{"n": 0.5}}\n')


def test_half_a_surrogate_pair_in_a_name_is_reported_with_its_line(rows_of):
    with pytest.raises(DataError, match=r"line 2: the name .* half of a surrogate pair"):
        rows_of("a.jsonl", '{"a": 1}\n{"a": 1, "\\ud800": 1}\n')


MEASURE = """
import sys, pyarrow, shardloader as sl
try:
    print(sl.prepare("a.jsonl", "out", workers=1, **eval(sys.argv[1])).rows)
except sl.DataError as error:
    print(error)
print(pyarrow.default_memory_pool().max_memory() >> 20)
"""


@pytest.mark.parametrize(
    ("shape", "options", "outcome"),
    [
        ('{"k%d": 1}', {"fields": "t"}, "6000"),
        ('{"k%d": 1}', {"types": {"v": "text"}}, "6000"),
        ('{"k%d": 1}', {}, "--type v=text"),
        ('[{"k%d": 1}]', {}, "--type v=text"),
    ],
)
def test_ever_new_keys_take_little_memory(write, run_script, shape, options, outcome):
    write("a.jsonl", "".join(f'{{"t": "a", "v": {shape % n}}}\n' for n in range(6000)))
    said, mebibytes = run_script(MEASURE, options).split("\n")
    assert said == outcome or f"{outcome} " in said
    assert int(mebibytes) < 30


def test_many_rare_keys_can_all_be_filled(rows_of):
    content = "".join(f'{{"k{n}": 1}}\n' for n in range(300))
    found = rows_of("a.jsonl", content, fill={f"k{n}": 0 for n in range(300)})
    assert found["k7"] == [row == 7 for row in range(300)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"k":', "}")])
@pytest.mark.parametrize("depth", [500, 200_000])
def test_a_record_has_a_limit_on_its_depth(rows_of, name, opening, closing, depth):
    deep = opening * depth + "1" + closing * depth
    lines = ['{"n": 1, "v": null}'] * 3000 + [f'{{"n": 2, "v": {deep}}}']
    content = "\n".join(lines) if name == "a.jsonl" else "[" + ",\n".join(lines) + "]"
    with pytest.raises(DataError, match="line 3001: the record is nested more than 500 deep"):
        rows_of(name, content + "\n", fill={"v": 0})


def test_a_stored_list_has_a_limit_on_its_depth(rows_of):
    def nested(depth):
        return "[" * depth + "1" + "]" * depth

    assert rows_of("a.jsonl", f'{{"v": {nested(31)}}}') == {"v": [json.loads(nested(31))]}
    for depth in (32, 499):
        content = f'{{"n": 1, "v": {nested(depth)}}}'
        with pytest.raises(DataError, match="field 'v' has lists nested more than 31 deep"):
            rows_of("a.jsonl", content)
        assert rows_of("a.jsonl", content, fields="n") == {"n": [1]}
        assert rows_of("a.jsonl", content, types={"v": "text"})["v"] == [nested(depth)]


def test_of_two_faults_the_earlier_is_reported_although_threads_read_ahead(rows_of, small_chunks):
    content = b'{"a": 1}\n{"a": \n' + b'{"a": 1}\n' * 60 + b'{"a": "\xff"}\n'
    with pytest.raises(DataError, match="line 2: is not valid JSON"):
        rows_of("a.jsonl", content, workers=4)


@pytest.mark.parametrize("second", ["[[1, 2, 3]]", "[[1, 2], [3]]", "[[]]"])
def test_inner_lists_of_unlike_length_are_refused_with_their_line(rows_of, second):
    with pytest.raises(DataError, match=r"line \d.*'a'"):
        rows_of("a.jsonl", f'{{"a": [[1, 2]]}}\n{{"a": {second}}}\n')


@pytest.mark.parametrize(
    ("first", "second"),
    [("[true]", "[1.5]"), ("[1.5]", "[true]"), ("[[1.5]]", "[[false]]"), ("[2.5]", "[1.5, true]")],
)
def test_true_is_no_number_inside_a_list_either(rows_of, first, second):
    content = f'{{"v": {first}}}\n{{"v": {second}}}\n'
    with pytest.raises(DataError, match="line 2: field 'v' is .*--type v=text"):
        rows_of("a.jsonl", content)
    assert rows_of("a.jsonl", content, types={"v": "text"}) == {"v": [first, second]}

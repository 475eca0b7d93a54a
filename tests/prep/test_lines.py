import bz2
import gzip
import lzma
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest

from shardloader import prepare
from shardloader.errors import ConfigError, DataError
from shardloader.prep.read import text

LINES = ["café one", '  "two", 007', "三 \u2028 still three"]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.rstrip("\n"), id="no final line end"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param("\n" + CLEAN.replace("\n", "\n \t\n\n"), id="blank lines"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\n\ufeff", 1), id="marks of joined files"),
        *(pytest.param(CLEAN.encode(e), id=e) for e in ("utf-16", "utf-32")),
        pytest.param(f"\ufeff{CLEAN}".encode("utf-16-be"), id="utf-16-be"),
        pytest.param(
            gzip.compress(CLEAN[:3].encode()) + gzip.compress(CLEAN[3:].encode()), id="gz"
        ),
        pytest.param(pa.compress(CLEAN.encode("utf-16"), "zstd", asbytes=True), id="zstd"),
        pytest.param(bz2.compress(CLEAN.encode()), id="bz2"),
        pytest.param(lzma.compress(CLEAN.encode()), id="xz"),
    ],
)
def test_text_as_people_save_it_gives_the_same_rows(rows_of, content):
    assert rows_of("a.txt", content) == {"text": LINES}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rows_do_not_depend_on_where_chunks_end(rows_of, small_chunks, encoding):
    lines = [f"é{n}" + "👍" * (n % 90) for n in range(200)]
    assert rows_of("a.txt", "\r\n".join(lines).encode(encoding)) == {"text": lines}


def test_blank_lines_can_be_kept_and_first_lines_skipped(rows_of):
    assert rows_of("a.txt", "title\na\n\nb\n", keep_blank=True, skip_lines=1) == {
        "text": ["a", "", "b"]
    }


def test_another_encoding_is_reported_with_its_line_and_settled_by_the_flag(rows_of, small_chunks):
    content = ("plain\n" * 300 + "café\n").encode("cp1252")
    with pytest.raises(DataError, match=r"a\.txt: line 301: byte 0xe9 .*--encoding"):
        rows_of("a.txt", content)
    assert rows_of("a.txt", content, encoding="cp1252")["text"][-1] == "café"


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_compressed_file_that_is_cut_short_is_refused(rows_of, codec):
    with pytest.raises(DataError, match="cut short"):
        rows_of("a.txt", pa.compress(CLEAN.encode() * 50, codec, asbytes=True)[:-9])


def test_a_line_past_the_limit_is_refused(rows_of, small_chunks, monkeypatch):
    monkeypatch.setattr(text, "RECORD_LIMIT", 1000)
    with pytest.raises(DataError, match="line 2: a row is longer than the limit"):
        rows_of("a.txt", "short\n" + "x" * 5000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no rows"), (b"\n \n", "no rows"), (b"PK\x03\x04xl", "Office"), (b"%PDF-1.7", "PDF")],
)
def test_a_file_without_text_is_refused_and_leaves_nothing(write, tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        prepare(write("a.txt", content), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_folders_and_globs_are_read_in_natural_order(write, tmp_path, stored):
    for name in ("a10.txt", "a2.txt", "README.txt"):
        write(name, name)
    for number, source in enumerate([tmp_path, tmp_path / "a*.txt"]):
        assert stored(prepare(source, tmp_path / f"out{number}")) == {"text": ["a2.txt", "a10.txt"]}
    write("b.csv", "x\n1\n")
    with pytest.raises(ConfigError, match="several formats"):
        prepare(tmp_path, tmp_path / "mixed")


def test_urls_are_inputs_too(write, tmp_path, stored):
    write("a b.txt.gz", gzip.compress(CLEAN.encode()))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            corpus = prepare([f"{site}/a%20b.txt.gz", f"file://{tmp_path}/*.gz"], tmp_path / "out")
            with pytest.raises(DataError, match=r"missing\.txt"):
                prepare(f"{site}/missing.txt", tmp_path / "other")
        finally:
            server.shutdown()
    assert stored(corpus) == {"text": LINES * 2}


def test_pairs_stay_aligned_around_blank_lines(write, tmp_path, stored, small_chunks):
    src = [f"s{n}" if n % 7 else "" for n in range(300)]
    tgt = [f"a longer line {n}" if n % 5 else "" for n in range(300)]
    files = {
        "src": write("a.en", "\r\n".join(src) + "\n\n\n"),
        "tgt": write("a.de", "\n".join(tgt)),
    }
    found = stored(prepare(files, tmp_path / "out"))
    pairs = [pair for pair in zip(src, tgt, strict=True) if any(pair)]
    assert list(zip(found["src"], found["tgt"], strict=True)) == pairs


def test_pairs_of_unlike_length_give_both_counts(write, tmp_path, small_chunks):
    files = {"src": write("a.en", "x\n" * 500), "tgt": write("a.de", "y\n" * 3)}
    with pytest.raises(DataError, match=r"a\.en has 500 lines, .*a\.de has 3 lines"):
        prepare(files, tmp_path / "out")


@pytest.mark.parametrize(
    "lines", [["abc\0def", "ghi\0jkl"], ["ab\0", "cd\0"], ["ab\0cd\0\0e", "f"]]
)
def test_nul_characters_never_turn_utf8_into_utf16(rows_of, lines):
    assert rows_of("a.txt", "\n".join([*lines * 9, ""])) == {"text": lines * 9}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("lines", [["one line"], ["да", "нет", "мы"]])
def test_utf16_without_a_mark_needs_the_flag(rows_of, lines, encoding):
    content = "\n".join(lines).encode(encoding)
    with pytest.raises(DataError, match="zero bytes.*--encoding"):
        rows_of("a.txt", content)
    assert rows_of("a.txt", content, encoding=encoding) == {"text": lines}


def test_the_given_encoding_is_for_the_files_without_a_mark(write, tmp_path, stored):
    files = [write(f"{e}.txt", "café".encode(e)) for e in ("cp1252", "utf-8-sig", "utf-16")]
    assert stored(prepare(files, tmp_path / "out", encoding="cp1252")) == {"text": ["café"] * 3}

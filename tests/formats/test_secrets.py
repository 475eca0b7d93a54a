"""Passwords and tokens in URLs are shown nowhere, and downloads are private to their user."""

import io
import json
import os
import stat
import tarfile
import traceback

import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.errors import redacted

SECRET = "MADEUP"


@pytest.fixture
def url(web):
    """Gives the URL of a file, with a password and a token."""
    with sl.ShardWriter(web.root / "c", shard_rows=4) as writer:
        writer.write_batch({"x": np.arange(8)})
    np.arange(16, dtype=np.uint16).tofile(web.root / "t.bin")
    (web.root / "a.jsonl").write_text('{"x": 1}\n')
    (web.root / "f/cat").mkdir(parents=True)
    (web.root / "f/cat/a.txt").write_text("a")
    with tarfile.open(web.root / "a.tar", "w") as tar:
        tar.add(web.root / "f/cat/a.txt", "a.txt")
    return lambda name: f"{web.url.replace('//', f'//bob:{SECRET}@')}/{name}?token={SECRET}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ftp://bob:p@ss@h/a", "ftp://***@h/a"),
        ("s3://key:a/b?c@bucket/a", "s3://***@bucket/a"),
        ("https://bob:12345@h/a", "https://***@h/a"),
        ("az://c/a?sv=1&sig=x: gone", "az://c/a?***: gone"),
        ("not ['https://bob:cut; give", "not ['https://*** give"),
        ("s3://b/part-?.npy", None),
        ("http://h:80/a@2x.png", None),
        ("http://[::1]:80/a@2x.png", None),
        ("hf://datasets/u/d@main/a", None),
        ("zip://a.npy::s3://b/a@1.zip", None),
    ],
)
def test_what_counts_as_a_secret(text, shown):
    assert redacted(text) == (shown or text)


def fail(row):
    raise KeyError("x")


def test_sources_and_loaders_show_no_secret(url, caplog):
    corpus = url("c")
    sources = [
        *(corpus, url("a.tar"), sl.Files(url("f/")), sl.Select(corpus, np.arange(4))),
        *(
            sl.Tokens(url("t.bin"), 4, dtype="uint16"),
            sl.Documents(url("t.bin"), eos=3, dtype="uint16"),
        ),
        *(sl.Weighted(corpus, np.ones(8)), sl.Mix([(corpus, 1)]), sl.Mix({"a": (corpus, 1)})),
    ]
    shown = [repr(source) for source in sources[2:]]
    assert all("***@127.0.0.1" in text for text in shown)
    for source in sources:
        with sl.load(source, 1, workers=0, steps=sl.Steps(1, total=2)) as loader:
            shown += map(repr, [next(iter(loader)), loader, loader.pipe, loader.stats()])
            shown += [repr(loader.trace(0)), json.dumps(loader.state_dict())]
        with pytest.raises(KeyError) as caught:
            list(sl.load(source, 1, workers=0, transform=fail, steps=sl.Steps(1, total=2)))
        shown += traceback.format_exception(caught.value)
    assert not [text for text in [*shown, caplog.text] if SECRET in text]


def test_graphs_and_profiles_show_no_secret(url, tmp_path, caplog):
    shown = []
    for source in (url("c"), sl.Files(url("f/"))):
        with sl.load(source, 2) as loader:
            profile = sl.debug.profile(loader, 2)
            profile.to_chrome_trace(tmp_path / "trace.json")
            sl.debug.print_graph(loader, file=(graph := io.StringIO()))
            shown += [repr(profile), profile.to_html(), (tmp_path / "trace.json").read_text()]
            shown += [graph.getvalue(), repr(loader), json.dumps(loader.state_dict())]
    assert not [text for text in [*shown, caplog.text] if SECRET in text]


@pytest.mark.extras
@pytest.mark.parametrize(
    "command",
    [
        "inspect c",
        "inspect c --json",
        "inspect f/ --files --json",
        "inspect t.bin --dtype uint16",
        "inspect a.tar",
        "inspect nothing",
        "inspect c --unknown c",
        "index c",
        "verify c",
        "verify t.bin",
        "profile c --steps 1",
        "prep a.jsonl --out OUT",
    ],
)
def test_commands_show_and_store_no_secret(url, tmp_path, capsys, caplog, command):
    names = {name: url(name) for name in ("c", "f/", "t.bin", "a.tar", "a.jsonl", "nothing")}
    names["OUT"] = str(tmp_path / "out")
    main([names.get(word, word) for word in command.split()])
    printed = "".join(capsys.readouterr()) + caplog.text
    assert printed and SECRET not in printed
    for path in [*tmp_path.glob("out/**/*"), *tmp_path.glob("cache/**/*")]:
        assert SECRET not in path.name
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


def test_the_cache_is_private_also_if_it_was_made_before(url, tmp_path, loaded):
    folder = tmp_path / "cache/downloads"
    for _ in range(2):
        loaded(url("c"))
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        folder.chmod(0o755)


def test_the_cache_of_another_user_is_left_alone(url, tmp_path, monkeypatch, loaded, downloads):
    (tmp_path / "cache/downloads").mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert loaded(url("c")) == {"x": list(range(8))}
    assert not downloads() and len(list(tmp_path.glob("cache/downloads-54321/*.npz"))) == 2

"""What real stores do, played by servers on loopback."""

import hashlib
import io
import json
import os
import traceback
import zipfile
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import shardloader as sl
from shardloader.errors import DataError, RefusedError, redacted
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import read
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.storage.remote import details
from shardloader.formats.tokens import describe_tokens, read_tokens


@pytest.fixture
def answer(web):
    """Lets a function of the request answer it with (status, headers, body), or leave it be."""

    def install(reply):
        class Handler(web.RequestHandlerClass.func):
            def parse_request(self):
                if not super().parse_request():
                    return False
                if (found := reply(self)) is None:
                    return True
                status, headers, body = found
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)
                return False

        web.RequestHandlerClass = lambda *args: Handler(*args, directory=web.root)

    return install


@pytest.fixture
def folder(web):
    with sl.ShardWriter(web.root / "c", shard_rows=2) as writer:
        writer.write_batch({"data": np.arange(4)})
    return web.root / "c"


def hub_settings(web):
    """An environment in which the Hugging Face Hub is this server."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    ours = {"HF_ENDPOINT": web.url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(web.root)}
    return kept | ours


def npy(*values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://h/my data/a?t=x&u=y: gone", "http://h/my data/a?***: gone"),
        (
            "url='https://me:pw@h/a?t=x'; https://h/b?y",
            "url='https://***@h/a?***'; https://h/b?***",
        ),
        ("zip://a::https://h/a.zip?t=x", "zip://a::https://h/a.zip?***"),
        ("hf://datasets/a/b@main/part-?.npy", "hf://datasets/a/b@main/part-?.npy"),
    ],
)
def test_secrets_are_taken_out_of_urls(text, shown):
    assert redacted(text) == redacted(shown) == shown


@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_failed_transfer_shows_no_token(web, answer, caplog, status):
    answer(lambda request: (status, {}, b""))
    url = f"{web.url}/a.npy?token=sesame"
    with pytest.raises((OSError, DataError), match=str(status)) as caught:
        details(url)
    assert "sesame" not in caplog.text + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fault", [404, 503, "garble"])
def test_an_error_names_its_shard_once_and_without_the_token(web, folder, caplog, fault):
    web.faults = [fault] * 50
    url = f"{web.url}/c/?token=sesame"
    with pytest.raises(DataError) as caught, sl.load(url, 4, workers=0) as loader:
        list(loader)
    assert str(caught.value).count("shard-00000.npz?***: ") == 1
    shown = [caplog.text, repr(caught.value), *traceback.format_exception(caught.value)]
    assert "sesame" not in "".join(shown)


def test_a_forbidden_manifest_is_an_error_a_warning_or_just_not_there(web, folder, answer, caplog):
    answer(lambda request: (403, {}, b"") if "manifest" in request.path else None)
    with pytest.raises(DataError, match="the manifest cannot be read.*403"):
        list_shards(f"{web.url}/c")
    (folder / "manifest.json").unlink()
    assert len(list_shards(f"{web.url}/c")) == 2
    assert not caplog.text
    web.index_pages = False
    list_shards([f"{web.url}/c/shard-0000{n}.npz?Signature={n}" for n in range(2)])
    (warning,) = caplog.messages
    assert "cannot be checked against their checksums" in warning


def test_a_signed_redirect_is_followed_to_the_letter(web, answer, rows_of):
    signed = "/store/a%3Ab.npy?Signature=a%2Fb%7E"

    def reply(request):
        if request.path == "/a.npy":
            return 302, {"Location": web.url + signed}, b""
        return (200, {}, npy(7)) if request.path == signed else (403, {}, b"")

    answer(reply)
    assert rows_of(f"{web.url}/a.npy") == {"data": [7]}


def test_a_url_that_is_signed_anew_is_the_same_file(web, rows_of):
    np.save(web.root / "a.npy", [7])
    for query in ("id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=b"):
        assert rows_of(f"{web.url}/a.npy?{query}") == {"data": [7]}
    assert [path.partition("?")[2][:4] for path, _ in web.served] == ["id=1", "id=2"]


def test_a_proxy_is_used(web, answer, rows_of, monkeypatch):
    # The server is its own proxy: only a request to a proxy names the whole URL.
    answer(lambda request: (200, {}, npy(7)) if request.path.startswith("http://") else None)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    assert rows_of(f"{web.url}/a.npy") == {"data": [7]}


def write_zip(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.bin", content)


@pytest.mark.parametrize("cap", ["1G", "1K"])
@pytest.mark.parametrize("good_requests", [0, 2, 5, 8])
def test_an_archive_on_a_server_is_tried_again(web, monkeypatch, cap, good_requests):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", cap)
    tokens = np.arange(50_000)
    write_zip(web.root / "all.zip", tokens.tobytes())
    web.head_faults, web.faults = 1, [None] * good_requests + [503, "drop", None, "hang up"]
    url = f"zip://a.bin::{web.url}/all.zip"
    assert describe_tokens(url, "i8", 0)[0] == len(tokens)
    np.testing.assert_array_equal(read_tokens(url, 5, 40_000, "i8", 0), tokens[5:40_000])


def test_a_changed_member_of_an_archive_is_read_again(tmp_path, downloads, rows_of):
    for value in (1, 2):
        write_zip(tmp_path / "all.zip", npy(value))
        assert rows_of(f"zip://a.bin::file://{tmp_path}/all.zip") == {"data": [value]}


def test_a_shard_too_large_for_the_cache_is_never_skipped(web, folder, monkeypatch):
    web.ranges = False
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "10")
    shard = list_shards(f"{web.url}/c")[0]
    with pytest.raises(RefusedError, match="raise SHARDLOADER_CACHE_BYTES"):
        read(shard.path, 0, 2, ReadOptions(), shard.info)


@pytest.mark.extras
@pytest.mark.parametrize("may_list", [True, False])
def test_an_s3_reader_that_is_limited_to_a_prefix(web, folder, answer, run_script, may_list):
    def reply(request):
        url = urlsplit(request.path)
        file = web.root / url.path.removeprefix("/bucket/")
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        if may_list and prefix.startswith("c/"):
            paths = folder.iterdir() if prefix == "c/" else []
            keys = (f"<Key>c/{p.name}</Key><Size>{p.stat().st_size}</Size>" for p in paths)
            body = "".join(f"<Contents>{key}</Contents>" for key in keys)
            return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode()
        if not url.query and file.is_file():
            return 200, {"ETag": '"1"'}, file.read_bytes()
        return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"

    answer(reply)
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings |= {"AWS_ENDPOINT_URL": web.url, "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
    settings |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    source = """
        import shardloader as sl
        for url in ("c", "c/", "c/*.npz", "other"):
            try:
                print([b["data"].tolist() for b in sl.load(f"s3://bucket/{url}", 4, workers=0)])
            except sl.DataError as error:
                print("cannot be listed" in str(error))
    """
    expected = ["[[0, 1, 2, 3]]"] * 3 + ["True"]
    assert run_script(source, env=settings).split("\n") == expected
    if may_list:
        (folder / "manifest.json").unlink()
        assert run_script(source, env=settings).split("\n") == expected


@pytest.mark.extras
def test_the_hub_is_asked_once_a_folder_and_a_changed_file_is_read_again(web, answer, script):
    files, calls = {f"s{n}.npy": npy(n) for n in range(8)}, []

    def reply(request):
        path = urlsplit(request.path).path
        if not path.startswith("/api/"):
            return 200, {}, files[path.rpartition("/")[2]]
        calls.append(path)
        found = {"id": "a/b", "sha": "0" * 40}
        if "/tree/" in path:
            found = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()

    answer(reply)
    source = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from shardloader.formats.info import ReadOptions
        from shardloader.formats.storage.listing import list_shards
        from shardloader.formats.shards import read

        def value(shard):
            return int(read(shard.path, 0, 1, ReadOptions())["data"].array[0])

        for _ in sys.stdin:
            with ThreadPoolExecutor(4) as pool:
                print(*pool.map(value, list_shards("hf://datasets/a/b")), flush=True)
    """
    process = script(source, env=hub_settings(web))
    for last in (7, 9):
        files["s7.npy"] = npy(last)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == f"0 1 2 3 4 5 6 {last}\n"
    assert len([path for path in calls if "/datasets/" in path]) == 4


@pytest.mark.extras
def test_a_file_on_the_hub_is_downloaded_in_one_request(web, answer, script):
    ranges, data = [], bytes(16 << 20)

    def reply(request):
        if "/resolve/" in request.path:
            ranges.append(request.headers["Range"])
            return 200, {}, data
        tree = [{"type": "file", "path": "a.bin", "size": len(data), "oid": "1"}]
        found = tree if "/tree/" in request.path else {"id": "a/b", "sha": "0"}
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()

    answer(reply)
    source = """
        import os
        from shardloader.formats.shards import local_copy

        with local_copy("hf://datasets/a/b/a.bin") as path:
            print(os.path.getsize(path))
    """
    out, err = script(source, env=hub_settings(web)).communicate(timeout=120)
    assert (out, ranges) == (f"{len(data)}\n", [None]), err

import contextlib
import functools
import http.server
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.formats.storage import remote


@pytest.fixture
def read_all():
    """Reads a whole shard, and checks that its columns are what `describe` said they are."""

    def read_all(path, **options):
        options = ReadOptions(**options)
        info = describe(str(path), options)
        columns = read(str(path), 0, info.rows, options, info)
        assert {name: column.type for name, column in columns.items()} == info.schema
        assert all(len(column) == info.rows for column in columns.values())
        assert sum(info.blocks) == info.rows
        return columns

    return read_all


@pytest.fixture
def rows_of(read_all):
    """A whole shard as lists of plain Python values."""

    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def rows_of(path, **options):
        return {name: list(map(plain, rows)) for name, rows in read_all(path, **options).items()}

    return rows_of


@pytest.fixture
def loaded():
    """Each field of a source as `sl.load` delivers it: plain values, without padding."""

    def loaded(source, batches=1000, **settings):
        found = {}
        with sl.load(source, batches, **{"workers": 0, **settings}) as loader:
            for batch in loader:
                lengths = {
                    n: batch.pop(f"{n}_length") for n in list(batch) if f"{n}_length" in batch
                }
                for name, rows in batch.items():
                    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
                    if name in lengths:
                        rows = [row[:n] for row, n in zip(rows, lengths[name], strict=True)]
                    found.setdefault(name, []).extend(rows)
        return found

    return loaded


@pytest.fixture
def write(tmp_path):
    """Writes columns to a file under `tmp_path`: Parquet, unless the name says otherwise."""

    def write(name, **columns):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pa.table(columns)
        if path.suffix in (".arrow", ".arrows"):
            new = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
            with new(str(path), table.schema) as writer:
                writer.write_table(table)
        else:
            pq.write_table(table, path)
        return path

    return write


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """An empty download cache, and retries that do not wait."""
    monkeypatch.setenv("SHARDLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "FIRST_DELAY_SECONDS", 0)
    return lambda: [path for path in tmp_path.glob("cache/downloads/*") if path.name[0] != "."]


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, and misbehaves as the server's `faults` say, one fault a request."""

    def log_message(self, *args):
        pass

    def end_headers(self):
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def list_directory(self, path):
        return super().list_directory(path) if self.server.index_pages else self.send_error(403)

    def do_HEAD(self):
        if self.server.head_faults:
            self.server.head_faults -= 1
            return self.send_error(503)
        return super().do_HEAD()

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        if not file.is_file() or file.name == "manifest.json":
            return super().do_GET()
        data, status = file.read_bytes(), 200
        fault = server.faults.pop(0) if server.faults else None
        if server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data, status = data[first : last + 1], 206
        server.served.append((self.path, len(data)))
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault != "hang up":
            self.send_response(status)
            if fault != "drop unsized":
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            half = len(data) // 2
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[:half])
                if callable(fault):
                    fault()
                if fault not in ("drop", "drop unsized"):
                    self.wfile.write(data[half:][::-1] if fault == "garble" else data[half:])
        return None


@pytest.fixture
def web(tmp_path, downloads):
    """An HTTP server on loopback for the folder `web.root`, at `web.url`."""
    root = tmp_path / "www"
    root.mkdir()
    handler = functools.partial(Handler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
        server.faults, server.head_faults, server.served = [], 0, []
        server.retry_after = None
        server.ranges = server.index_pages = True
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()

"""The download cache under threads and forks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from shardloader.formats.storage.cache import DownloadCache


@pytest.mark.parametrize("cap", [100_000, 2_500])
def test_threads_share_downloads_and_keep_what_they_hold(downloads, monkeypatch, cap):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", str(cap))
    fetched, start = [], threading.Barrier(6)

    def read_all(seed):
        start.wait()
        for number in np.random.default_rng(seed).permutation(80) % 8:
            content = b"%d" % number * 1000

            def download(target, number=number, content=content):
                fetched.append(number)
                Path(target).write_bytes(content)

            with DownloadCache().hold(f"file{number}", 1000, download) as path:
                os.sched_yield()
                assert Path(path).read_bytes() == content

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(read_all, range(6)))
    assert (len(fetched) == 8) == (cap == 100_000)
    with DownloadCache().hold("last", 2000, lambda target: Path(target).write_bytes(bytes(2000))):
        assert sum(path.stat().st_size for path in downloads()) == (10_000 if cap > 2500 else 2000)


def test_a_child_forked_during_a_download_holds_no_lock(downloads, run_script):
    source = """
        import os, signal, threading, warnings
        from pathlib import Path
        from shardloader.formats.storage.cache import DownloadCache

        warnings.simplefilter("ignore")  # of forking beside a thread
        os.environ["SHARDLOADER_CACHE_BYTES"] = "15"
        begun, forked = threading.Event(), threading.Event()

        def write(target):
            begun.set()
            forked.wait()
            Path(target).write_bytes(bytes(10))

        def use(name):
            with DownloadCache().hold(name, 10, write) as path:
                return sorted(file.name for file in Path(path).parent.glob("[!.]*"))

        thread = threading.Thread(target=use, args="a")
        thread.start()
        begun.wait()
        (done, say_done), (end, say_end) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            signal.alarm(60)
            os.close(say_end)
            use("a")  # waits for the parent's download
            os.close(say_done)
            os.read(end, 1)
            os._exit(0)
        os.close(say_done)
        forked.set()
        thread.join()
        os.read(done, 1)
        print(use("b"))
        os.close(say_end)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(source) == "['b']\n0"


def test_a_forked_child_leaves_its_parents_connections_alone(web, run_script):
    np.save(web.root / "a.npy", [1])
    source = """
        import gc, os, sys, warnings
        from shardloader.formats.storage import remote

        warnings.simplefilter("ignore")
        os.environ["SHARDLOADER_RETRIES"] = "0"
        remote._SILENCE_SECONDS = 10
        remote.details(sys.argv[1])
        if not (child := os.fork()):
            remote.details(sys.argv[1])
            gc.collect()
            os._exit(0)
        print(os.waitpid(child, 0)[1], remote.details(sys.argv[1])["size"])
    """
    ports = []

    class KeepAlive(web.RequestHandlerClass.func):
        protocol_version = "HTTP/1.1"

        def send_head(self):
            ports.append((self.command, self.client_address[1]))
            return super().send_head()

    web.RequestHandlerClass = lambda *args: KeepAlive(*args, directory=web.root)
    assert run_script(source, f"{web.url}/a.npy") == "0 136"
    assert web.served == []  # fsspec sends a GET after a HEAD that times out
    assert ports[0] == ports[2] != ports[1]

"""A profile names the cause of a stall. Planted costs are large, and tests fix the cores."""

import functools
import http.server
import io
import re
import threading
import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl
from shardloader import debug, pipes
from shardloader.cli import main
from shardloader.debug.profiling.advice import advise
from shardloader.debug.profiling.usage import Usage

ROWS = {"x": np.arange(16)}


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    def set_cores(count):
        monkeypatch.setattr("shardloader.debug.profiling.profile.available_cores", lambda: count)

    set_cores(2)
    return set_cores


def computing(seconds):
    def augment(row):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
        return row

    return augment


def advice_on(loader, stage):
    """The first advice if `stage` held the loop up, computing. The rest is measured."""
    profile = debug.profile(loader)
    report, name = profile._recorder.report(), f"iter.Loader{stage}"
    stages = [
        replace(s, delay_seconds=report.seconds * (s.name == name), computing=1.0)
        for s in report.stages
    ]
    return advise(replace(report, stages=stages), profile._recorder.loaders, 2)[0]


def settings_in(advice):
    return eval("dict({})".format(re.search(r"`(\w+=[^`]+)`", advice)[1]))


# Workers


def test_a_transform_gets_a_worker_for_each_core_and_then_no_setting(cores, monkeypatch):
    profile = debug.profile(sl.load(ROWS, 2, transform=computing(0.02), workers=(0, 2)))
    assert profile.bottleneck.computing > 0.5
    monkeypatch.setattr(Usage, "shares", lambda *_: (1.0, 0.0))  # as on a quiet machine
    assert profile.advice[0].startswith("`augment` holds the loop up")
    assert "No setting would help, since every core has a worker" in profile.advice[0]
    assert "vectorised `batch_transform`" in profile.advice[0]
    cores(6)
    assert "Add workers: `workers=(0, 6)`" in profile.advice[0]
    cores(1)
    assert "`workers=(0, 1)`: 2 are too many for 1 core" in profile.advice[0]


def test_a_pipes_workers_are_not_doubled_past_the_cores(cores, monkeypatch):
    profile = debug.profile(pipes.iterable(range(12)).map(computing(0.03), workers=1))
    assert profile.bottleneck.computing > 0.5
    monkeypatch.setattr(Usage, "shares", lambda *_: (1.0, 0.0))
    assert "add workers: `workers=2`" in profile.advice[0]
    cores(1)
    assert "No setting would help" in profile.advice[0]


def test_a_slow_trainer_is_told_that_no_setting_would_help():
    with sl.load(ROWS, 8, workers=0) as loader:
        profile = debug.profile(loader, live=True)
        for _ in profile:
            time.sleep(0.5)
    assert profile.advice[0].startswith("The training loop takes")
    assert "no setting would help" in profile.advice[0]


# Datasets


class Database:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 8

    def __getitem__(self, row):
        time.sleep(self.seconds)
        return {"x": row}


def test_a_getitem_that_waits_gets_more_workers_than_cores():
    (advice, *_) = debug.profile(sl.load(Database(0.06), 2, workers=0)).advice
    assert advice.startswith("`Database.__getitem__` takes")
    assert "mostly waiting. Add workers: `workers=(0, 8)`" in advice
    assert "`__getitems__`" in advice


def test_a_datasets_transform_is_told_from_its_getitem():
    def augment(item):
        time.sleep(0.06)
        return item

    profile = debug.profile(sl.load(Database(0), 2, transform=augment, workers=0))
    assert str(profile.bottleneck) == "iter.Loader/batch(Database.__getitem__, augment)"
    assert profile.bottleneck.functions["Database.__getitem__"] < 0.48
    assert profile.advice[0].startswith("`augment` takes")


# Storage


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """Four shards of 1 MiB each, once decoded."""
    folder = tmp_path_factory.mktemp("compressed")
    for shard in range(4):
        np.savez_compressed(folder / f"{shard}.npz", x=np.zeros((256, 1024), np.float32))
    assert main(["index", str(folder)]) == 0
    return folder


def test_compressed_shards_are_to_be_rewritten(compressed):
    advice = advice_on(sl.load(compressed, 256), "/load")
    assert advice.startswith("Decoding compressed shards")
    assert "rewrite them uncompressed with `shardloader prep" in advice
    assert "Only the first epoch pays" in advice


@pytest.mark.parametrize("fault", [{"memory_budget": 3 << 20}, {"cache": False}])
def test_the_advised_cache_holds_every_shard(compressed, fault):
    def misses(**settings):
        with sl.load(compressed, 256, window=256, workers=0, **settings) as loader:
            assert len([*loader, *loader]) == 8
            return loader.stats().cache_misses

    advice = advice_on(sl.load(compressed, 256, window=256, workers=0, **fault), "/load")
    assert "every epoch loads them again" in advice
    assert (misses(**fault), misses(**fault | settings_in(advice))) == (8, 4)


def test_a_scan_brings_advice_to_index_only_without_a_manifest(compressed, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(4))
    assert "`shardloader index" in advice_on(sl.load(tmp_path, 2), "/plan")
    assert "`shardloader index" not in advice_on(sl.load(compressed, 256), "/plan")


class SlowHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.3 * self.path.endswith(".npz"))
        super().do_GET()

    def log_message(self, *args):
        pass


def test_a_slow_server_and_a_small_download_cache_are_named(compressed, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE", str(tmp_path))
    handler = functools.partial(SlowHandler, directory=compressed)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/*.npz"
        try:
            profile = debug.profile(sl.load(url, 256, workers=0))
        finally:
            server.shutdown()
    assert profile.advice[0].startswith("Downloading shards")
    assert "Add workers: `workers=(4, 0)`" in profile.advice[0]
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "2K")
    assert "Set `SHARDLOADER_CACHE_BYTES=1M`: the download cache is too small" in profile.advice[0]


def test_a_tier_that_waits_beside_reads_from_the_disk_is_told_so(compressed, monkeypatch):
    profile = debug.profile(sl.load(compressed, 256))
    (meter,), stage = profile._recorder.loaders, profile.stages["iter.Loader/load"]
    monkeypatch.setattr(Usage, "disk_bytes", 4 << 20)
    assert "from the disk" in meter.setup.cause(meter.work(replace(stage, computing=0.1))).doing
    assert "Decoding" in meter.setup.cause(meter.work(replace(stage, computing=0.9))).doing


@pytest.mark.parametrize("stage", ["", "/batch", "/pin"])
def test_many_columns_are_to_be_put_side_by_side(stage):
    table = {f"c{number}": np.zeros(8) for number in range(40)}
    advice = advice_on(sl.load(table, 4), stage)
    assert "each of 40 columns" in advice
    assert 'sl.Field(["c0", "c1", ...], dtype="float32")' in advice
    stacked = sl.load(table, 4, fields={"x": sl.Field(list(table), dtype="float32")})
    assert "columns" not in advice_on(stacked, stage)


# Decoders


@pytest.mark.extras
def test_decoders_are_named_with_a_cheaper_way_to_store_their_files():
    import PIL.Image
    import soundfile

    noise = np.random.default_rng(0).integers(0, 256, (900, 1200, 3), np.uint8)
    PIL.Image.fromarray(noise).save(image := io.BytesIO(), "PNG", compress_level=1)
    soundfile.write(sound := io.BytesIO(), noise.reshape(-1) / 256, 48_000, format="FLAC")
    for decoder, file, remedy in [
        (sl.Image("data"), image, "JPEG files"),
        (sl.Audio("data", rate=16_000), sound, "WAV files"),
    ]:
        name, source = f"sl.{type(decoder).__name__}", pa.table({"data": [file.getvalue()] * 12})
        profile = debug.profile(sl.load(source, 2, fields={"x": decoder}))
        assert str(profile.bottleneck) == f"iter.Loader/batch({name})"
        assert profile.advice[0].startswith(f"Decoding in `{name}`")
        assert remedy in profile.advice[0]
        (meter,) = profile._recorder.loaders
        blocked = meter.work(replace(profile.bottleneck, computing=0.4))._replace(from_disk=False)
        assert 'workers="processes"' in meter.setup.cause(blocked).setting


# What graphs and profiles say of each kind of loader


def test_sources_and_causal_lm_are_named_in_the_graph(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(100, dtype=np.uint16))
    tokens = sl.Tokens(tmp_path / "tokens.npy", 8)
    for loader, labels in [
        (sl.load(ROWS, 2), {"load(16 rows in memory)", "batch(kernel)"}),
        (sl.load(Database(0), 2), {"load(8 items)", "batch(Database.__getitem__)"}),
        (sl.load(tokens, 2, batch_transform=sl.CausalLM()), {"load(1 shard)", "batch(CausalLM)"}),
    ]:
        assert labels <= {node.label for node in pipes.traverse(loader).nodes}


def test_a_stream_of_steps_is_profiled_from_where_it_stands(tmp_path):
    with sl.ShardWriter(tmp_path) as writer:
        for row in range(40):
            writer.write({"ids": [1] * (1 + row % 9)})
    mix = sl.Mix({"a": (tmp_path, 1), "b": (tmp_path, 2)})
    with sl.load(mix, sl.Buckets(4), steps=sl.Steps(2, total=10), workers=0) as loader:
        loader.seek(4)
        profile = debug.profile(loader)
        assert (profile.steps, len(list(loader))) == (12, 12)
    assert profile.stages["iter.Loader/load"].detail == "a mix of 2 sources: 2 shards"
    (lengths,) = profile._recorder.report().lengths
    assert (lengths.field, lengths.counts.sum()) == ("ids", 80)

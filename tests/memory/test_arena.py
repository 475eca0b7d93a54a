import os
import tempfile

import numpy as np
import psutil
import pytest

import shardloader as sl
from shardloader.memory import host
from shardloader.memory.arena import Arena
from shardloader.memory.leases import Lessor
from shardloader.memory.mapping import file_origin, map_file

MIB = 1 << 20


@pytest.fixture(params=["memfd", "unlinked file"])
def pair(request, monkeypatch, tmp_path):
    if request.param != "memfd":
        monkeypatch.setattr("shardloader.memory.libc.memfd_create", lambda name: -1)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lessor = Lessor()
    yield Arena(lessor.fd, 1), lessor
    lessor.close()
    assert not list(tmp_path.iterdir())


def leased(arena, lessor, nbytes, value):
    region, array = arena.allocate(nbytes)
    array[:] = value
    return lessor.lease(region).array()


def test_a_region_comes_back_when_its_last_view_dies(pair):
    arena, lessor = pair
    view = leased(arena, lessor, MIB, 3)[5:9].view(np.int32)
    lessor.reclaim()
    assert not lessor.returned
    del view
    lessor.reclaim()
    arena.free(offset := lessor.returned.pop())
    assert arena.allocate(MIB - 100)[0].offset == offset


def test_a_region_is_at_most_twice_what_was_asked_for(pair):
    arena, _ = pair
    for nbytes in (9 * MIB, 5 * MIB, 4 * MIB, MIB + 1, 300_000):
        region, _ = arena.allocate(nbytes)
        assert nbytes <= region.size <= 2 * nbytes
        arena.free(region.offset)


def test_closing_frees_all_but_the_leased_regions_and_then_those(pair):
    arena, lessor = pair
    arrays = [leased(arena, lessor, 4 * MIB, value) for value in range(5)]
    kept = arrays[2]
    del arrays
    with os.fdopen(os.dup(lessor.fd)) as watcher:
        lessor.close()
        assert 4 * MIB <= os.fstat(watcher.fileno()).st_blocks * 512 < 5 * MIB
        assert (kept == 2).all()
        del kept
        assert os.fstat(watcher.fileno()).st_blocks * 512 < MIB


def test_idle_memory_is_given_back_before_the_arena_grows(pair):
    arena, lessor = pair
    regions = [arena.allocate(8 * MIB) for _ in range(20)]
    for _, array in regions:
        array[::4096] = 1
    for region, _ in regions:
        arena.free(region.offset)
    arena.allocate(MIB)
    assert 152 * MIB <= os.fstat(lessor.fd).st_blocks * 512 < 160 * MIB  # the rest may yet serve
    arena.allocate(50 * MIB)
    assert os.fstat(lessor.fd).st_blocks * 512 <= (64 + 52) * MIB


def test_a_mapped_file_holds_no_descriptor_and_knows_where_its_views_lie(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(range(256)) * 64)
    before = psutil.Process().num_fds()
    array = map_file(path, 5000, 100)
    assert psutil.Process().num_fds() == before
    assert array[0] == 5000 % 256 and not array.flags.writeable
    file, offset = file_origin(array[8:16].view(np.int32))
    assert (file.path, file.size, offset) == (str(path), 16384, 5008)
    assert file_origin(array.copy()) is None
    with pytest.raises(sl.DataError, match="cut short"):
        map_file(path, 16000, 1000)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "600000 100000",
                "pod/job/cpu.max": "max 100000",
                "pod/memory.max": "4000000",
            },
        ),
        (
            "2:cpu,cpuacct:/job\n1:memory:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "550000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "4000000",
            },
        ),
    ],
)
def test_a_rank_gets_its_share_of_what_affinity_and_the_cgroup_allow(
    tmp_path, monkeypatch, membership, files
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_memory_limit", host._memory_limit.__wrapped__)
    monkeypatch.setattr(host, "_cpu_quota", host._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))
    assert (host.available_cores(), host.default_budget()) == (6, 1_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (host.available_cores(), host.default_budget()) == (3, 500_000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})
    assert host.available_cores() == 2


def test_shared_memory_is_no_disk_file_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    lessor = Lessor()
    assert os.readlink(f"/proc/self/fd/{lessor.fd}").startswith("/memfd:shardloader")
    assert not os.get_inheritable(lessor.fd)
    lessor.close()

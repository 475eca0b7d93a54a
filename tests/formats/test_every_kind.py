"""Files, tars, Megatron pairs and flat documents in everything that takes a source."""

import io
import struct
import tarfile

import numpy as np
import pytest

import shardloader as sl

ROWS = 40
LENGTHS = [1 + n % 5 for n in range(ROWS)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Row n of each kind has the value n + 1, `LENGTHS[n]` times."""
    root = tmp_path_factory.mktemp("kinds")
    rows = [bytes([n + 1] * length) for n, length in enumerate(LENGTHS)]
    with tarfile.open(root / "a.tar", "w") as archive:
        for n, row in enumerate(rows):
            path = root / f"files/{n // 20}/{n:02}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(row)
            for name, data in {f"{n}.data": row, f"{n}.json": b'{"n": %d}' % n}.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (root / "a.bin").write_bytes(b"".join(rows))
    starts = np.cumsum([0, *LENGTHS[:-1]])
    numbers = [1, 1, ROWS, ROWS + 1, *LENGTHS, *starts, *range(ROWS + 1)]
    (root / "a.idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{ROWS}i{2 * ROWS + 1}q", *numbers)
    )
    (root / "flat.bin").write_bytes(b"".join(row + b"\0" for row in rows))
    return root


@pytest.fixture(params=["files", "tar", "Megatron", "documents"])
def kind(request, root):
    """A source, its field, and how many more items than `LENGTHS` a row has."""
    return {
        "files": (sl.Files(root / "files"), "data", 0),
        "tar": (root / "a.tar", "data", 0),
        "Megatron": (root / "a", "tokens", 0),
        "documents": (sl.Documents(root / "flat.bin", 0, dtype="uint8"), "tokens", 1),
    }[request.param]


def numbers(source, field, **settings):
    with sl.load(source, 4, fields=[field], workers=0, **settings) as loader:
        return [int(row[0]) - 1 for batch in loader for row in batch[field]]


def test_rows_are_selected_split_weighted_and_mixed(kind):
    source, field, more = kind
    short = sl.Select(source, lambda c: c[f"{field}_length"] - more < 3)
    assert numbers(short, field) == [n for n in range(ROWS) if LENGTHS[n] < 3]
    parts = sl.split(source, {"train": 0.75, "val": 0.25})
    train, val = (numbers(part, field) for part in parts.values())
    assert (len(val), sorted(train + val)) == (10, list(range(ROWS)))
    weighted = sl.Weighted(source, np.arange(ROWS) < 4, rows=8)
    assert sorted(numbers(weighted, field)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert sorted(numbers(sl.Mix([(source, 1), (source, 1)]), field)) == sorted([*range(ROWS)] * 2)


def test_ranks_get_equal_shares_that_cover_the_rows(kind):
    source, field, _ = kind
    shares = [numbers(source, field, shuffle=True, ranks=sl.Ranks(rank, 2)) for rank in range(2)]
    assert len(shares[0]) == len(shares[1])
    assert sorted(shares[0] + shares[1]) == list(range(ROWS))


def test_files_are_chosen_by_path_and_label_without_being_opened(root, monkeypatch, loaded):
    monkeypatch.setattr("shardloader.formats.files.contents.read_file", None)
    files = sl.Files(root / "files", label="folder")
    odd = sl.Select(files, lambda c: [path[-1] in "13579" for path in c["path"]])
    val = sl.split(odd, {"train": 0.8, "val": 0.2}, stratify="label")["val"]
    found = loaded(val, fields=["path", "label"])
    assert found["label"] == [0, 0, 1, 1]
    assert all(int(path[-2:]) % 2 for path in found["path"])


def test_a_tar_is_chosen_from_by_its_json(root):
    chosen = sl.Select(root / "a.tar", lambda c: [row["n"] > 36 for row in c["json"]])
    assert numbers(chosen, "data") == [37, 38, 39]

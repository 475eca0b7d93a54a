import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def shard(tmp_path):
    """Write files as the column `data` of a Parquet file, beside their numbers `n`."""

    def write(files, **columns):
        path = tmp_path / f"shard-{len(list(tmp_path.iterdir()))}.parquet"
        table = {"data": pa.array(files, pa.binary()), "n": range(len(files))} | columns
        pq.write_table(pa.table(table), path)
        return path

    return write


@pytest.fixture
def tar(tmp_path):
    def write(members):
        with tarfile.open(path := tmp_path / "shard.tar", "w") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return path

    return write

"""Times never come as counts of two units, and keep their time of day."""

from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl


def loaded(source, **field):
    (batch,) = sl.load(source, 8, fields={"t": sl.Field(**field)})
    return batch["t"]


@pytest.mark.parametrize("fill", [None, -1])
@pytest.mark.parametrize(("kind", "common"), [(pa.timestamp, "M8[us]"), (pa.duration, "m8[us]")])
def test_unlike_units_are_not_cast_to_numbers(tmp_path, kind, common, fill):
    files = [tmp_path / f"{number}.parquet" for number in range(2)]
    for file, unit, ticks in zip(files, ["ms", "us"], [1000, 1000_000], strict=True):
        pq.write_table(pa.table({"t": pa.array([ticks], kind(unit))}), file)
    for source in files, sl.Mix([(file, 1) for file in files]), sl.Sliding(files, {"t": 1}):
        with pytest.raises(sl.DataError, match=r"\[us\], but .*\[ms\].*two units"):
            loaded(source, dtype="int64", fill=fill)
    assert loaded(files, dtype=common).view(np.int64).tolist() == [1000_000] * 2
    assert loaded(files[:1] * 2, dtype="int64", fill=fill).tolist() == [1000] * 2


@pytest.mark.extras
def test_periods_of_unlike_frequency_are_refused(tmp_path):
    import pandas as pd

    tables = [pd.DataFrame({"t": pd.period_range("2020", periods=1, freq=f)}) for f in "MMD"]
    files = [tmp_path / f"{number}.parquet" for number in range(3)]
    for table, file in zip(tables, files, strict=True):
        table.to_parquet(file)
    assert loaded(files[:2]).tolist() == [600, 600]
    for source in files, sl.Mix([(table, 1) for table in tables]):
        with pytest.raises(sl.DataError, match=r"period\[D\], but period\[M\]"):
            loaded(source)


@pytest.mark.extras
def test_a_time_of_day_among_dates_is_kept():
    import pandas as pd

    day, later = date(2020, 1, 1), datetime(2020, 1, 1, 5)
    for rows in [day, later], [[day], [later]], [{"at": day}, {"at": later}]:
        assert (
            loaded({"t": rows}) == loaded(pd.DataFrame({"t": pd.Series(rows, dtype="O")})) == rows
        )
    assert loaded({"t": [day, datetime(2020, 1, 1)]}).tolist() == [day, day]

"""A bad chunk or row group costs only its own rows, and packed integers come as floats."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
KEPT = [*range(300), *range(400, 4000)]


def values(source, **settings):
    with sl.load(source, 512, **settings) as loader:
        return np.concatenate([batch["y"] for batch in loader]), loader.stats().skipped_rows


def overwrite(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 16)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_absent_chunk_costs_its_rows(tmp_path, caplog, compression, shuffle):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("y", (4000,), "i8", chunks=(100,), compression=compression)
        file["y"][:300], file["y"][400:] = range(300), range(400, 4000)
    rows, skipped = values(path, on_error="skip", shuffle=shuffle)
    assert (sorted(rows), skipped) == (KEPT, 100)
    assert "rows 300 to 399" in caplog.text
    with pytest.raises(sl.DataError, match="lacks the chunk"):
        values(path, shuffle=shuffle)


def test_a_damaged_chunk_costs_the_spans_that_touch_it(tmp_path):
    import zarr

    zarr.open_group(path := tmp_path / "a.zarr").create_array(
        "y", data=np.arange(4000), chunks=(100,)
    )
    overwrite(path / "y/c/3", 0)
    assert values(path, on_error="skip")[0].tolist() == KEPT
    spans, skipped = values(sl.Sliding(path, {"y": range(2)}), on_error="skip")
    assert (spans[:, 0].tolist(), skipped) == ([n for n in KEPT if n not in (299, 3999)], 101)


@pytest.mark.parametrize("workers", [0, "auto", "processes"])
def test_a_damaged_row_group_costs_its_rows(tmp_path, workers):
    pq.write_table(pa.table({"y": range(4000)}), path := tmp_path / "a.parquet", row_group_size=100)
    overwrite(path, pq.read_metadata(path).row_group(3).column(0).data_page_offset)
    rows, skipped = values(path, on_error="skip", workers=workers, shuffle=True)
    assert (sorted(rows), skipped) == (KEPT, 100)


PACKED, MEANT = np.array([0, 4, -99, -2], "i2"), [10, 12, np.nan, 9]


@pytest.mark.parametrize("storage", [{}, {"chunks": (2,)}, {"compression": "gzip"}])
def test_packed_hdf5_values_are_unpacked(tmp_path, storage):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        attributes = file.create_dataset("y", data=PACKED, **storage).attrs
        attributes.update(scale_factor=np.float32([0.5]), add_offset=np.float32(10), _FillValue=-99)
    np.testing.assert_array_equal(values(path)[0], np.float32(MEANT), strict=True)
    with h5py.File(path) as file:
        with pytest.raises(sl.DataError, match="is packed"):
            values({"y": file["y"]})
        assert values({"y": file["y"][:]})[0].tolist() == PACKED.tolist()


@pytest.mark.parametrize(
    ("version", "mark"), [(2, {"_ARRAY_DIMENSIONS": ["t"]}), (3, {"_FillValue": -99})]
)
def test_packed_zarr_values_are_unpacked(tmp_path, version, mark):
    import zarr

    group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=version)
    attributes = {"scale_factor": 0.5, "add_offset": 10, **mark}
    group.create_array("y", data=PACKED, chunks=(1,), fill_value=-99, attributes=attributes)
    np.testing.assert_array_equal(values(path)[0], MEANT)
    with pytest.raises(sl.DataError, match="is packed"):
        values(group)


@pytest.mark.parametrize(
    ("stored", "attributes", "meant"),
    [
        (np.int16([1, -99]), {"_FillValue": -99}, np.float32([1, np.nan])),
        (np.int16([1, -99]), {"_FillValue": -99, "scale_factor": 1.0}, np.float64([1, np.nan])),
        (np.float32([1, 1e20]), {"missing_value": 1e20}, np.float32([1, np.nan])),
        (np.float32([1, 2]), {"scale_factor": 0.5, "add_offset": 9.0}, np.float64([9.5, 10])),
        (np.int8([1, -1]), {"_Unsigned": "true"}, np.uint8([1, 255])),
    ],
)
def test_the_cf_attributes_apply_to_every_type(tmp_path, stored, attributes, meant):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("other", data=stored).attrs.update(attributes)
        file.create_dataset("y", data=stored[:1].repeat(2)).attrs.update(_FillValue=-99)
    np.testing.assert_array_equal(values(path, fields={"y": "other"})[0], meant, strict=True)
    with h5py.File(path) as file:
        assert values(file, fields=["y"])[0].tolist() == [1, 1]
        with pytest.raises(sl.DataError, match="'other' is packed, or has values that are marked"):
            values(file)


def test_large_integers_are_not_rounded_for_the_sake_of_nan(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("y", data=[2**53 + 1]).attrs.update(_FillValue=-1)
    with pytest.raises(sl.DataError, match="would round"):
        values(path)
    with h5py.File(path) as file:
        assert values(file)[0].tolist() == [2**53 + 1]


@pytest.mark.parametrize(
    ("version", "attributes", "meant"),
    [(2, {"_ARRAY_DIMENSIONS": ["t"]}, [0, -99]), (3, {"_FillValue": "AAAAAADAWMA="}, [0, np.nan])],
)
def test_zarr_floats_are_missing_only_where_xarray_marks_them(tmp_path, version, attributes, meant):
    import zarr

    group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=version)
    group.create_array("y", data=np.float32([0, -99]), attributes=attributes)
    np.testing.assert_array_equal(values(path)[0], meant)

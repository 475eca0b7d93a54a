import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.formats import describe_tokens, read_tokens
from shardloader.memory.mapping import file_origin

TOKENS = np.arange(60_000, dtype="u2")


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    np.save(tmp_path / "rows.npy", TOKENS.reshape(2, -1))
    (tmp_path / "a.bin").write_bytes(b"head!" + TOKENS.tobytes())
    (tmp_path / "big.bin").write_bytes(TOKENS.astype(">u2").tobytes())
    return tmp_path


@pytest.mark.parametrize(
    ("name", "dtype", "header"), [("a.npy", None, 0), ("a.bin", "u2", 5), ("big.bin", ">u2", 0)]
)
def test_tokens_are_counted_and_read_by_range(files, name, dtype, header):
    path = str(files / name)
    assert describe_tokens(path, dtype, header) == (60_000, "u2", (files / name).stat().st_size)
    tokens = read_tokens(path, 7, 50_000, dtype, header)
    assert tokens.dtype == np.uint16
    np.testing.assert_array_equal(tokens, TOKENS[7:50_000])
    assert bool(file_origin(tokens)) == (name != "big.bin")


@pytest.mark.parametrize(
    ("name", "dtype", "header", "error", "message"),
    [
        ("a.bin", None, 0, ConfigError, "needs a numeric dtype"),
        ("a.bin", "u2", 0, DataError, "120,005 bytes are not a whole number of uint16"),
        ("a.bin", "u2", 10**6, DataError, "header is cut short"),
        ("a.npy", "i4", 0, ConfigError, "holds uint16, not int32"),
        ("rows.npy", None, 0, DataError, "1-D"),
    ],
)
def test_mistakes_are_named(files, name, dtype, header, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        describe_tokens(str(files / name), dtype, header)

"""A folder of .npy files may hold rows along their first axis, or one row a file."""

import json

import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main


def save(folder, shapes):
    for number, shape in enumerate(shapes):
        np.save(folder / f"{number}.npy", np.full(shape, number, "float32"))
    (folder / "notes.txt").write_text("no array")


def shapes_of(call):
    with eval(call, {"sl": sl}) as loader:
        return [batch["data"].shape for batch in loader]


def test_inspect_offers_both_readings_of_many_small_files(tmp_path, capsys):
    save(tmp_path, [(frames, 3) for frames in range(1, 9)])
    main(["inspect", "--json", str(tmp_path)])
    report = json.loads(capsys.readouterr().out)
    assert shapes_of(report["load"]) == [(36, 3)]
    assert shapes_of(report["load_by_file"]) == [(8, 8, 3)]
    main(["inspect", str(tmp_path)])
    assert capsys.readouterr().out.count("\nloader = sl.load(") == 2


def test_a_few_files_are_taken_for_shards(tmp_path, capsys):
    save(tmp_path, [(5, 3)] * 2)
    main(["inspect", str(tmp_path)])
    assert "sl.Files" not in capsys.readouterr().out


def test_files_that_differ_in_other_axes_are_told_of_array(tmp_path, capsys):
    save(tmp_path, [(2, 3), (4, 5)])
    with pytest.raises(sl.DataError, match=r'sl\.Files.* fields=\{"data": sl\.Array\(\)\}'):
        sl.load(tmp_path, 2)
    main(["inspect", "--json", str(tmp_path)])
    assert shapes_of(json.loads(capsys.readouterr().out)["load"]) == [(2, 4, 5)]

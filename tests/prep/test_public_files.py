import csv
import json

import pytest

from shardloader import prepare
from shardloader.errors import ShardloaderError


def test_real_text_files_give_what_python_reads(public_data, tmp_path, stored):
    def prepared(name):
        return stored(prepare(public_data / "text" / name, tmp_path / name))

    def lines(name):
        return (public_data / "text" / name).read_text("utf-8").split("\n")

    def by_field(records):
        return {name: [record[name] for record in records] for name in records[0]}

    for name in ("wikitext2.valid.txt", "ntrex.jpn.txt", "ntrex.deu.txt"):
        assert prepared(name) == {"text": [line for line in lines(name) if line.strip()]}
    table = csv.DictReader(line + "\n" for line in lines("banking77.train.csv"))
    assert prepared("banking77.train.csv") == by_field(list(table))
    records = [json.loads(line) for line in lines("gsm8k.test.jsonl") if line]
    assert prepared("gsm8k.test.jsonl") == by_field(records)


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_real_arrays_keep_their_values_or_are_refused_by_name(public_data, tmp_path, stored, kind):
    prepared = 0
    for path in sorted((public_data / kind).iterdir()):
        if path.stat().st_size > 100_000:
            continue
        try:
            corpus = prepare(path, tmp_path / path.name)
        except ShardloaderError as error:
            assert path.name in str(error)
        else:
            assert repr(stored(corpus)) == repr(stored(path))  # NaN equals NaN this way
            prepared += 1
    assert prepared >= 5

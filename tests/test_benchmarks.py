"""The benchmark's harness and row check, without the peers that need a venv of their own."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
pytestmark = pytest.mark.extras


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setenv("SHARDLOADER_BENCHMARK_WORK", str(tmp_path))
    monkeypatch.setenv("SHARDLOADER_BENCHMARK_QUICK", "1")
    monkeypatch.delenv("SHARDLOADER_SAMPLES", raising=False)  # Its text takes seconds to split.


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)


def section(folder, name, page="benchmarks.md"):
    text = (folder / "quick" / page).read_text("utf-8")
    return text[text.index(f"<!-- begin {name} -->") : text.index(f"<!-- end {name} -->")]


def test_a_quick_run_renders_a_copy_of_the_pages_with_only_what_it_measured(tmp_path):
    text = tmp_path / "tale.txt"
    text.write_text("".join(f"{'word ' * (n % 40)}number {n}. The end!\n" for n in range(200)))
    workloads = ["sentences", "wide", "compressed-parquet"]
    before = (CHECKOUT / "docs" / "benchmarks.md").read_bytes()

    done = benchmark(
        "peers", "--peers=numpy", "--parts", ",".join(workloads), "--text", text, "--report"
    )

    assert done.returncode == 0, done.stderr
    for name in workloads:
        assert re.search(rf"\*{name}\*.* NumPy loop \| [\d.]+x \|", section(tmp_path, "peers"))
    assert "`tale.txt`" in section(tmp_path, "machine")
    assert "`scripts/benchmark media` measures it" in section(tmp_path, "media")
    assert not re.search(r"\d", section(tmp_path, "media"))
    assert os.path.getsize(tmp_path / "quick" / "images" / "peers.png")
    assert (CHECKOUT / "docs" / "benchmarks.md").read_bytes() == before


def test_a_report_shows_nothing_of_another_release(tmp_path, monkeypatch):
    import shardloader as sl
    from benchmarks.report import render
    from benchmarks.storage import save_results

    slow = {"rows": [{"case": "a", "beside": "b", "speed": "0.50x"}], "conditions": "2 cores"}
    save_results("gaps", {"slow": slow, "failed": slow | {"rows": []}})
    render()
    assert "| a | b | 0.50x |" in section(tmp_path, "gaps", "benchmark-methods.md")
    assert "--parts failed` measures" in section(tmp_path, "gaps", "benchmark-methods.md")
    assert "1 of the 1 [single features]" in section(tmp_path, "summary")

    monkeypatch.setattr(sl, "__version__", "99.0")
    render()
    assert "|" not in section(tmp_path, "gaps", "benchmark-methods.md")
    assert "2 cores" not in section(tmp_path, "machine")


def test_a_run_of_some_cases_keeps_the_results_of_the_others(tmp_path):
    for parts in "arrays.batch_1,arrays.text", "arrays.batch_1":
        done = benchmark("gaps", "--parts", parts)
        assert done.returncode == 0, done.stderr
    (saved,) = tmp_path.glob("quick/results/*/gaps.json")
    assert list(json.loads(saved.read_text())) == ["arrays.batch_1", "arrays.text"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["speed"], "no topic speed; choose from device"), (["shuffle", "--parts=x"], "no x; choose")],
)
def test_an_unknown_name_is_refused_with_the_real_ones(arguments, complaint):
    done = benchmark(*arguments)
    assert done.returncode
    assert complaint in done.stderr


def test_a_case_is_refused_unless_both_sides_give_the_same_rows():
    from benchmarks.cases.case import Case

    rows = {"x": np.array([[1, 2], [3, 0]]), "y": ["a", "b"]}
    unpadded = [{"x": np.array([[3]]), "y": ["b"]}, {"x": np.array([[1, 2]]), "y": ["a"]}]
    case = Case("ours", "theirs")
    assert min(case.ratios(([rows], unpadded))) > 0
    for wrong in [rows | {"y": ["b", "a"]}], [rows | {"x": [[2, 1], [3, 0]]}], [rows, rows]:
        with pytest.raises(ValueError, match="rows differ"):
            case.ratios(([rows], wrong))


def change_a_value(batches):
    batches[0]["ids"][0, 0] += 1
    return batches


def change_a_label(batches):
    batches[0]["label"][0] += 1
    return batches


def pad_with_ones(batches):
    return [batch | {"ids": np.maximum(batch["ids"], 1)} for batch in batches]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batches: batches[1:], "missing and 0 are extra"),
        (lambda batches: batches + batches[:1], "^0 rows are missing"),
        (change_a_value, "1 rows are missing and 1 are extra"),
        (change_a_label, "1 rows are missing and 1 are extra"),
        (pad_with_ones, "padding is not zero"),
    ],
)
def test_the_row_check_passes_the_true_rows_and_no_others(spoil, complaint):
    from benchmarks.contest.check import WrongRows, check_epoch
    from benchmarks.contest.jobs import make_job
    from benchmarks.entrants import numpy_loop

    job = replace(make_job("sentences", small=True), epochs=1)
    batches = list(numpy_loop.batches(job))
    check_epoch(job, batches)
    with pytest.raises(WrongRows, match=complaint):
        check_epoch(job, spoil(batches))


def test_the_row_check_refuses_stored_order_and_oversized_batches():
    from benchmarks.contest.check import WrongRows, check_epoch
    from benchmarks.contest.jobs import make_job
    from benchmarks.entrants.table import Table

    job = make_job("tabular", small=True)
    table, rows = Table.mapped(job), np.arange(job.rows)
    with pytest.raises(WrongRows, match="not shuffled"):
        check_epoch(job, map(table.take, np.array_split(rows, 100)))
    with pytest.raises(WrongRows, match="over 256"):
        check_epoch(job, [table.take(rows[::-1])])


def test_the_device_topic_compares_loaders_that_deliver_the_stored_rows(script):
    source = """
        from itertools import islice

        from benchmarks import device
        from benchmarks.contest.check import check_epoch
        from benchmarks.contest.jobs import make_job
        from benchmarks.feeding import peers, workloads
        from benchmarks.summary import beside_torch

        workload = workloads.sentences()
        for kind in peers.row_by_row, peers.data_loaders, peers.threads_by_hand:
            for feed in list(kind(workload).values())[:3]:
                with feed() as batches:
                    epoch = islice(batches, len(workload.plan))
                    arrays = [{n: t.cpu().numpy() for n, t in batch.items()} for batch in epoch]
                check_epoch(make_job("sentences"), arrays)
        print(beside_torch(list(dict(device.parts())["rates.small_tables"]())))
    """
    process = script(source, env=os.environ | {"PYTHONPATH": str(CHECKOUT), "OMP_NUM_THREADS": "1"})
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert re.search(r"[\d.]+x the speed of torch's DataLoader", output)


def test_the_shuffle_topic_gives_figures_for_each_part():
    done = benchmark("shuffle")

    assert done.returncode == 0, done.stderr
    assert re.search(r"labels: a tar for each class( \| \d+%){3}", done.stdout)
    assert re.search(r"accuracy: .* right on [\d.]+% of new rows", done.stdout)

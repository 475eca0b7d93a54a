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


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)


def test_a_quick_run_saves_results_and_renders_a_copy_of_the_page(tmp_path):
    text = tmp_path / "tale.txt"
    text.write_text("".join(f"{'word ' * (n % 40)}number {n}. The end!\n" for n in range(200)))
    workloads = ["sentences", "wide", "speech", "compressed-parquet", "python"]
    before = (CHECKOUT / "docs" / "benchmarks.md").read_bytes()

    done = benchmark("peers", "--peers=numpy", "--workloads", ",".join(workloads), "--text", text)

    assert done.returncode == 0, done.stderr
    page = (tmp_path / "quick" / "benchmarks.md").read_text("utf-8")
    for name in workloads:
        result = json.loads((tmp_path / "quick" / "results" / f"peers-{name}.json").read_text())
        assert result["entrants"].keys() == {"shardloader", "numpy"}
        assert f"**{name}**" in page
    assert "`tale.txt`" in page
    assert os.path.getsize(tmp_path / "quick" / "images" / "peers.png")
    assert (CHECKOUT / "docs" / "benchmarks.md").read_bytes() == before


def test_an_unknown_topic_is_refused_with_the_real_ones():
    done = benchmark("speed")
    assert done.returncode == 2
    assert "no topic speed" in done.stderr
    assert "padding, peers" in done.stderr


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
def test_the_row_check_passes_the_true_rows_and_no_others(tmp_path, spoil, complaint):
    from benchmarks.contest.check import WrongRows, check_epoch
    from benchmarks.contest.jobs import make_job
    from benchmarks.entrants import numpy_loop

    job = replace(make_job(tmp_path, "sentences", small=True), epochs=1)
    batches = list(numpy_loop.batches(job))
    check_epoch(job, batches)
    with pytest.raises(WrongRows, match=complaint):
        check_epoch(job, spoil(batches))


def test_the_row_check_refuses_stored_order_and_oversized_batches(tmp_path):
    from benchmarks.contest.check import WrongRows, check_epoch
    from benchmarks.contest.jobs import make_job
    from benchmarks.entrants.table import Table

    job = make_job(tmp_path, "tabular", small=True)
    table, rows = Table.mapped(job), np.arange(job.rows)
    with pytest.raises(WrongRows, match="not shuffled"):
        check_epoch(job, map(table.take, np.array_split(rows, 100)))
    with pytest.raises(WrongRows, match="over 256"):
        check_epoch(job, [table.take(rows[::-1])])


def test_rendering_replaces_only_what_is_between_the_markers():
    from benchmarks.report import with_section

    page = "before\n<!-- begin a -->\nold\n<!-- end a -->\nafter\n"
    rendered = with_section(page, "a", "new \\1\n")
    assert rendered == "before\n<!-- begin a -->\n\nnew \\1\n\n<!-- end a -->\nafter\n"
    assert with_section(rendered, "a", "new \\1\n") == rendered


def test_the_device_topic_gives_its_ratios_and_names_what_it_did_not_run(tmp_path):
    done = benchmark("device", "--parts=outputs,rates,steps,jax")

    assert done.returncode == 0, done.stderr
    page = (tmp_path / "quick" / "benchmarks.md").read_text("utf-8")
    table = page[page.index("<!-- begin device -->") : page.index("<!-- end device -->")]
    for label in (
        "the same with `pin_memory` too",
        '`output="jax"`',
        "28 fields: over the best other loader",
        "a step of a text classifier, over that: shardloader",
    ):
        assert re.search(rf"{re.escape(label)} \| .*\d\.\d\dx \|", table), label
    assert "| resnet | not run: `--parts` leaves it out |" in table


def test_every_peer_of_the_device_topic_delivers_an_epoch_of_the_stored_rows(script, tmp_path):
    source = """
        import sys
        from itertools import islice
        from pathlib import Path

        from benchmarks.contest.check import check_epoch
        from benchmarks.contest.jobs import make_job
        from benchmarks.feeding import peers, workloads

        work = Path(sys.argv[1])
        kinds = {"sentences": workloads.sentences, "tabular": workloads.small_tables}
        for name, make in kinds.items():
            workload = make(work)
            for feed in (peers.data_loaders(workload) | peers.threads_by_hand(workload)).values():
                with feed() as batches:
                    epoch = islice(batches, len(workload.plan))
                    arrays = [{n: t.cpu().numpy() for n, t in batch.items()} for batch in epoch]
                check_epoch(make_job(work, name), arrays)
    """
    settings = {"PYTHONPATH": str(CHECKOUT), "SHARDLOADER_BENCHMARK_QUICK": "1"}
    process = script(source, tmp_path, env=os.environ | settings)
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_the_shuffle_topic_gives_figures_for_each_part(tmp_path):
    done = benchmark("shuffle")

    assert done.returncode == 0, done.stderr
    page = (tmp_path / "quick" / "benchmarks.md").read_text("utf-8")
    table = page[page.index("<!-- begin shuffle -->") : page.index("<!-- end shuffle -->")]
    for line in (
        r"labels: a tar for each class.* \| `Rows` \d\.\d\d, .* `Concat` \d\.\d\d \|",
        r"accuracy: one file \| 0\.\d+ .* points \|",
        r"speed: 160 images in 20 shards, the default window \| cold \d.*; warm \d.* \|",
        r"memory: a window over .* \| \d+ MiB anonymous, \d+ MiB resident \|",
    ):
        assert re.search(line, table), line
    # These rows are one window, which is a true shuffle.
    share = re.search(r"labels: the default window.* \| `Rows` (\S+) \|", table)[1]
    assert float(share) == pytest.approx(1, abs=0.02)

"""The `python` blocks of each page run as one program, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardloader as sl

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.extras
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_in_the_docs_runs(page, script, run_with_frameworks, tmp_path):
    code = code_of(page)
    if re.search("torch|transformers|lightning|chat=", code):  # chats need transformers
        (tmp_path / "page.py").write_text(code)
        run_with_frameworks(tmp_path / "page.py", cwd=tmp_path)
    else:
        process = script(code)
        _, err = process.communicate(timeout=170)
        assert process.returncode == 0, err


@pytest.mark.extras
def test_the_tutorial_runs_under_torchrun_and_evaluates_every_row(tmp_path, monkeypatch):
    import torch

    (tmp_path / "tutorial.py").write_text(code_of(CHECKOUT / "docs" / "tutorial.md"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # torchrun listens on every address, so it gets a network that has only loopback.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", "29500"]
    command = [*isolated, *torchrun, *address, "tutorial.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)

    model = torch.nn.EmbeddingBag.from_pretrained(
        torch.load(tmp_path / "checkpoint.pt")["model"]["module.weight"], padding_idx=0
    )
    (val,) = sl.load(tmp_path / "shards" / "val", 200, output="torch")
    accuracy = (model(val["ids"]).argmax(1) == val["label"]).float().mean()
    assert output.count(f"accuracy: {accuracy:.1%} of 200 reviews") == 2
    batches = len(sl.load(tmp_path / "shards" / "train", sl.Buckets(32), shuffle=True))
    assert output.count(f"takes {(batches + 1) // 2} steps") == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for target in re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)#"]+)', page.read_text()):
        assert (page.parent / target).exists(), target

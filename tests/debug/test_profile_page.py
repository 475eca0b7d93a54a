import json
import os
import shutil
import subprocess
import time
from html.parser import HTMLParser

import numpy as np
import pytest

import shardloader as sl
from shardloader import debug, pipes

HOSTILE = "</title></svg><script>document.title='owned'</script><img src=x onerror=\"a()\">`'\n&lt;"
SHOWN = HOSTILE.replace("\n", "\\n")
# Runs in a copy of the page that has no content policy, so that only escaping protects it.
INSPECT = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  document.documentElement.dataset.found = JSON.stringify({
    title: document.title,
    active: all("script, img, iframe, [onerror]").length,
    fetched: performance.getEntriesByType("resource").length,
    heading: all("h1")[0].textContent,
    overflow: document.documentElement.scrollWidth - innerWidth,
    charts: all("svg").map(svg => Math.min(box(svg).width, box(svg).height)),
    worst: all("tr.worst td")[0].textContent,
    fills: Object.fromEntries(all("g.stage").map(
      stage => [stage.dataset.name, getComputedStyle(stage.querySelector("rect")).fill])),
    keys: all("text.key").map(key => key.textContent),
    tallestBar: Math.max(...all("rect.bar").map(bar => box(bar).height)),
  });
})</script>"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def having(self, kind):
        return [tag for tag, attributes in self.tags if kind in attributes.get("class", "").split()]


def hostile(item):
    time.sleep(0.05)
    return item


hostile.__name__ = HOSTILE


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with sl.ShardWriter(folder) as writer:
        for row in range(60):
            writer.write({"ids": [1] * (1 + row % 30)})
    return folder


@pytest.fixture(scope="module")
def profile(shards):
    recipe = sl.Buckets(10, widths=[10, 20, 30])
    loader = sl.load(shards, recipe, batch_transform=hostile, workers=0)
    live = debug.profile(loader, live=True)
    assert len(list(live)) == 6
    return live


def test_the_page_has_every_part_and_fetches_nothing(profile, tmp_path):
    html = profile.to_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8") == html
    page = Page(html)
    for part in ("graph", "stages", "buffers", "timeline", "lengths"):
        assert page.having(part) == ["section"]
    assert len(page.having("stage")) == len(profile.stages)
    assert len(page.having("bar")) == 30
    assert "60 rows; bucket keys 10, 20, 30" in page.texts
    links = [v for _, found in page.tags for name, v in found.items() if name in ("src", "href")]
    assert links == ["data:,"]
    assert "url(" not in html


def test_hostile_names_stay_text(profile):
    class Stage(pipes.IterPipe):
        class Cursor(pipes.Cursor):
            def start(self):
                self.gauge(HOSTILE, 1)

            def next(self):
                return 0

    Stage.__name__ = HOSTILE
    for subject in (profile, debug.profile(Stage().map(hostile), steps=2)):
        page = Page(subject.to_html())
        assert not {"script", "img"} & {tag for tag, _ in page.tags}
        assert not any("onerror" in attributes for _, attributes in page.tags)
        assert any(SHOWN in text for text in page.texts)
        assert HOSTILE not in str(subject)
        assert json.loads(subject.to_chrome_trace())


def test_a_notebook_shows_the_page_in_a_frame(profile):
    ((tag, attributes),) = Page(profile._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", profile.to_html())


@pytest.mark.parametrize("lengths", [[0, 0], [7], [1] * 500 + [100_000]], ids=len)
@pytest.mark.parametrize("recipe", [4, sl.Buckets(4), sl.Budget(100_000)], ids=repr)
def test_odd_lengths_are_drawn(tmp_path, lengths, recipe):
    with sl.ShardWriter(tmp_path, ragged=["ids"]) as writer:
        writer.write_batch({"ids": [np.zeros(length, np.int8) for length in lengths]})
    html = debug.profile(sl.load(tmp_path, recipe, workers=0)).to_html()
    assert Page(html).having("bar")
    assert '"nan' not in html


def test_each_field_of_a_pair_has_its_own_histogram(tmp_path):
    with sl.ShardWriter(tmp_path) as writer:
        writer.write({"source": [1, 2], "target": [1, 2, 3]})
    loader = sl.load(tmp_path, sl.Buckets(2, by=("source", "target")), workers=0)
    texts = Page(debug.profile(loader).to_html()).texts
    assert {"1 row; bucket keys 2", "1 row; bucket keys 3"} <= set(texts)


def in_chromium(html, folder, width):
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert browser, "install Chromium, or give its path in $CHROMIUM"
    (folder / "page.html").write_text(html, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    command = [
        *(browser, *flags.split(), "--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *(f"--user-data-dir={folder / 'browser'}", f"--window-size={width},900"),
        (folder / "page.html").as_uri(),
    ]
    return Page(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.mark.extras
@pytest.mark.parametrize("width", [1280, 520])
def test_the_page_in_chromium(profile, tmp_path, width):
    html = profile.to_html().replace("Content-Security-Policy", "no-policy") + INSPECT
    found = json.loads(in_chromium(html, tmp_path, width).tags[0][1]["data-found"])
    assert (found["title"], found["active"], found["fetched"]) == ("shardloader profile", 1, 0)
    assert found["heading"] == f"Bottleneck: iter.Loader/batch({SHOWN})"
    assert found["worst"].startswith("iter.Loader/batch")
    assert found["overflow"] <= 0
    assert len(found["charts"]) == 7
    assert min(found["charts"]) > 10
    assert (found["keys"], found["tallestBar"] > 20) == (["10", "20", "30"], True)
    blues = {name: int(fill[:-1].split(",")[2]) for name, fill in found["fills"].items()}
    assert min(blues, key=blues.get) == "iter.Loader/batch"


@pytest.mark.extras
def test_the_page_lets_no_script_run(profile, tmp_path):
    page = in_chromium(profile.to_html() + INSPECT, tmp_path, 1280)
    assert page.having("lengths")
    assert "data-found" not in page.tags[0][1]

import io
import itertools
import re
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import debug, pipes
from shardloader.errors import ConfigError

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = '<script>a("b")</script>\n\'&lt;\\N`%%{x}#1;\x00'
AWKWARD_AS_TEXT = AWKWARD.replace("\n", "\\n").replace("\x00", "\\x00")


class Stage(pipes.IterPipe):
    """It has no cursor, so any attempt to read it fails."""

    def __init__(self, *sources, detail="", inner=()):
        self.sources, self.detail, self.inner = sources, detail, inner

    def extra_repr(self):
        return self.detail

    def tiers(self):
        return self.inner


def tokenise(text):
    return text.split()


def diamond():
    a, b = pipes.sequence(["a"]).map(tokenise).to_iter().fork(2)
    return pipes.zip({"a": a.map(len), "b": b.map(tokenise)})


def text(graph):
    out = io.StringIO()
    debug.print_graph(graph, file=out)
    return out.getvalue()


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG + "text")]


def test_repr_names_the_kind_the_class_and_the_function():
    assert repr(pipes.iterable([]).map(tokenise)) == "iter.Mapper(tokenise)"
    assert repr(pipes.sequence([]).map(tokenise)) == "map.Mapper(tokenise)"
    assert repr(Stage(detail="n=3")) == "iter.Stage(n=3)"


def test_forks_split_and_join_and_stages_are_numbered():
    assert text(pipes.traverse(diamond())) == (
        "■ map.Source(list)\n"
        "■ map.Mapper(tokenise)\n"
        "● iter.Reader()\n"
        "● iter.Fork(2, buffer_size=1000)\n"
        "├─╮\n"
        "● │ iter.Child_1(0)\n"
        "● │ iter.Mapper_1(len)\n"
        "│ ● iter.Child_2(1)\n"
        "│ ● iter.Mapper_2(tokenise)\n"
        "├─╯\n"
        "● iter.Zipper(a, b)\n"
    )


def test_a_loader_shows_its_tiers():
    loader = SimpleNamespace(pipe=Stage(inner=[("plan", "8 shards"), ("load", "")]))
    assert text(loader) == "○ plan(8 shards)\n○ load()\n● iter.Stage()\n"
    assert pipes.traverse(loader).edges == [
        ("iter.Stage/plan", "iter.Stage/load"),
        ("iter.Stage/load", "iter.Stage"),
    ]


def test_a_stage_may_map_its_own_method():
    class Own(pipes.IterPipe):
        def __init__(self):
            self.inner = pipes.iterable(range(3)).map(self.double)
            self.outer = self.map(self.double)

        def double(self, x):
            return 2 * x

    assert sorted(node.label for node in pipes.traverse(Own()).nodes) == [
        "iter.Mapper_1(double)",
        "iter.Mapper_2(double)",
        "iter.Own()",
        "iter.Source(range(0, 3))",
    ]
    assert text(Own()).count("iter.Own") == 1


def test_a_chain_of_a_thousand_stages():
    pipe = Stage()
    for _ in range(1000):
        pipe = pipe.map(tokenise)
    assert text(pipe).splitlines()[1000] == "● iter.Mapper_1000(tokenise)"
    for drawing in (debug.to_svg, debug.to_dot, debug.to_mermaid):
        assert "1000" in drawing(pipe)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 99), max_size=3), min_size=1, max_size=10))
def test_any_graph_is_drawn_whole_and_without_overlap(choices):
    stages = []
    for chosen in choices:
        stages.append(Stage(*(stages[i % len(stages)] for i in chosen if stages)))
    graph = pipes.traverse(*stages)
    assert re.findall(r"(iter\.\w+)\(", text(graph)) == [node.name for node in graph.nodes]
    assert len({node.name for node in graph.nodes}) == len(stages)

    picture = ElementTree.fromstring(debug.to_svg(graph))
    assert len(picture.findall("*[@class='edge']")) == len(graph.edges)
    boxes = {
        group.get("data-name"): [float(box.get(key)) for key in ("x", "y", "width")]
        for group in picture
        for box in group.iter(SVG + "rect")
    }
    assert all(boxes[source][1] < boxes[target][1] for source, target in graph.edges)
    assert all(x >= -0.1 and x + w <= float(picture.get("width")) for x, _, w in boxes.values())
    for (x, y, width), (next_x, next_y, _) in itertools.combinations(sorted(boxes.values()), 2):
        assert y != next_y or x + width < next_x


def test_iterable_and_indexable_stages_look_different():
    pipe = pipes.sequence([]).to_iter()
    indexable, iterable = ElementTree.fromstring(debug.to_svg(pipe)).iter(SVG + "rect")
    assert all(indexable.get(key) != iterable.get(key) for key in ("rx", "fill"))
    assert 'n0["map.Source(list)"]' in debug.to_mermaid(pipe)
    assert 'n1(["iter.Reader()"])' in debug.to_mermaid(pipe)
    assert re.findall('style="(.*?)"', debug.to_dot(pipe)) == ["filled", "filled,rounded"]


def test_pipes_and_graphs_show_themselves_in_notebooks():
    for subject in (diamond(), pipes.traverse(diamond()), pipes.sequence([])):
        assert subject._repr_svg_() == debug.to_svg(subject)


def test_colours_and_captions():
    svg = debug.to_svg(Stage(), {"iter.Stage": "#f4a582"}, {"iter.Stage": "<b>slow</b>\n97%"})
    assert 'fill="#f4a582"' in svg
    assert svg_texts(svg) == ["iter.Stage", "<b>slow</b>", "97%"]
    with pytest.raises(ConfigError, match="not a colour"):
        debug.to_svg(Stage(), {"iter.Stage": 'red" x="'})
    with pytest.raises(ConfigError, match="no stage 'Stage'; it has iter.Stage"):
        debug.to_svg(Stage(), captions={"Stage": ""})


def test_names_stay_text():
    pipe = Stage(detail=AWKWARD, inner=[(AWKWARD, "")])
    labels = [f"{AWKWARD_AS_TEXT}()", f"iter.Stage({AWKWARD_AS_TEXT})"]
    assert [line[2:] for line in text(pipe).splitlines()] == labels

    picture = ElementTree.fromstring(debug.to_svg(pipe))
    assert [title.text for title in picture.iter(SVG + "title")] == labels
    tags = {element.tag.removeprefix(SVG) for element in picture.iter()}
    assert tags == {"svg", "g", "title", "rect", "text", "path"}

    quoted = re.findall(r'"(.*)"', debug.to_mermaid(pipe))
    assert all(re.fullmatch(r"([A-Za-z0-9 .,=()]|#\d+;)*", label) for label in quoted)
    assert [re.sub(r"#(\d+);", lambda m: chr(int(m[1])), label) for label in quoted] == labels


@pytest.mark.extras
def test_graphviz_draws_names_as_text():
    source = debug.to_dot(Stage(Stage(detail=AWKWARD)))
    drawn = subprocess.run(
        ["dot", "-Tsvg"], input=source.encode(), stdout=subprocess.PIPE, check=True
    )
    assert svg_texts(drawn.stdout) == [f"iter.Stage_1({AWKWARD_AS_TEXT})", "iter.Stage_2()"]


@pytest.mark.extras
def test_networkx_gets_the_same_graph():
    import networkx

    graph = debug.to_networkx(diamond())
    assert networkx.is_directed_acyclic_graph(graph)
    assert set(graph.edges) == set(pipes.traverse(diamond()).edges)
    assert graph.nodes["map.Mapper"]["kind"] == "map"

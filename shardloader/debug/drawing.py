"""Drawings of a graph, a pipe or a loader. None of them reads data."""

from collections.abc import Mapping
from typing import Any, TextIO

from shardloader.debug.text import text_lines
from shardloader.pipes.graphs import svg
from shardloader.pipes.graphs.graph import Graph, traverse
from shardloader.pipes.graphs.svg import PALETTE, one_line
from shardloader.wording import install_hint


def _graph(subject: Any) -> Graph:
    return subject if isinstance(subject, Graph) else traverse(subject)


def print_graph(graph: Any, file: TextIO | None = None) -> None:
    """Print the stages of a pipe or a loader, from the sources down, without reading any data.

    Args:
        graph: A pipe, a loader, or a graph from `pipes.traverse`.
        file: Where to print; by default the standard output.

    Raises:
        ConfigError: `graph` is none of these.

    Example:
        >>> debug.print_graph(pipes.iterable(range(9)).batch(2))
        ● iter.Source(range(0, 9))
        ● iter.Batcher(2)
    """
    print("\n".join(text_lines(_graph(graph).nodes)), file=file)


def to_svg(
    graph: Any,
    colours: Mapping[str, str] | None = None,
    captions: Mapping[str, str] | None = None,
) -> str:
    """Draw the stages of a pipe or a loader as a picture.

    Args:
        graph: A pipe, a loader, or a graph from `pipes.traverse`.
        colours: The colours to fill boxes with, by the name of the node.
        captions: A line to add to boxes, by the name of the node.

    Returns:
        The text of an SVG file that needs nothing else.

    Raises:
        ConfigError: `graph` is none of these.

    Example:
        >>> from pathlib import Path
        >>> size = Path("loader.svg").write_text(debug.to_svg(sl.load("shards", 64)), "utf-8")
    """
    return svg.draw(_graph(graph).nodes, colours, captions)


def to_mermaid(graph: Any) -> str:
    """Describe the stages of a pipe or a loader as a Mermaid flowchart, for Markdown pages.

    Args:
        graph: A pipe, a loader, or a graph from `pipes.traverse`.

    Returns:
        The flowchart's source.

    Raises:
        ConfigError: `graph` is none of these.

    Example:
        >>> debug.to_mermaid(sl.load("shards", 64)).splitlines()[0]
        'flowchart TD'
    """
    graph = _graph(graph)
    ids = _ids(graph)
    shapes = {"iter": '(["{}"])', "map": '["{}"]', "tier": '{{{{"{}"}}}}'}
    lines = ["flowchart TD"]
    for node in graph.nodes:
        shape = shapes[node.kind].format(_mermaid_text(node.label))
        lines.append(f"{ids[node.name]}{shape}:::{node.kind}")
    lines += [f"{ids[source]} --> {ids[target]}" for source, target in graph.edges]
    for kind, (fill, outline) in PALETTE.items():
        lines.append(f"classDef {kind} fill:{fill},stroke:{outline},color:#000")
    return "\n    ".join(lines) + "\n"


def to_dot(graph: Any) -> str:
    """Describe the stages of a pipe or a loader as a Graphviz graph.

    Args:
        graph: A pipe, a loader, or a graph from `pipes.traverse`.

    Returns:
        The graph's source, in the DOT language.

    Raises:
        ConfigError: `graph` is none of these.

    Example:
        >>> debug.to_dot(sl.load("shards", 64)).splitlines()[0]
        'digraph pipe {'
    """
    graph = _graph(graph)
    ids = _ids(graph)
    styles = {"iter": "filled,rounded", "map": "filled", "tier": "filled,dashed"}
    lines = ["digraph pipe {", 'node [shape=box, fontname="monospace", fontsize=11];']
    for node in graph.nodes:
        fill, outline = PALETTE[node.kind]
        lines.append(
            f'{ids[node.name]} [label="{_dot_text(node.label)}", style="{styles[node.kind]}", '
            f'fillcolor="{fill}", color="{outline}"];'
        )
    lines += [f"{ids[source]} -> {ids[target]};" for source, target in graph.edges]
    return "\n    ".join(lines) + "\n}\n"


def to_networkx(graph: Any) -> Any:
    """Convert the stages of a pipe or a loader to a NetworkX graph.

    Args:
        graph: A pipe, a loader, or a graph from `pipes.traverse`.

    Returns:
        A `networkx.DiGraph` of node names, each with the attributes `label`, `kind` and `pipe`.

    Raises:
        ConfigError: `graph` is none of these.
        ImportError: NetworkX is not installed.

    Example:
        >>> list(debug.to_networkx(pipes.iterable(range(9)).batch(2)).edges)
        [('iter.Source', 'iter.Batcher')]
    """
    try:
        import networkx
    except ImportError as error:
        raise ImportError(f"to_networkx needs networkx; {install_hint('viz')}") from error
    graph = _graph(graph)
    result = networkx.DiGraph()
    for node in graph.nodes:
        result.add_node(node.name, label=node.label, kind=node.kind, pipe=node.pipe)
    result.add_edges_from(graph.edges)
    return result


def _ids(graph: Graph) -> dict[str, str]:
    return {node.name: f"n{number}" for number, node in enumerate(graph.nodes)}


def _mermaid_text(text: str) -> str:
    # Labels are read as Markdown, HTML and directives, so all but harmless letters become entities.
    return "".join(
        letter if letter.isalnum() or letter in " .,=()" else f"#{ord(letter)};"
        for letter in one_line(text)
    )


def _dot_text(text: str) -> str:
    return one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

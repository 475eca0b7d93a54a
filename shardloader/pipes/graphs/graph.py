"""A pipe as a graph of named stages. Nothing here reads data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardloader.pipes.graphs import svg
from shardloader.pipes.graphs.node import Node
from shardloader.pipes.pipe import Pipe, as_pipe, upstream


@dataclass(frozen=True)
class Graph:
    """The stages of a pipe and their connections, as `traverse` finds them.

    A notebook shows it as a picture, and the functions of `shardloader.debug` export it.

    Attributes:
        nodes: Each stage once, after all its inputs. A node has a unique `name`, a `label` to
            show, the names of its `inputs`, and its `pipe`.

    Example:
        >>> graph = pipes.traverse(pipes.iterable(range(9)).batch(2))
        >>> [node.label for node in graph.nodes]
        ['iter.Source(range(0, 9))', 'iter.Batcher(2)']
    """

    nodes: tuple[Node, ...]

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Pairs of names, in the direction that elements flow."""
        return [(source, node.name) for node in self.nodes for source in node.inputs]

    def __repr__(self) -> str:
        return f"Graph({', '.join(node.name for node in self.nodes)})"

    def _repr_svg_(self) -> str:
        return svg.draw(self.nodes)


def traverse(*pipes: Any) -> Graph:
    """Find the stages of one or more pipes, without reading any data.

    Args:
        *pipes: Pipes, loaders or cursors.

    Returns:
        One graph of them and of all that they read.

    Raises:
        ConfigError: An argument is none of these.

    Example:
        >>> pipes.traverse(pipes.iterable(range(9)).batch(2)).edges
        [('iter.Source', 'iter.Batcher')]
    """
    stages = upstream([as_pipe(pipe) for pipe in pipes])
    names: dict[int, str] = {}
    nodes = []
    for pipe, name in zip(stages, _names(stages), strict=True):
        # An input that has no name yet reads this stage in turn; that edge would close a loop.
        inputs = tuple(dict.fromkeys(names[id(p)] for p in pipe.inputs() if id(p) in names))
        for tier, detail in pipe.tiers():
            nodes.append(Node(f"{name}/{tier}", tier, detail, "tier", inputs, pipe))
            inputs = (nodes[-1].name,)
        nodes.append(Node(name, name, pipe._detail(), pipe.kind, inputs, pipe))
        names[id(pipe)] = name
    return Graph(tuple(nodes))


def _names(stages: Sequence[Pipe]) -> list[str]:
    """Class names, numbered from the source onwards where a class occurs more than once."""
    plain = [pipe._stage_name() for pipe in stages]
    occurrences = Counter(plain)
    numbers: Counter[str] = Counter()
    names = []
    for stem in plain:
        name = stem
        while occurrences[stem] > 1 and name in occurrences:
            numbers[stem] += 1
            name = f"{stem}_{numbers[stem]}"
        names.append(name)
    return names

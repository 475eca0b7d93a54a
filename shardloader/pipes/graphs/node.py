"""One box of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardloader.pipes.pipe import Pipe


@dataclass(frozen=True)
class Node:
    """A stage, or one of its inner tiers."""

    name: str  #: unique in its graph, such as "iter.Mapper_2" or "iter.Loader/plan"
    title: str  #: the name to show: a tier's is its own part alone
    detail: str
    kind: str  #: "iter", "map" or "tier"
    inputs: tuple[str, ...]
    pipe: Pipe

    @property
    def label(self) -> str:
        return f"{self.title}({self.detail})"


def readers_of(nodes: Sequence[Node]) -> dict[str, list[str]]:
    """For the name of each node, those of the nodes that read it."""
    readers: dict[str, list[str]] = {node.name: [] for node in nodes}
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node.name)
    return readers

"""See inside a pipe or a loader."""

from shardloader.debug.drawing import print_graph, to_dot, to_mermaid, to_networkx, to_svg

__all__ = ["print_graph", "to_dot", "to_mermaid", "to_networkx", "to_svg"]

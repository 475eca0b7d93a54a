"""See inside a pipe or a loader."""

from shardloader.debug.drawing import print_graph, to_dot, to_mermaid, to_networkx, to_svg
from shardloader.debug.profiling.profile import Profile, profile

__all__ = ["Profile", "print_graph", "profile", "to_dot", "to_mermaid", "to_networkx", "to_svg"]

"""Mappings, the shared arena and its leases, and what this host allows a rank to use."""

from shardloader.memory import forks as forks  # From now on, a fork gets new locks.

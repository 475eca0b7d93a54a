"""Mappings, the shared arena and its leases, and what this host allows a rank to use."""

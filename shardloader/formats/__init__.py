"""Shard files: listing, describing, reading and writing them."""

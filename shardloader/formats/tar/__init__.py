"""Tar shards in the WebDataset convention."""

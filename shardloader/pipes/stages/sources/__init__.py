"""Stages that read data: iterables, indexed data and chunked readers."""

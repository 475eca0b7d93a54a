"""Turns text, tables, arrays and media into shards, and inspects, verifies and indexes those.

`api.prepare` is the entry point. `pipeline` checks its arguments, and takes the rows through
`read`, `encode` and `write`. `manifests`, `listed_files` and `inspection` work on data that exists
already.
"""

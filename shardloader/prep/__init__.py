"""Text, JSON, CSV, Parquet and arrays into shards; and inspecting, verifying and indexing them.

`api.prepare` checks the settings, and `pipeline` takes the rows through `read`, `encode` and
`write`. `checking` and `inspection` work on shards that exist already.
"""

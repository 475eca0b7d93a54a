"""The job behind `load`: shards of named fields, planned from their row counts and lengths."""

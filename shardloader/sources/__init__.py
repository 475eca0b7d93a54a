"""What `load` reads, seen as shards with blocks of rows."""

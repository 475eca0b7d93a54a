"""From encoded rows to a corpus on disk: split, shuffled, cut into shards and put in place."""

"""How the `peers` topic gives every loader the same job, checks it and times it."""

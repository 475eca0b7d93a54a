"""Which rows form which batch on which rank: arithmetic with no I/O and no threads."""

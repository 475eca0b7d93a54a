"""The former name of `first_rows.settled`."""

from shardloader.collate.decoders.first_rows import settled

with_rates = settled

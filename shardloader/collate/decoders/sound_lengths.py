"""The former name of `lengths.measure_files`."""

from shardloader.collate.decoders.lengths import measure_files

measure_sounds = measure_files

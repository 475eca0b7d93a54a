"""The loaders that the `peers` topic compares, one library a file. All but ours run without
shardloader.

A module has `batches(job, **setting)`, a generator of `job.epochs` shuffled epochs of batches, and
may have `convert(job, folder)`, which writes the rows in the library's own format.
"""

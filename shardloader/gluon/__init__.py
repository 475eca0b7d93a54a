"""GluonNLP's `loading`, `sampler` and `batchify` modules, with MXNet arrays as output."""

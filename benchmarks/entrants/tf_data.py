"""tf.data: tensors in memory, or gzipped TFRecords, gathered a run of batches at a time."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table, plan

AUTOTUNE = tf.data.AUTOTUNE


def convert(job: Job, folder: Path) -> None:
    if not job.codec:
        return
    for number, part in enumerate(Table.mapped(job).parts()):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord"), "GZIP") as writer:
            for array in (part.values, part.offsets, part.label):
                writer.write(array.tobytes())


def pad_long(values, offsets):
    """An index for each item. Padding is read from a zero after the last value."""

    def pad(rows, lengths, widths):
        starts = tf.gather(offsets, rows)
        places = tf.ragged.range(starts, starts + widths)
        inside = places.flat_values < tf.gather(starts + lengths, places.value_rowids())
        return tf.gather(values, tf.where(inside, places.flat_values, offsets[-1]))

    return pad


def pad_short(values, offsets):
    """One ragged gather, which follows each row with a row of zeros of the length it lacks."""
    ends = tf.cumsum(tf.range(tf.reduce_max(offsets[1:] - offsets[:-1]) + 1))
    extended = tf.RaggedTensor.from_row_splits(
        tf.pad(values[: offsets[-1]], [[0, ends[-1]]]),
        tf.concat([offsets, offsets[-1] + ends], 0),
        validate=False,
    )

    def pad(rows, lengths, widths):
        zeros = tf.size(offsets, tf.int64) - 1 + widths - lengths
        return tf.gather(extended, tf.reshape(tf.stack([rows, zeros], 1), [-1])).flat_values

    return pad


def one_pass(job: Job, seed, values, offsets, label, parallel: bool) -> tf.data.Dataset:
    def planned(seed, offsets=None):
        lengths = None if offsets is None else np.diff(offsets)
        rows = plan(job, job.rows if lengths is None else len(lengths), lengths, int(seed))
        return np.concatenate(rows), np.cumsum([0, *map(len, rows)])

    arguments = [seed, offsets] if job.ragged else [seed]
    found = tf.numpy_function(planned, arguments, [tf.int64, tf.int64])
    order, bounds = (tf.ensure_shape(part, [None]) for part in found)
    pad = (pad_long if job.budget else pad_short)(values, offsets) if job.ragged else None

    def gather(first):
        cuts = bounds[first : first + job.run + 1]
        rows, cuts = order[cuts[0] : cuts[-1]], cuts - cuts[0]
        if not job.ragged:
            return {"cuts": cuts, "values": tf.gather(values, rows)}
        lengths = tf.gather(offsets, rows + 1) - tf.gather(offsets, rows)
        batch = tf.ragged.row_splits_to_segment_ids(cuts)
        widths = tf.math.segment_max(lengths, batch)
        padded = pad(rows, lengths, tf.gather(widths, batch))  # all the run's rows, end to end
        run = {"cuts": cuts, "values": padded, "widths": widths, "lengths": lengths}
        return run if label is None else run | {"label": tf.gather(label, rows)}

    firsts = tf.data.Dataset.range(0, tf.size(bounds, tf.int64) - 1, job.run)
    return firsts.map(gather, num_parallel_calls=AUTOTUNE if parallel else None)


def in_memory(job: Job, parallel: bool) -> tf.data.Dataset:
    table = Table.mapped(job)
    values = table.values
    if job.budget:
        values = np.concatenate([values, np.zeros_like(values[:1])])
    # Variables, since a constant would be copied into the graph.
    values, offsets, label = (
        None if array is None else tf.Variable(array, trainable=False)
        for array in (values, table.offsets, table.label)
    )
    epochs = tf.data.Dataset.range(job.epochs)
    return epochs.flat_map(lambda seed: one_pass(job, seed, values, offsets, label, parallel))


def from_records(job: Job, parallel: bool) -> tf.data.Dataset:
    def decode(seed, file):
        records = tf.data.TFRecordDataset(file, "GZIP").batch(3).get_single_element()
        types = (tf.int32, tf.int64, tf.int64)
        values, offsets, label = (tf.io.decode_raw(records[i], t) for i, t in enumerate(types))
        return seed, values, offsets, label

    files = sorted(map(str, Path(job.own).iterdir()))
    order = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat(job.epochs)
    shards = order.enumerate().map(decode, num_parallel_calls=AUTOTUNE)
    return shards.flat_map(lambda *shard: one_pass(job, *shard, parallel))


def split(job: Job, run: dict):
    values, start = run["values"], 0
    for number, (first, last) in enumerate(pairwise(run["cuts"].tolist())):
        if not job.ragged:
            yield job.transform_batch({job.field: values[first:last]})
            continue
        stop = start + (last - first) * int(run["widths"][number])
        padded = values[start:stop].reshape(last - first, -1, *values.shape[1:])
        batch = {job.field: padded, f"{job.field}_length": run["lengths"][first:last]}
        if "label" in run:
            batch["label"] = run["label"][first:last]
        yield batch
        start = stop


def batches(job: Job, parallel: bool):
    """A Python transform would hold the GIL in `map` as well, so it runs in the loop, for less."""
    dataset = (from_records if job.codec else in_memory)(job, parallel)
    for run in dataset.prefetch(AUTOTUNE).as_numpy_iterator():
        yield from split(job, run)

/* A whole run of batches, with all their arrays, in one call that releases the GIL once. */
#include "kernel.h"

#include <sys/stat.h>

#define FETCHED_ROWS 64

enum { STAT_ROWS, STAT_ITEMS, STAT_CELLS, STAT_BYTES, STAT_COLUMNS = 6 };

typedef struct {
    const Spec *spec;
    const int64_t *rows, *starts, *sizes, *lines, *rooms;
    const Cut *cuts;
    int64_t row_count, batches, room_columns;
    int repeated;
    unsigned long long most_bytes;
    int64_t *batch_stats, *versions;
    Entry *entries;
    /* Arrays go to `made` and its pool, or to the places in `data`. Else they are only measured. */
    Batches *made;
    Pool *pool;
    char **data;
    int64_t *slots, capacity;
    Cut *slot_cuts, *unpadded;
    int trimmed_by; /* the input from which `unpadded` was found for this batch, or -1 */
    Batch batch;
} Run;

static void release(Run *run) {
    free(run->slots), free(run->slot_cuts), free(run->unpadded), free(run->batch.rows);
}

static Status reserve(Run *run, int64_t count) {
    if (count <= run->capacity) return OK;
    release(run);
    run->slot_cuts = calloc(run->cuts ? count : 1, sizeof(Cut));
    run->unpadded = calloc(count, sizeof(Cut));
    run->slots = calloc(count, sizeof(int64_t));
    run->batch.rows = calloc(count, sizeof(Row));
    run->capacity = count;
    return run->slots && run->slot_cuts && run->unpadded && run->batch.rows ? OK : NO_MEMORY;
}

/* Batches that follow each other have their row numbers anywhere in the plan. */
static void fetch_rows(const Run *run, int64_t number) {
    if (number >= run->batches || (uint64_t)run->starts[number] > (uint64_t)run->row_count) return;
    const int64_t start = run->starts[number];
    const int64_t count = least(least(run->sizes[number], run->row_count - start), FETCHED_ROWS);
    for (int64_t i = 0; i < count; i += CACHE_LINE / 8) __builtin_prefetch(run->rows + start + i);
}

/* The batch's rows, with filler where the recipe wants a full size. A packed batch has as many
 * slots in each line as its fullest line has rows, unless the spec asks for more. */
static Status lay_out(Run *run, int64_t number) {
    Batch *batch = &run->batch;
    const int64_t start = run->starts[number], size = run->sizes[number];
    const int64_t full = run->spec->full_size;
    if (start < 0 || size < 0 || size > run->row_count - start) return BAD_LAYOUT;
    fetch_rows(run, number + 1);
    const int64_t *rows = run->rows + start, *lines = run->lines ? run->lines + start : NULL;
    int64_t per_line = lines ? most(run->spec->least_per_line, 0) : 1;
    for (int64_t i = 0, first = 0; lines && i < size; i++) {
        if (lines[i] < (i ? lines[i - 1] : 0) || lines[i] >= full) return BAD_LAYOUT;
        if (lines[i] != lines[first]) first = i;
        per_line = most(per_line, i - first + 1);
    }
    batch->dimensions = lines ? 2 : 1;
    batch->shape[0] = lines ? full : most(full, size), batch->shape[1] = per_line;
    if (__builtin_mul_overflow(batch->shape[0], per_line, &batch->count) ||
        reserve(run, batch->count) != OK)
        return NO_MEMORY;
    batch->slots = rows, batch->cuts = run->cuts ? run->cuts + start : NULL;
    if (!lines && batch->count == size) return OK;
    batch->slots = run->slots, batch->cuts = run->cuts ? run->slot_cuts : NULL;
    for (int64_t i = 0; i < batch->count; i++) run->slots[i] = -1;
    for (int64_t i = 0, first = 0; i < size; i++) {
        if (lines && lines[i] != lines[first]) first = i;
        const int64_t slot = lines ? lines[i] * per_line + i - first : i;
        run->slots[slot] = rows[i];
        if (run->cuts) run->slot_cuts[slot] = run->cuts[start + i];
    }
    return OK;
}

/* A row that is cut into parts counts in the batch in which it begins. */
static int64_t rows_begun(const Run *run, int64_t number) {
    int64_t rows = run->sizes[number];
    for (int64_t i = 0; run->cuts && i < run->sizes[number]; i++)
        rows -= !run->cuts[run->starts[number] + i].begins;
    return rows;
}

static Status find_rows(Run *run, int64_t number, const Input *input) {
    if (input->room >= run->room_columns) return BAD_LAYOUT;
    const int64_t room = input->room < 0 ? -1 : run->rooms[number * run->room_columns + input->room];
    Status status = OK;
    if (input->trim >= 0 && input->trim != run->trimmed_by) {
        const Input *mask = &run->spec->inputs[run->trimmed_by = input->trim];
        if ((status = find_rows(run, number, mask)) != OK ||
            (status = find_unpadded(&run->batch, mask, run->unpadded)) != OK)
            return status;
    }
    const Cut *const planned = run->batch.cuts;
    if (input->trim >= 0) run->batch.cuts = run->unpadded;
    status = locate(&run->batch, input, room);
    run->batch.cuts = planned;
    if (status != OK || input->like < 0) return status;
    return check_lengths(&run->batch, input, &run->spec->inputs[input->like]);
}

static int is_dense(const Spec *spec, const Output *output) {
    return output->kind == VALUES && !spec->inputs[output->input].ragged;
}

/* Writes an array whose rows have been located, and whose entry has its shape. */
static Status write_array(Run *run, const Output *output, int64_t at, char **out) {
    const int64_t bytes = run->entries[at].bytes;
    if (!(*out = run->data ? run->data[at] : allocate(run->made, at, run->pool)))
        return run->batch.fault = bytes, NO_MEMORY;
    return fill(&run->batch, run->spec, output, run->repeated, *out, bytes);
}

/* Measures all arrays of a batch, and writes those that are not dense. */
static Status make_batch(Run *run, int64_t number) {
    const Spec *spec = run->spec;
    Batch *batch = &run->batch;
    int64_t *batch_stats = run->batch_stats + STAT_COLUMNS * number;
    const Input *located = NULL;
    Status status = lay_out(run, number);
    run->trimmed_by = -1;
    memset(batch_stats, 0, 8 * STAT_COLUMNS);
    if (status == OK) batch_stats[STAT_ROWS] = rows_begun(run, number);
    for (Py_ssize_t i = 0; status == OK && i < spec->output_count; i++) {
        const Output *output = &spec->outputs[i];
        const Input *input = output->kind < INDEX ? &spec->inputs[output->input] : NULL;
        if (input && input->ragged && input != located &&
            (status = find_rows(run, number, located = input)) != OK)
            break;
        if (output->kind == VALUES && input->ragged) {
            batch_stats[STAT_ITEMS] += (uint64_t)batch->items;
            batch_stats[STAT_CELLS] += (uint64_t)batch->lines * batch->width;
        }
        const int64_t at = number * spec->output_count + i;
        Entry *entry = &run->entries[at];
        const int64_t expected = entry->bytes;
        if ((status = shape_of(batch, input, output, entry)) != OK) break;
        batch_stats[STAT_BYTES] += (uint64_t)entry->bytes;
        if (!(run->made || run->data) || output->kind == NOTHING) continue;
        if (run->data && entry->bytes != expected) return BAD_OFFSETS; /* since it was measured */
        if (is_dense(spec, output)) continue;
        char *out;
        if ((status = write_array(run, output, at, &out)) != OK || output->kind != LABELS) continue;
        int64_t *const labels = (int64_t *)out;
        if (output->mask < 0) status = ignore_labels(batch, located, 0, labels, entry->bytes);
        for (int m = output->mask; status == OK && m >= 0 && m < spec->input_count; m++)
            if ((status = find_rows(run, number, located = &spec->inputs[m])) == OK)
                status = ignore_labels(batch, located, 1, labels, entry->bytes);
    }
    return status;
}

/* Writes one dense array of every batch. A column at a time, the pages stay in the TLB. */
static Status write_dense(Run *run, Py_ssize_t place) {
    const Spec *spec = run->spec;
    const Output *output = &spec->outputs[place];
    Status status = OK;
    char *out;
    for (int64_t number = 0; status == OK && number < run->batches; number++)
        if ((status = lay_out(run, number)) == OK &&
            (status = locate(&run->batch, &spec->inputs[output->input], -1)) == OK)
            status = write_array(run, output, number * spec->output_count + place, &out);
    return status;
}

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* As memory/mapping.py's `version_of`, or -1 without a file. */
static int64_t version_of(const char *path) {
    struct stat file;
    if (stat(path, &file)) return -1;
    const uint64_t second = 1000000000, parts[] = {
        file.st_ino, file.st_size, second * file.st_mtim.tv_sec + file.st_mtim.tv_nsec,
        second * file.st_ctim.tv_sec + file.st_ctim.tv_nsec};
    uint64_t version = 0;
    for (int i = 0; i < 4; i++) version = version * 1000003 + parts[i];
    return version & INT64_MAX;
}

static Status make_run(Run *run) {
    Status status = OK;
    int64_t number = 0;
    for (uint64_t bytes = 0; status == OK && number < run->batches && bytes <= run->most_bytes;) {
        status = make_batch(run, number);
        bytes += run->batch_stats[STAT_COLUMNS * number++ + STAT_BYTES];
    }
    run->batches = number;
    for (Py_ssize_t i = 0; status == OK && i < run->spec->output_count; i++)
        if ((run->made || run->data) && is_dense(run->spec, &run->spec->outputs[i]))
            status = write_dense(run, i);
    finish_stores();
    release(run);
    /* From Python, each of these calls would have to wait for the GIL again. */
    for (Py_ssize_t i = 0; run->versions && i < run->spec->path_count; i++)
        run->versions[i] = version_of(run->spec->paths[i]);
    return status;
}

/* An array that may be None, and must have `count` numbers unless that is negative. */
static int read_ints(PyObject *array, int optional, int64_t count, void *numbers, int64_t *found) {
    int64_t size = 0;
    if (optional && array == Py_None) return 1;
    int64_t *data = ints_of(array, &size);
    memcpy(numbers, &data, sizeof data);
    if (found) *found = size;
    if (data && count >= 0 && size != count) return raise_status(BAD_LAYOUT, 0), 0;
    return data != NULL;
}

PyObject *kernel_gather(PyObject *module, PyObject *args) {
    PyObject *spec, *rows, *starts, *sizes, *lines, *rooms, *cuts, *batch_stats;
    PyObject *versions, *table, *memory;
    Run run = {0};
    int64_t room_count = 0;
    if (!PyArg_ParseTuple(args, "O(OOOOOpKO)OOOO", &spec, &rows, &starts, &sizes, &lines, &rooms,
                          &run.repeated, &run.most_bytes, &cuts, &batch_stats, &versions, &table,
                          &memory) ||
        !(run.spec = spec_of(spec)) || !read_ints(rows, 0, -1, &run.rows, &run.row_count) ||
        !read_ints(starts, 0, -1, &run.starts, &run.batches) ||
        !read_ints(sizes, 0, run.batches, &run.sizes, NULL) ||
        !read_ints(lines, 1, run.row_count, &run.lines, NULL) ||
        !read_ints(cuts, 1, run.row_count * (int64_t)(sizeof(Cut) / 8), &run.cuts, NULL) ||
        !read_ints(rooms, 1, -1, &run.rooms, &room_count) ||
        !read_ints(batch_stats, 0, STAT_COLUMNS * run.batches, &run.batch_stats, NULL) ||
        !read_ints(versions, 1, run.spec->path_count, &run.versions, NULL))
        return NULL;
    const int64_t arrays = run.batches * run.spec->output_count;
    run.room_columns = room_count / most(run.batches, 1);
    Status status = OK;
    if (PyCapsule_CheckExact(memory)) {
        if (!(run.pool = pool_of(memory)) ||
            !(run.made = new_batches(run.spec->described, run.batches, &run.entries)))
            return NULL;
    } else if (!read_ints(table, 0, arrays * (int64_t)(sizeof(Entry) / 8), &run.entries, NULL)) {
        return NULL;
    } else if (memory != Py_None && !(run.data = calloc(arrays + 1, sizeof(char *)))) {
        status = NO_MEMORY;
    }
    for (int64_t i = 0; run.data && i < arrays; i++) {
        const Output *output = &run.spec->outputs[i % run.spec->output_count];
        if (output->kind == NOTHING) continue;
        /* Values are copied as bytes, and all else is written as numbers. */
        const int64_t alignment = output->kind == VALUES ? 1 : most(output->item_bytes, 1);
        run.data[i] = place_in(memory, &run.entries[i]);
        if (!run.data[i] || (uintptr_t)run.data[i] % alignment) status = BAD_LAYOUT;
    }
    if (status == OK) {
        Py_BEGIN_ALLOW_THREADS
        status = make_run(&run);
        Py_END_ALLOW_THREADS
    }
    free(run.data);
    if (status == OK && run.made) return shortened(run.made, run.batches);
    if (status == OK) return PyLong_FromLongLong(run.batches);
    Py_XDECREF((PyObject *)run.made);
    return raise_status(status, run.batch.fault);
}

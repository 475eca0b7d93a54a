/* Puts a window's rows in order: by group, shuffled, or spread over the sources of a mix. */
#include "kernel.h"
#include <numpy/random/bitgen.h>

/* The place that a row is swapped to is fetched this many rows early. */
#define AHEAD 16

typedef struct {
    const char *numbers; /* int8 or int64, or NULL if all rows are in group 0 */
    int narrow;
} Groups;

static inline uint64_t group_of(Groups groups, int64_t row) {
    if (!groups.numbers) return 0;
    return groups.narrow ? ((const int8_t *)groups.numbers)[row] : load(groups.numbers, row);
}

/* Fisher and Yates's shuffle, inside out. Each row comes with 32 random bits above its number. */
static void shuffle(uint64_t *rows, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        const int64_t later = least(at + AHEAD, count - 1);
        __builtin_prefetch(rows + ((rows[later] >> 32) * (later + 1) >> 32), 1);
        const uint64_t row = rows[at], place = (row >> 32) * (at + 1) >> 32;
        rows[at] = rows[place];
        rows[place] = (uint32_t)row;
    }
}

/* Neighbours often have one group, and would wait for each other to add to the same count. */
#define TALLIES 4

/* A counting sort, after which each group is shuffled while it is in the processor's cache. */
static inline __attribute__((always_inline)) Status
deal(Groups groups, const int64_t *rows, bitgen_t *generator, int64_t *restrict counts,
     uint64_t kinds, uint64_t *restrict out, int64_t count) {
    const uint64_t tallies = groups.narrow ? TALLIES : 1;
    int64_t *restrict const next = calloc(tallies * kinds + 1, 8);
    if (!next) return NO_MEMORY;
    int64_t done = next[0] = groups.numbers || !kinds ? 0 : count;
    for (uint64_t group; done < count && (group = group_of(groups, done)) < kinds; done++)
        next[done % tallies * kinds + group]++;
    for (uint64_t group = 0, start = 0; group < kinds; start += counts[group++]) {
        counts[group] = 0;
        for (uint64_t at = 0; at < tallies; at++) counts[group] += next[at * kinds + group];
        next[group] = start;
    }
    const int counted = done == count;
    done = 0;
    for (uint64_t bits = 0; counted && done < count; done++, bits >>= 32) {
        const uint64_t row = rows ? rows[done] : done;
        if (row >= (uint64_t)count) break;
        const uint64_t group = group_of(groups, row);
        if (group >= kinds || next[group] >= count) break;
        if (generator && done % 2 == 0) bits = generator->next_raw(generator->state);
        out[groups.numbers ? next[group]++ : done] = bits << 32 | row;
    }
    free(next);
    if (done < count) return BAD_LAYOUT;
    for (uint64_t group = 0; generator && group < kinds; out += counts[group++])
        shuffle(out, counts[group]);
    return OK;
}

PyObject *kernel_deal(PyObject *module, PyObject *args) {
    Py_buffer numbers;
    PyObject *given, *seeded, *counted, *dealt, *capsule = NULL;
    if (!PyArg_ParseTuple(args, "z*OOOO", &numbers, &given, &seeded, &counted, &dealt)) return NULL;
    int64_t count = 0, kinds = 0, given_count = 0, *rows = NULL, *counts, *out;
    bitgen_t *generator = NULL;
    Status status = BAD_LAYOUT;
    if ((counts = ints_of(counted, &kinds)) && (out = ints_of(dealt, &count)) &&
        (given == Py_None || ((rows = ints_of(given, &given_count)) && given_count == count)) &&
        (seeded == Py_None || ((capsule = PyObject_GetAttrString(seeded, "capsule")) &&
                               (generator = PyCapsule_GetPointer(capsule, "BitGenerator")))) &&
        (!numbers.buf || numbers.len == count || numbers.len == 8 * count)) {
        if (generator && count > UINT32_MAX) {
            PyErr_SetString(PyExc_ValueError, "a window must have fewer than 2**32 rows");
        } else {
            Py_BEGIN_ALLOW_THREADS
            /* The compiler makes a loop for each kind of groups. */
#define DEAL(...) deal((Groups){__VA_ARGS__}, rows, generator, counts, kinds, (uint64_t *)out, count)
            if (!numbers.buf) status = DEAL(NULL, 0);
            else status = numbers.len == count ? DEAL(numbers.buf, 1) : DEAL(numbers.buf, 0);
            Py_END_ALLOW_THREADS
        }
    }
    Py_XDECREF(capsule);
    PyBuffer_Release(&numbers);
    return result_of(status);
}

/* Row i of a source with n rows is due at (2 i + 1) count / n, rounded down. The product could
 * overflow, so each quotient follows from the one before. */
typedef struct {
    int64_t first, share, row, time, rest, step, step_rest;
} Due;

#define TIMES_AT_ONCE 2048

static inline Due first_due(int64_t first, int64_t share, int64_t count) {
    const int64_t n = most(share, 1);
    return (Due){first, share, 0, count / n, count % n, 2 * count / n, 2 * count % n};
}

static inline int is_due(Due due, int64_t before) {
    return due.row < due.share && due.time < before;
}

static inline Due after(Due due) {
    const int64_t carries = due.rest + due.step_rest >= due.share;
    due.time += due.step + carries;
    due.rest += due.step_rest - (-carries & due.share);
    due.row++;
    return due;
}

static Status spread(const int64_t *shares, int64_t sources, const int64_t *rows, int64_t *out,
                     int64_t count) {
    int64_t left = count;
    for (int64_t source = 0; source < sources; left -= shares[source++])
        if (shares[source] < 0 || shares[source] > left) return BAD_LAYOUT;
    if (left) return BAD_LAYOUT;
    /* A counting sort by time, of as many times at once as fit in the processor's cache. */
    const int64_t times = most(TIMES_AT_ONCE, 8 * sources);
    int64_t *restrict const next = malloc(8 * times + 8);
    Due *const dues = malloc(sizeof(Due) * sources + 1);
    for (int64_t source = 0, first = 0; dues && source < sources; first += shares[source++])
        dues[source] = first_due(first, shares[source], count);
    for (int64_t start = 0, done = 0; next && dues && start < 2 * count; start += times) {
        memset(next, 0, 8 * times + 8);
        for (int64_t source = 0; source < sources; source++)
            for (Due due = dues[source]; is_due(due, start + times); due = after(due))
                next[due.time - start + 1]++;
        for (int64_t time = 0; time <= times; time++) next[time] = done += next[time];
        for (int64_t source = 0; source < sources; source++) {
            Due due = dues[source];
            for (; is_due(due, start + times); due = after(due))
                out[next[due.time - start]++] = due.first + (uint64_t)rows[due.first + due.row];
            dues[source] = due;
        }
    }
    const Status status = next && dues ? OK : NO_MEMORY;
    free(next);
    free(dues);
    return status;
}

PyObject *kernel_spread(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    if (!PyArg_ParseTuple(args, "OOO", arrays, arrays + 1, arrays + 2)) return NULL;
    int64_t sources, given, count, *shares, *rows, *out;
    Status status = BAD_LAYOUT;
    if ((shares = ints_of(arrays[0], &sources)) && (rows = ints_of(arrays[1], &given)) &&
        (out = ints_of(arrays[2], &count)) && given == count) {
        Py_BEGIN_ALLOW_THREADS
        status = spread(shares, sources, rows, out, count);
        Py_END_ALLOW_THREADS
    }
    return result_of(status);
}

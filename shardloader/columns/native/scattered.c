/* Works on thousands of ranges of rows at once, so that no range costs any Python. */
#include "kernel.h"
#include <sys/mman.h>

/* Linux reads no more than a device's readahead for one piece of advice, by default this much. */
#define ADVISED_BYTES (128 << 10)

/* A range of rows is fetched this many ranges before it is read. */
#define AHEAD 8

/* The first lines of a range, whose place has not been checked yet. */
static inline void fetch(const void *data, uint64_t byte) {
    for (int line = 0; line < 3; line++)
        __builtin_prefetch((const char *)((uintptr_t)data + byte + line * CACHE_LINE));
}

static inline int64_t segment_of(const char *starts, int64_t segments, int64_t row) {
    int64_t at = 0;
    for (int64_t left = segments; left > 1; left -= left / 2)
        at += load(starts, at + left / 2) <= row ? left / 2 : 0;
    return at;
}

enum { STARTS, ROWS, COUNTS, FIRSTS, LENGTHS_OUT, ARRAYS };

/* Each of `rows` begins a range of `counts` rows, or of one. */
static Status find(const Py_buffer *offsets, int64_t segments, const Py_buffer *arrays) {
    const char *const starts = arrays[STARTS].buf, *const rows = arrays[ROWS].buf;
    const char *const counts = arrays[COUNTS].buf, *own = NULL;
    char *const firsts = arrays[FIRSTS].buf, *const lengths = arrays[LENGTHS_OUT].buf;
    const int64_t ranges = arrays[ROWS].len / 8, total = arrays[LENGTHS_OUT].len / 8;
    int64_t low = 0, high = 0, done = 0;
    for (int64_t i = 0; i < ranges; i++) {
        if (counts && i + AHEAD < ranges) {
            const int64_t row = load(rows, i + AHEAD), at = segment_of(starts, segments, row);
            fetch(offsets[at].buf, 8 * ((uint64_t)row - load(starts, at)));
        }
        int64_t row = load(rows, i), left = counts ? load(counts, i) : 1;
        if (left < 0 || left > total - done) return BAD_LAYOUT;
        while (left) {
            if (row < low || row >= high) {
                const int64_t at = segment_of(starts, segments, row);
                low = load(starts, at), high = low + offsets[at].len / 8 - 1, own = offsets[at].buf;
                if (row < low || row >= high) return BAD_LAYOUT;
            }
            const int64_t count = least(left, high - row);
            const char *const from = own + 8 * (row - low);
            if (firsts) memcpy(firsts + 8 * done, from, 8 * count);
            for (int64_t j = 0; j < count; j++) {
                const uint64_t length = (uint64_t)load(from, j + 1) - load(from, j);
                memcpy(lengths + 8 * (done + j), &length, 8);
            }
            row += count, done += count, left -= count;
        }
    }
    return done == total ? OK : BAD_LAYOUT;
}

PyObject *kernel_extents(PyObject *module, PyObject *args) {
    PyObject *tuple, *firsts;
    Py_buffer arrays[ARRAYS] = {0};
    if (!PyArg_ParseTuple(args, "O!y*y*z*Ow*", &PyTuple_Type, &tuple, &arrays[STARTS],
                          &arrays[ROWS], &arrays[COUNTS], &firsts, &arrays[LENGTHS_OUT]))
        return NULL;
    const int64_t segments = PyTuple_Size(tuple);
    Py_buffer *offsets = calloc(segments + 1, sizeof(Py_buffer));
    int held = offsets != NULL;
    if (held && firsts != Py_None)
        held = !PyObject_GetBuffer(firsts, &arrays[FIRSTS], PyBUF_WRITABLE);
    for (int64_t at = 0; held && at < segments; at++)
        held = !PyObject_GetBuffer(PyTuple_GetItem(tuple, at), &offsets[at], PyBUF_SIMPLE);
    Status status = offsets ? BAD_LAYOUT : NO_MEMORY;
    if (held && segments && arrays[STARTS].len >= 8 * segments &&
        (!arrays[COUNTS].buf || arrays[COUNTS].len == arrays[ROWS].len) &&
        (!arrays[FIRSTS].buf || arrays[FIRSTS].len == arrays[LENGTHS_OUT].len)) {
        Py_BEGIN_ALLOW_THREADS
        status = find(offsets, segments, arrays);
        Py_END_ALLOW_THREADS
    }
    /* Releasing a buffer that was never held does nothing. */
    for (int64_t at = 0; offsets && at < segments; at++) PyBuffer_Release(&offsets[at]);
    for (int at = 0; at < ARRAYS; at++) PyBuffer_Release(&arrays[at]);
    free(offsets);
    return result_of(status);
}

/* The numbers at some places, or at all, among ranges that lie end to end. `ends` has the places
 * at which they begin, and at which the last ends. With `picks`, those are the ranges' numbers,
 * counted from the start of each. */
static Status look_up(const char *starts, const char *ends, int64_t ranges, const char *places,
                      const char *picks, char *out, int64_t count) {
    const int64_t total = load(ends, ranges);
    if (!places) {
        int64_t place = 0;
        for (int64_t at = 0; at < ranges; at++) {
            const int64_t start = load(starts, at), first = place;
            const int64_t stop = least(load(ends, at + 1), least(total, count));
            for (; place < stop; place++) {
                const int64_t number = start + (picks ? load(picks, place) : place - first);
                memcpy(out + 8 * place, &number, 8);
            }
        }
        return place == count ? OK : BAD_LAYOUT;
    }
    int shift = 0;
    while (total >> shift > 4 * ranges) shift++;
    int64_t *const directory = malloc(8 * (4 * ranges + 1));
    if (!directory) return NO_MEMORY;
    for (int64_t slot = 0, at = 0; slot << shift < total; directory[slot++] = at)
        while (load(ends, at + 1) <= slot << shift) at++;
    int64_t done = 0;
    for (; done < count; done++) {
        const int64_t place = load(places, done);
        if (picks && done + 4 * AHEAD < count)
            __builtin_prefetch((char *)((uintptr_t)picks + 8ULL * load(places, done + 4 * AHEAD)));
        if (place < 0 || place >= total) break;
        int64_t at = directory[place >> shift];
        at += load(ends, at + 1) <= place; /* mostly enough, and it takes no branch */
        while (load(ends, at + 1) <= place) at++;
        const int64_t number = load(starts, at) + (picks ? load(picks, place) : place - load(ends, at));
        memcpy(out + 8 * done, &number, 8);
    }
    free(directory);
    return done == count ? OK : BAD_LAYOUT;
}

PyObject *kernel_look_up(PyObject *module, PyObject *args) {
    Py_buffer starts, ends, places, out, picks = {0};
    if (!PyArg_ParseTuple(args, "y*y*z*w*|z*", &starts, &ends, &places, &out, &picks)) return NULL;
    Status status = BAD_LAYOUT;
    const int64_t ranges = starts.len / 8;
    const int64_t total = ends.len == 8 * ranges + 8 ? load(ends.buf, ranges) : -1;
    if (total >= 0 && (!places.buf || places.len == out.len) &&
        (!picks.buf || picks.len / 8 == total)) {
        Py_BEGIN_ALLOW_THREADS
        status = look_up(starts.buf, ends.buf, ranges, places.buf, picks.buf, out.buf, out.len / 8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&starts);
    PyBuffer_Release(&ends);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    PyBuffer_Release(&picks);
    return result_of(status);
}

PyObject *kernel_count(PyObject *module, PyObject *args) {
    Py_buffer values, bounds, totals;
    if (!PyArg_ParseTuple(args, "y*y*w*", &values, &bounds, &totals)) return NULL;
    const int wide = totals.len == 8 << 16;
    Status status = wide || totals.len == 8 << 8 ? OK : BAD_LAYOUT;
    int64_t *const counts = totals.buf;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < bounds.len / 16; i++) {
        const int64_t start = load(bounds.buf, 2 * i), stop = load(bounds.buf, 2 * i + 1);
        if (i + AHEAD < bounds.len / 16)
            fetch(values.buf, (uint64_t)load(bounds.buf, 2 * (i + AHEAD)) << wide);
        if (start < 0 || stop > values.len >> wide) status = BAD_LAYOUT;
        else if (wide) for (int64_t at = start; at < stop; at++) counts[((uint16_t *)values.buf)[at]]++;
        else for (int64_t at = start; at < stop; at++) counts[((uint8_t *)values.buf)[at]]++;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&bounds);
    PyBuffer_Release(&totals);
    return result_of(status);
}

PyObject *kernel_advise(PyObject *module, PyObject *args) {
    Py_buffer bounds;
    int advice;
    if (!PyArg_ParseTuple(args, "y*i", &bounds, &advice)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; i < bounds.len / 16; i++) {
        const int64_t stop = load(bounds.buf, 2 * i + 1);
        const int64_t step = advice == MADV_WILLNEED ? ADVISED_BYTES : stop;
        for (int64_t at = load(bounds.buf, 2 * i); at < stop; at += step)
            madvise((void *)(uintptr_t)at, least(step, stop - at), advice);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&bounds);
    return Py_NewRef(Py_None);
}

/* Works on thousands of ranges of rows at once, so that no range costs any Python. */
#include "kernel.h"
#include <sys/mman.h>

/* Linux reads no more than a device's readahead for one piece of advice, by default this much. */
#define ADVISED_BYTES (128 << 10)

static Status find(const Py_buffer *offsets, const char *starts, int64_t segments,
                   const char *rows, int64_t count, char *firsts, char *lengths) {
    int64_t low = 0, high = 0;
    const char *own = NULL;
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = load(rows, i);
        if (row < low || row >= high) {
            int64_t at = 0;
            for (int64_t left = segments; left > 1; left -= left / 2)
                at += load(starts, at + left / 2) <= row ? left / 2 : 0;
            low = load(starts, at), high = low + offsets[at].len / 8 - 1, own = offsets[at].buf;
            if (row < low || row >= high) return BAD_LAYOUT;
        }
        const int64_t first = load(own, row - low);
        const uint64_t length = (uint64_t)load(own, row - low + 1) - first;
        if (firsts) memcpy(firsts + 8 * i, &first, 8);
        memcpy(lengths + 8 * i, &length, 8);
    }
    return OK;
}

PyObject *kernel_extents(PyObject *module, PyObject *args) {
    PyObject *arrays, *starts, *rows, *firsts, *lengths;
    if (!PyArg_ParseTuple(args, "O!OOOO", &PyTuple_Type, &arrays, &starts, &rows, &firsts, &lengths))
        return NULL;
    const int64_t segments = PyTuple_Size(arrays), wanted = segments + 3 + (firsts != Py_None);
    PyObject *const others[] = {starts, rows, lengths, firsts};
    Py_buffer *views = calloc(wanted, sizeof(Py_buffer));
    if (!views) return PyErr_NoMemory();
    int64_t held = 0;
    for (; held < wanted; held++) {
        PyObject *array = held < segments ? PyTuple_GetItem(arrays, held) : others[held - segments];
        const int flags = held >= segments + 2 ? PyBUF_WRITABLE : PyBUF_SIMPLE;
        if (PyObject_GetBuffer(array, &views[held], flags) < 0) break;
    }
    const Py_buffer *const rest = views + segments;
    Status status = BAD_LAYOUT;
    if (held == wanted && segments && rest[0].len >= 8 * segments && rest[2].len == rest[1].len &&
        (firsts == Py_None || rest[3].len == rest[1].len)) {
        char *const first_items = firsts == Py_None ? NULL : rest[3].buf;
        Py_BEGIN_ALLOW_THREADS
        status = find(views, rest[0].buf, segments, rest[1].buf, rest[1].len / 8, first_items,
                      rest[2].buf);
        Py_END_ALLOW_THREADS
    }
    for (int64_t at = 0; at < held; at++) PyBuffer_Release(&views[at]);
    free(views);
    if (held < wanted) return NULL;
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
}

/* The numbers at some places, or at all, among ranges that lie end to end. `ends` has the places
 * at which they begin, and at which the last ends. */
static Status look_up(const char *starts, const char *ends, int64_t ranges, const char *places,
                      char *out, int64_t count) {
    const int64_t total = load(ends, ranges);
    int shift = 0;
    while (total >> shift > 4 * ranges) shift++;
    int64_t *const directory = malloc(8 * (4 * ranges + 1));
    if (!directory) return NO_MEMORY;
    for (int64_t slot = 0, at = 0; slot << shift < total; directory[slot++] = at)
        while (load(ends, at + 1) <= slot << shift) at++;
    int64_t done = 0;
    for (; done < count; done++) {
        const int64_t place = places ? load(places, done) : done;
        if (place < 0 || place >= total) break;
        int64_t at = directory[place >> shift];
        at += load(ends, at + 1) <= place; /* mostly enough, and it takes no branch */
        while (load(ends, at + 1) <= place) at++;
        const int64_t number = load(starts, at) + place - load(ends, at);
        memcpy(out + 8 * done, &number, 8);
    }
    free(directory);
    return done == count ? OK : BAD_LAYOUT;
}

PyObject *kernel_look_up(PyObject *module, PyObject *args) {
    Py_buffer starts, ends, places, out;
    if (!PyArg_ParseTuple(args, "y*y*z*w*", &starts, &ends, &places, &out)) return NULL;
    Status status = BAD_LAYOUT;
    const int one_each = !places.buf || places.len == out.len;
    if (one_each && ends.len == starts.len + 8 && load(ends.buf, starts.len / 8) >= 0) {
        Py_BEGIN_ALLOW_THREADS
        status = look_up(starts.buf, ends.buf, starts.len / 8, places.buf, out.buf, out.len / 8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&starts);
    PyBuffer_Release(&ends);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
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
        if (start < 0 || stop > values.len >> wide) status = BAD_LAYOUT;
        else if (wide) for (int64_t at = start; at < stop; at++) counts[((uint16_t *)values.buf)[at]]++;
        else for (int64_t at = start; at < stop; at++) counts[((uint8_t *)values.buf)[at]]++;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&bounds);
    PyBuffer_Release(&totals);
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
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

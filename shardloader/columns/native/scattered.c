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
            for (int64_t end = segments; end - at > 1;) {
                const int64_t middle = (at + end) / 2;
                if (load(starts, middle) <= row) at = middle;
                else end = middle;
            }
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
    Py_RETURN_NONE;
}

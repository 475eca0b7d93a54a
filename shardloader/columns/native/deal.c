/* Shuffles rows within their groups. */
#include "kernel.h"

/* In a single group, the place of a row is known this many rows early, and is fetched. */
#define AHEAD 24

static Status deal(const char *groups, const char *bits, const char *starts, int64_t kinds,
                   int64_t *sizes, char *out, int64_t count) {
    for (int64_t row = 0; row < count; row++) {
        uint32_t draw;
        if (!groups && row + AHEAD < count) {
            memcpy(&draw, bits + 4 * (row + AHEAD), 4);
            __builtin_prefetch(out + 8 * (draw * (uint64_t)(row + AHEAD + 1) >> 32), 1);
        }
        const int64_t group = groups ? load(groups, row) : 0;
        const int64_t start = group >= 0 && group < kinds ? load(starts, group) : -1;
        if (start < 0 || start >= count - sizes[group]) return BAD_LAYOUT;
        memcpy(&draw, bits + 4 * row, 4);
        char *const hand = out + 8 * start;
        const uint64_t size = sizes[group]++, place = draw * (size + 1) >> 32;
        memmove(hand + 8 * size, hand + 8 * place, 8);
        memcpy(hand + 8 * place, &row, 8);
    }
    return OK;
}

PyObject *kernel_deal(PyObject *module, PyObject *args) {
    Py_buffer groups, bits, starts, out;
    if (!PyArg_ParseTuple(args, "z*y*y*w*", &groups, &bits, &starts, &out)) return NULL;
    const int64_t count = out.len / 8, kinds = starts.len / 8;
    int64_t *sizes = calloc(kinds + 1, sizeof(int64_t));
    Status status = sizes ? BAD_LAYOUT : NO_MEMORY;
    if (sizes && (!groups.buf || groups.len == out.len) && bits.len >= 4 * count) {
        Py_BEGIN_ALLOW_THREADS
        status = deal(groups.buf, bits.buf, starts.buf, kinds, sizes, out.buf, count);
        Py_END_ALLOW_THREADS
    }
    free(sizes);
    PyBuffer_Release(&groups);
    PyBuffer_Release(&bits);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
}

/* Shuffles rows within their groups. */
#include "kernel.h"

PyObject *kernel_deal(PyObject *module, PyObject *args) {
    Py_buffer groups, bits, starts, out;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &groups, &bits, &starts, &out)) return NULL;
    const int64_t count = out.len / 8, kinds = starts.len / 8;
    int64_t *sizes = calloc(kinds + 1, sizeof(int64_t));
    Status status = sizes && groups.len == out.len && bits.len >= 4 * count ? OK : BAD_LAYOUT;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t row = 0; status == OK && row < count; row++) {
        const int64_t group = load(&groups, row);
        const int64_t start = group >= 0 && group < kinds ? load(&starts, group) : -1;
        if (start < 0 || start >= count - sizes[group]) {
            status = BAD_LAYOUT;
            break;
        }
        uint32_t draw;
        memcpy(&draw, (const char *)bits.buf + 4 * row, 4);
        char *const hand = (char *)out.buf + 8 * start;
        const uint64_t size = sizes[group]++, place = draw * (size + 1) >> 32;
        memmove(hand + 8 * size, hand + 8 * place, 8);
        memcpy(hand + 8 * place, &row, 8);
    }
    Py_END_ALLOW_THREADS
    free(sizes);
    PyBuffer_Release(&groups);
    PyBuffer_Release(&bits);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return kernel_finish(status, 0);
}

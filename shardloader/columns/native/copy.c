/* Copies the arrays of a run from one set of buffers to another, and releases the GIL once. */
#include "kernel.h"

typedef struct {
    char *to;
    const char *from;
    int64_t bytes;
} Copy;

PyObject *kernel_copy(PyObject *module, PyObject *args) {
    PyObject *from_table, *from_buffers, *to_table, *to_buffers;
    const Entry *from, *to;
    int64_t from_size, to_size;
    if (!PyArg_ParseTuple(args, "OOOO", &from_table, &from_buffers, &to_table, &to_buffers) ||
        !(from = (Entry *)ints_of(from_table, &from_size)) ||
        !(to = (Entry *)ints_of(to_table, &to_size)))
        return NULL;
    const int64_t count = to_size / (sizeof(Entry) / 8);
    Copy *copies = calloc(count + 1, sizeof(Copy));
    Status status = !copies ? NO_MEMORY : from_size == to_size ? OK : BAD_LAYOUT;
    for (int64_t i = 0; status == OK && i < count; i++) {
        if (!to[i].bytes) continue;
        copies[i] = (Copy){place_in(to_buffers, &to[i]), place_in(from_buffers, &from[i]), to[i].bytes};
        if (!copies[i].to || !copies[i].from || from[i].bytes != to[i].bytes) status = BAD_LAYOUT;
    }
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < count; i++)
        if (copies[i].bytes) memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    Py_END_ALLOW_THREADS
    free(copies);
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
}

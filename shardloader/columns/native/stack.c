/* Puts columns of scalars side by side. */
#include "kernel.h"

/* So many rows of every column, and of the matrix, stay in the cache while they are turned. */
#define BLOCK_ROWS 64

#define TURN(size)                                                                                 \
    for (int64_t row = first; row < last; row++)                                                   \
    memcpy(out + (row * count + column) * (size), columns[column] + row * (size), size)

static void stack(const char **columns, int64_t count, int64_t rows, int64_t size, char *out) {
    for (int64_t first = 0; first < rows; first += BLOCK_ROWS)
        for (int64_t column = 0, last = least(first + BLOCK_ROWS, rows); column < count; column++) {
            if (size == 4) TURN(4);
            else if (size == 8) TURN(8);
            else TURN(size);
        }
}

PyObject *kernel_stack(PyObject *module, PyObject *args) {
    PyObject *tuple;
    PyArrayObject *out;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &tuple, &PyArray_Type, &out)) return NULL;
    const int64_t count = PyTuple_Size(tuple);
    const char **columns = calloc(count + 1, sizeof(char *));
    if (!columns) return PyErr_NoMemory();
    int fits = PyArray_NDIM(out) == 2 && PyArray_ISCARRAY(out) && PyArray_DIM(out, 1) == count &&
               !PyDataType_REFCHK(PyArray_DESCR(out));
    for (int64_t i = 0; fits && i < count; i++) {
        PyArrayObject *column = (PyArrayObject *)PyTuple_GetItem(tuple, i);
        fits = PyArray_Check((PyObject *)column) && PyArray_IS_C_CONTIGUOUS(column) &&
               PyArray_NBYTES(column) == PyArray_DIM(out, 0) * PyArray_ITEMSIZE(out);
        if (fits) columns[i] = PyArray_BYTES(column);
    }
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        stack(columns, count, PyArray_DIM(out, 0), PyArray_ITEMSIZE(out), PyArray_BYTES(out));
        Py_END_ALLOW_THREADS
    }
    free(columns);
    return fits ? Py_NewRef(Py_None) : raise_status(BAD_LAYOUT, 0);
}

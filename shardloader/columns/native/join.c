/* Joins many small arrays. NumPy's own functions take several times longer to look at each. */
#include "kernel.h"

/* Whether a row is a plain array of numbers, with the type of `first` and its sizes from `axis` on. */
static int is_like(PyObject *given, PyArrayObject *first, int axis) {
    PyArrayObject *row = (PyArrayObject *)given;
    return PyArray_CheckExact(given) && PyArray_ISNUMBER(row) && PyArray_ISNOTSWAPPED(row) &&
           PyArray_IS_C_CONTIGUOUS(row) && PyArray_TYPE(row) == PyArray_TYPE(first) &&
           PyArray_NDIM(row) == PyArray_NDIM(first) && PyArray_NDIM(row) >= axis &&
           PyArray_CompareLists(PyArray_DIMS(row) + axis, PyArray_DIMS(first) + axis,
                                PyArray_NDIM(row) - axis);
}

static PyObject *join(PyObject *rows, int ragged) {
    const Py_ssize_t count = PyTuple_Size(rows);
    if (!count) return Py_NewRef(Py_None);
    PyArrayObject *first = (PyArrayObject *)PyTuple_GetItem(rows, 0);
    npy_intp shape[MOST_DIMENSIONS + 1] = {0};
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *row = PyTuple_GetItem(rows, i);
        if (!is_like(row, first, ragged) ||
            __builtin_add_overflow(shape[0], ragged ? PyArray_DIM((PyArrayObject *)row, 0) : 1, shape))
            return Py_NewRef(Py_None);
    }
    const int axes = PyArray_NDIM(first) - ragged;
    if (axes >= NPY_MAXDIMS) return Py_NewRef(Py_None);
    for (int axis = 0; axis < axes; axis++) shape[1 + axis] = PyArray_DIM(first, ragged + axis);
    PyObject *joined = PyArray_SimpleNew(1 + axes, shape, PyArray_TYPE(first));
    npy_intp at = 0;
    for (Py_ssize_t i = 0; joined && i < count; i++) {
        PyArrayObject *row = (PyArrayObject *)PyTuple_GetItem(rows, i), *out = (PyArrayObject *)joined;
        const npy_intp bytes = least(PyArray_NBYTES(row), PyArray_NBYTES(out) - at);
        if (bytes) memcpy(PyArray_BYTES(out) + at, PyArray_BYTES(row), bytes);
        at += bytes;
    }
    return joined;
}

/* `join_alike` in dtypes.py describes it. */
PyObject *kernel_join(PyObject *module, PyObject *args) {
    PyObject *given;
    int ragged;
    if (!PyArg_ParseTuple(args, "Op", &given, &ragged)) return NULL;
    PyObject *rows = PySequence_Tuple(given), *joined = rows ? join(rows, ragged) : NULL;
    Py_XDECREF(rows);
    return joined;
}

/* Makes Python's strings of a column of text. */
#include "kernel.h"

PyObject *kernel_strings(PyObject *module, PyObject *args) {
    PyArrayObject *utf8;
    PyObject *ends;
    const int64_t *offsets;
    int64_t count;
    int binary;
    if (!PyArg_ParseTuple(args, "O!Op", &PyArray_Type, &utf8, &ends, &binary) ||
        !(offsets = ints_of(ends, &count)))
        return NULL;
    if (!count || !PyArray_IS_C_CONTIGUOUS(utf8)) return raise_status(BAD_LAYOUT, 0);
    PyObject *list = PyList_New(count - 1);
    for (int64_t row = 0, start = load(offsets, 0), stop; list && row < count - 1; row++, start = stop) {
        stop = load(offsets, row + 1);
        PyObject *item;
        if (start < 0 || stop < start || stop > PyArray_NBYTES(utf8)) item = raise_status(BAD_OFFSETS, row);
        else if (binary) item = PyBytes_FromStringAndSize(PyArray_BYTES(utf8) + start, stop - start);
        else item = PyUnicode_DecodeUTF8(PyArray_BYTES(utf8) + start, stop - start, "surrogatepass");
        if (!item || PyList_SetItem(list, row, item) < 0) Py_CLEAR(list);
    }
    return list;
}

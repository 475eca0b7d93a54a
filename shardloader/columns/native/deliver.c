/* The two steps that the trainer takes for each small batch. */
#include "kernel.h"

PyObject *kernel_filled(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "filled(out, data, offset)");
    const Py_ssize_t offset = PyLong_AsSsize_t(args[2]);
    if (offset == -1 && PyErr_Occurred()) return NULL;
    Py_buffer out, data;
    if (PyObject_GetBuffer(args[0], &out, PyBUF_WRITABLE) < 0) return NULL;
    if (PyObject_GetBuffer(args[1], &data, PyBUF_SIMPLE) < 0) {
        PyBuffer_Release(&out);
        return NULL;
    }
    const int inside = offset >= 0 && out.len <= data.len - offset;
    if (inside && out.len > 0) memmove(out.buf, (const char *)data.buf + offset, out.len);
    PyBuffer_Release(&out);
    PyBuffer_Release(&data);
    return inside ? Py_NewRef(args[0]) : kernel_finish(BAD_LAYOUT, 0);
}

PyObject *kernel_named(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "named(names, values) takes two tuples");
    const Py_ssize_t size = PyTuple_Size(args[0]);
    if (PyTuple_Size(args[1]) != size)
        return PyErr_Format(PyExc_ValueError, "names and values differ in number");
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < size; i++)
        if (PyDict_SetItem(dict, PyTuple_GetItem(args[0], i), PyTuple_GetItem(args[1], i)) < 0)
            Py_CLEAR(dict);
    return dict;
}

/* The kernel as a Python module. */
#include "kernel.h"

PyObject *kernel_finish(Status status, int64_t index) {
    if (status == BAD_ROW)
        return PyErr_Format(PyExc_IndexError, "row %lld is out of range", (long long)index);
    if (status == BAD_OFFSETS)
        return PyErr_Format(PyExc_ValueError,
                            "the offsets of row %lld fall, or point outside the values",
                            (long long)index);
    if (status == BAD_LAYOUT)
        return PyErr_Format(PyExc_ValueError, "the batches do not match the buffers");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"source", kernel_source, METH_VARARGS, NULL},
    {"lengths", kernel_lengths, METH_VARARGS, NULL},
    {"gather", kernel_gather, METH_VARARGS, NULL},
    {"number", kernel_number, METH_VARARGS, NULL},
    {"deal", kernel_deal, METH_VARARGS, NULL},
    {"filled", (PyCFunction)(void (*)(void))kernel_filled, METH_FASTCALL, NULL},
    {"named", (PyCFunction)(void (*)(void))kernel_named, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }

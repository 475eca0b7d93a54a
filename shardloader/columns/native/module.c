/* The kernel as a Python module. */
#define KERNEL_MODULE
#include "kernel.h"

PyObject *raise_status(Status status, int64_t row) {
    if (status == BAD_ROW)
        return PyErr_Format(PyExc_IndexError, "row %lld is out of range", (long long)row);
    if (status == BAD_OFFSETS || status == BAD_VALUE) /* the twin then says what is wrong */
        return PyErr_Format(PyExc_ArithmeticError, "a row has bad offsets, or a bad value");
    if (status == NO_MEMORY && row > 0)
        return PyErr_Format(PyExc_MemoryError, "an array of a batch needs %lld bytes", (long long)row);
    if (status == NO_MEMORY) return PyErr_NoMemory();
    return PyErr_Format(PyExc_ValueError, "the batches do not match the buffers");
}

PyObject *result_of(Status status) {
    if (PyErr_Occurred()) return NULL;
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
}

static PyMethodDef methods[] = {
    {"spec", kernel_spec, METH_VARARGS, NULL},
    {"gather", kernel_gather, METH_VARARGS, NULL},
    {"unpack", kernel_unpack, METH_VARARGS, NULL},
    {"wrap", kernel_wrap, METH_VARARGS, NULL},
    {"add_texts", kernel_add_texts, METH_VARARGS, NULL},
    {"hide", kernel_hide, METH_O, NULL},
    {"of_tensors", kernel_of_tensors, METH_VARARGS, NULL},
    {"copy", kernel_copy, METH_VARARGS, NULL},
    {"deal", kernel_deal, METH_VARARGS, NULL},
    {"spread", kernel_spread, METH_VARARGS, NULL},
    {"select", kernel_select, METH_VARARGS, NULL},
    {"draw", kernel_draw, METH_VARARGS, NULL},
    {"extents", kernel_extents, METH_VARARGS, NULL},
    {"look_up", kernel_look_up, METH_VARARGS, NULL},
    {"count", kernel_count, METH_VARARGS, NULL},
    {"advise", kernel_advise, METH_VARARGS, NULL},
    {"read_files", kernel_read_files, METH_VARARGS, NULL},
    {"stack", kernel_stack, METH_VARARGS, NULL},
    {"join", kernel_join, METH_VARARGS, NULL},
    {"strings", kernel_strings, METH_VARARGS, NULL},
    {"is_utf8", kernel_is_utf8, METH_VARARGS, NULL},
    {"mix_seed", kernel_mix_seed, METH_VARARGS, NULL},
    {"pool", kernel_pool, METH_VARARGS, NULL},
    {"pool_block", kernel_pool_block, METH_VARARGS, NULL},
    {"pool_state", kernel_pool_state, METH_O, NULL},
    {"pool_close", kernel_pool_close, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static int start(PyObject *module) {
    import_array1(-1);
    return pool_start() < 0 ? -1 : arrays_start();
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, start},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods, slots};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }

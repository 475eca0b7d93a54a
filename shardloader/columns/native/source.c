/* Joins segments into one numbering of rows. */
#include "kernel.h"

static void free_source(PyObject *capsule) {
    Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    for (Py_ssize_t i = 0; i < source->count; i++) {
        PyBuffer_Release(&source->segments[i].values);
        PyBuffer_Release(&source->segments[i].offsets);
    }
    free(source->directory);
    free(source->segments);
    free(source->starts);
    free(source);
}

static int add_segment(Source *source, PyObject *description) {
    Segment *segment = &source->segments[source->count];
    PyObject *values, *offsets;
    long long items, stride;
    if (!PyArg_ParseTuple(description, "OOLL", &values, &offsets, &items, &stride)) return -1;
    source->count++;
    if (PyObject_GetBuffer(values, &segment->values, PyBUF_SIMPLE) < 0) return -1;
    int64_t rows = items;
    if (offsets != Py_None) {
        if (PyObject_GetBuffer(offsets, &segment->offsets, PyBUF_SIMPLE) < 0) return -1;
        rows = segment->offsets.len / 8 - 1;
    }
    int64_t room = segment->values.len - source->item_bytes;
    int64_t before = source->starts[source->count - 1];
    if (items < 0 || rows < 0 || stride < 0 || rows > INT64_MAX - before ||
        (offsets != Py_None && stride != source->item_bytes) ||
        (items > 0 && (room < 0 || !fits(items - 1, stride, room)))) {
        kernel_finish(BAD_LAYOUT, 0);
        return -1;
    }
    segment->items = items;
    segment->stride = stride;
    source->starts[source->count] = before + rows;
    return 0;
}

/* With this many entries a segment, few rows lie past the segment that their entry names. */
#define ENTRIES 64

static int add_directory(Source *source) {
    const int64_t rows = source->starts[source->count];
    while (rows >> source->shift > ENTRIES * (int64_t)source->count) source->shift++;
    const int64_t entries = (rows >> source->shift) + 1;
    source->directory = calloc(entries, sizeof(Py_ssize_t));
    if (!source->directory) return PyErr_NoMemory(), -1;
    Py_ssize_t at = 0;
    for (int64_t i = 0; i < entries; i++) {
        while (at + 1 < source->count && source->starts[at + 1] <= i << source->shift) at++;
        source->directory[i] = at;
    }
    return 0;
}

PyObject *kernel_source(PyObject *module, PyObject *args) {
    PyObject *list;
    long long item_bytes;
    if (!PyArg_ParseTuple(args, "O!L", &PyList_Type, &list, &item_bytes)) return NULL;
    if (item_bytes < 0) return kernel_finish(BAD_LAYOUT, 0);
    Py_ssize_t count = PyList_Size(list);
    Source *source = calloc(1, sizeof(Source));
    if (!source) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(source, CAPSULE, free_source);
    if (!capsule) {
        free(source);
        return NULL;
    }
    source->item_bytes = item_bytes;
    source->starts = calloc(count + 1, sizeof(int64_t));
    source->segments = calloc(count + 1, sizeof(Segment));
    int failed = !source->starts || !source->segments;
    if (failed) PyErr_NoMemory();
    for (Py_ssize_t i = 0; !failed && i < count; i++) {
        PyObject *description = PyList_GetItem(list, i);
        failed = !description || add_segment(source, description) < 0;
    }
    if (failed || add_directory(source) < 0) Py_CLEAR(capsule);
    return capsule;
}

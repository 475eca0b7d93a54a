/* Makes the dicts and NumPy arrays that the training loop gets. */
#include "kernel.h"

/* Where an entry lies in a tuple of byte arrays; NULL if it does not. */
char *place_in(PyObject *buffers, const Entry *entry) {
    if (!PyTuple_Check(buffers) || entry->buffer < 0 || entry->buffer >= PyTuple_Size(buffers))
        return NULL;
    PyArrayObject *buffer = (PyArrayObject *)PyTuple_GetItem(buffers, entry->buffer);
    const int inside = PyArray_Check((PyObject *)buffer) && PyArray_ISCARRAY(buffer) &&
                       entry->offset >= 0 && entry->bytes >= 0 &&
                       entry->bytes <= PyArray_NBYTES(buffer) - entry->offset;
    return inside ? PyArray_BYTES(buffer) + entry->offset : NULL;
}

/* It takes over the reference to `owner`. */
static PyObject *build_array(const Output *output, const Entry *entry, char *data, PyObject *owner) {
    npy_intp shape[MOST_DIMENSIONS];
    int count = 0;
    if (!owner) return NULL;
    for (; count < entry->leading_count; count++) shape[count] = entry->leading[count];
    for (int axis = 0; axis < output->trailing_count; axis++) shape[count++] = output->trailing[axis];
    Py_INCREF((PyObject *)output->dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, output->dtype, count, shape, NULL, data,
                                           NPY_ARRAY_CARRAY, NULL);
    if (!array) Py_DECREF(owner);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}

PyObject *build_batches(const Output *outputs, Py_ssize_t output_count, const Entry *entry,
                        int64_t batches, char **data, PyObject *buffers) {
    PyObject *list = PyList_New(batches);
    for (int64_t number = 0; list && number < batches; number++) {
        PyObject *batch = PyDict_New();
        if (!batch || PyList_SetItem(list, number, batch) < 0) Py_CLEAR(list);
        for (Py_ssize_t i = 0; list && i < output_count; i++, entry++, data++) {
            PyObject *value;
            if (outputs[i].kind == NOTHING) value = Py_NewRef(Py_None);
            else if (*data) value = build_array(&outputs[i], entry, *data, pool_owner(*data));
            else
                value = build_array(&outputs[i], entry, place_in(buffers, entry),
                                    Py_NewRef(PyTuple_GetItem(buffers, entry->buffer)));
            *data = NULL;
            if (!value || PyDict_SetItem(batch, outputs[i].key, value) < 0) Py_CLEAR(list);
            Py_XDECREF(value);
        }
    }
    return list;
}

static int agrees(const Output *output, const Entry *entry) {
    int64_t bytes = output->kind == NOTHING ? 0 : output->item_bytes;
    if (entry->leading_count < 1 || entry->leading_count > 3) return 0;
    for (int64_t axis = 0; axis < entry->leading_count; axis++)
        if (entry->leading[axis] < 0 || __builtin_mul_overflow(bytes, entry->leading[axis], &bytes))
            return 0;
    return bytes == entry->bytes;
}

/* The batches of a run that was gathered into buffers. Those in the first buffer share it, so they
 * are copied into the pool. Each other buffer holds one array. */
PyObject *kernel_unpack(PyObject *module, PyObject *args) {
    PyObject *tuple, *table, *buffers, *capsule;
    int64_t size;
    const Entry *entries;
    Pool *pool;
    Output *outputs;
    if (!PyArg_ParseTuple(args, "O!OOO", &PyTuple_Type, &tuple, &table, &buffers, &capsule) ||
        !(entries = (Entry *)ints_of(table, &size)) || !(pool = pool_of(capsule)) ||
        !(outputs = parse_outputs(tuple)))
        return NULL;
    const Py_ssize_t count = PyTuple_Size(tuple);
    const int64_t batches = count ? size / (int64_t)(sizeof(Entry) / 8) / count : 0;
    char **data = calloc(batches * count + 1, sizeof(char *));
    Status status = data ? OK : NO_MEMORY;
    for (int64_t i = 0; status == OK && i < batches * count; i++)
        if (!agrees(&outputs[i % count], &entries[i]) || !place_in(buffers, &entries[i]))
            status = BAD_LAYOUT;
    const char *shared = status == OK ? place_in(buffers, &(Entry){0}) : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < batches * count; i++) {
        if (entries[i].buffer || outputs[i % count].kind == NOTHING) continue;
        if (!(data[i] = pool_take(pool, entries[i].bytes))) status = NO_MEMORY;
        else memcpy(data[i], shared + entries[i].offset, entries[i].bytes);
    }
    Py_END_ALLOW_THREADS
    PyObject *result = status == OK ? build_batches(outputs, count, entries, batches, data, buffers)
                                    : raise_status(status, 0);
    for (int64_t i = 0; data && !result && i < batches * count; i++)
        if (data[i]) pool_give_back(data[i]);
    free(data);
    free(outputs);
    return result;
}

/* A run that has been made. Iterating gives its batches as dicts of NumPy arrays, each made as it is
 * asked for: Python's objects are cheapest on the thread that will drop them. */
#include "kernel.h"

#include <stdatomic.h>

/* NumPy keeps spare memory for arrays under this size, so copying one as it is handed over costs
 * less than giving it a block of the pool. */
#define TINY_BYTES 1024

struct Batches {
    PyObject_HEAD PyObject *described; /* keeps the keys and dtypes of `outputs` alive */
    PyObject *wrap;                    /* makes a framework's array of each, or is NULL */
    PyObject *texts;                   /* by key, each batch's arguments of `strings`, or NULL */
    Output *outputs;
    Entry *entries;
    /* An array is in a block of the pool, or is all of a buffer, or else lies in `tiny`. Or it is
     * a framework's `tensor`, which has been made already. */
    struct {
        char *block;
        PyObject *buffer, *tensor;
    } *homes;
    char *tiny;
    int64_t output_count, count, tiny_bytes, tiny_capacity;
    _Atomic int64_t next, spoiled; /* a batch that could not be built still counts as left */
};

static PyTypeObject *batches_type;

Batches *new_batches(PyObject *outputs, int64_t count, Entry **entries) {
    Batches *self = (Batches *)PyType_GenericAlloc(batches_type, 0);
    if (!self) return NULL;
    self->described = Py_NewRef(outputs);
    self->output_count = PyTuple_Size(outputs);
    *entries = self->entries = calloc(count * self->output_count + 1, sizeof(Entry));
    self->homes = calloc(count * self->output_count + 1, sizeof *self->homes);
    if (!self->entries || !self->homes) PyErr_NoMemory();
    else if ((self->outputs = parse_outputs(outputs))) return self->count = count, self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

PyObject *shortened(Batches *self, int64_t count) { return self->count = count, (PyObject *)self; }

char *allocate(Batches *self, int64_t number, Pool *pool) {
    Entry *entry = &self->entries[number];
    if (entry->bytes >= TINY_BYTES)
        return self->homes[number].block = pool_take(pool, entry->bytes);
    if (self->tiny_bytes + TINY_BYTES > self->tiny_capacity) {
        const int64_t guess = 2 * self->count * entry->bytes + TINY_BYTES;
        const int64_t capacity = most(2 * self->tiny_capacity, guess);
        char *larger = realloc(self->tiny, capacity);
        if (!larger) return NULL;
        self->tiny = larger, self->tiny_capacity = capacity;
    }
    entry->offset = self->tiny_bytes;
    self->tiny_bytes += (entry->bytes + 7) / 8 * 8;
    return self->tiny + entry->offset;
}

char *place_in(PyObject *buffers, const Entry *entry) {
    if (!PyTuple_Check(buffers) || entry->buffer < 0 || entry->buffer >= PyTuple_Size(buffers))
        return NULL;
    PyArrayObject *buffer = (PyArrayObject *)PyTuple_GetItem(buffers, entry->buffer);
    const int inside = PyArray_Check((PyObject *)buffer) && PyArray_ISCARRAY(buffer) &&
                       entry->offset >= 0 && entry->bytes >= 0 &&
                       entry->bytes <= PyArray_NBYTES(buffer) - entry->offset;
    return inside ? PyArray_BYTES(buffer) + entry->offset : NULL;
}

static PyObject *take_tensor(Batches *self, int64_t number) {
    PyObject *tensor = self->homes[number].tensor;
    self->homes[number].tensor = NULL;
    if (tensor && PyType_IS_GC(Py_TYPE(tensor)) && !PyObject_GC_IsTracked(tensor))
        PyObject_GC_Track(tensor);
    return tensor;
}

static PyObject *build_array(Batches *self, const Output *output, int64_t number) {
    if (self->homes[number].tensor) return take_tensor(self, number);
    const Entry *entry = &self->entries[number];
    char *data = self->homes[number].block;
    PyObject *owner = self->homes[number].buffer;
    memset(&self->homes[number], 0, sizeof *self->homes);
    if (owner) data = PyArray_BYTES((PyArrayObject *)owner) + entry->offset;
    else if (data && !(owner = pool_owner(data))) return NULL;
    npy_intp shape[MOST_DIMENSIONS];
    int count = 0;
    for (; count < entry->leading_count; count++) shape[count] = entry->leading[count];
    for (int axis = 0; axis < output->trailing_count; axis++) shape[count++] = output->trailing[axis];
    Py_INCREF((PyObject *)output->dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, output->dtype, count, shape, NULL, data,
                                           data ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) Py_XDECREF(owner);
    else if (!owner)
        memcpy(PyArray_DATA((PyArrayObject *)array), self->tiny + entry->offset, entry->bytes);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}

/* A collection in the middle of a batch could run a signal handler, which would see the batch as
 * delivered. From Python 3.12 on, none starts inside a call of C. */
static PyObject *wrapped(PyObject *wrap, PyObject *array) {
    const int collects = Py_Version < 0x030C0000 && PyGC_Disable();
    PyObject *result = PyObject_CallFunctionObjArgs(wrap, array, NULL);
    if (collects) PyGC_Enable();
    Py_DECREF(array);
    return result;
}

/* Another core has written what is read to hand an array over, and to free it. */
static void fetch(const Batches *self, int64_t number) {
    if (number >= self->count * self->output_count || self->homes[number].buffer) return;
    const Entry *entry = &self->entries[number];
    if (self->homes[number].block) __builtin_prefetch(self->homes[number].block - 1, 1);
    else if (self->tiny)
        for (int64_t at = 0; at < entry->bytes; at += CACHE_LINE)
            __builtin_prefetch(self->tiny + entry->offset + at);
}

static PyObject *build_list(Batches *self, const Output *output, int64_t batch) {
    PyObject *parts = self->texts ? PyDict_GetItem(self->texts, output->key) : NULL;
    if (!parts) return Py_NewRef(Py_None);
    const int collects = Py_Version < 0x030C0000 && PyGC_Disable();
    PyObject *part = PyList_GetItem(parts, batch), *list = part ? kernel_strings(NULL, part) : NULL;
    if (collects) PyGC_Enable();
    return list;
}

static PyObject *next_batch(PyObject *object) {
    Batches *self = (Batches *)object;
    if (self->spoiled) return PyErr_NoMemory();
    /* It is made first, since a collection that it starts may run a signal handler. */
    PyObject *batch = PyDict_New();
    const int64_t first = batch ? self->next++ * self->output_count : 0;
    if (first >= self->count * self->output_count) Py_CLEAR(batch);
    for (int64_t i = 0; batch && i < self->output_count; i++) {
        const Output *output = &self->outputs[i];
        fetch(self, first + self->output_count + i);
        PyObject *value = output->kind == NOTHING
                              ? build_list(self, output, first / self->output_count)
                              : build_array(self, output, first + i);
        if (value && self->wrap && output->kind != NOTHING) value = wrapped(self->wrap, value);
        if (!value || PyDict_SetItem(batch, output->key, value) < 0) {
            self->spoiled++;
            Py_CLEAR(batch);
        }
        Py_XDECREF(value);
    }
    return batch;
}

static Py_ssize_t batches_left(PyObject *object) {
    Batches *self = (Batches *)object;
    return most(self->count - self->next, 0) + self->spoiled;
}

static void drop_batches(PyObject *object) {
    Batches *self = (Batches *)object;
    PyTypeObject *type = Py_TYPE(object);
    for (int64_t i = 0; i < self->count * self->output_count; i++) {
        if (self->homes[i].block) pool_give_back(self->homes[i].block);
        Py_XDECREF(self->homes[i].buffer);
        Py_XDECREF(take_tensor(self, i));
    }
    free(self->homes), free(self->entries), free(self->outputs), free(self->tiny);
    Py_XDECREF(self->described);
    Py_XDECREF(self->wrap);
    Py_XDECREF(self->texts);
    PyObject_Free(object);
    Py_DECREF(type);
}

int arrays_start(void) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, drop_batches}, {Py_tp_iter, PyObject_SelfIter},
                                  {Py_tp_iternext, next_batch},  {Py_sq_length, batches_left},
                                  {0, NULL}};
    static PyType_Spec spec = {"shardloader.Batches", sizeof(Batches), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    if (!batches_type) batches_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return batches_type ? 0 : -1;
}

PyObject *kernel_wrap(PyObject *module, PyObject *args) {
    Batches *self;
    PyObject *wrap;
    if (!PyArg_ParseTuple(args, "O!O", batches_type, &self, &wrap)) return NULL;
    if (self->wrap) return raise_status(BAD_LAYOUT, 0);
    self->wrap = Py_NewRef(wrap);
    return Py_NewRef(Py_None);
}

PyObject *kernel_add_texts(PyObject *module, PyObject *args) {
    Batches *self;
    PyObject *texts;
    if (!PyArg_ParseTuple(args, "O!O!", batches_type, &self, &PyDict_Type, &texts)) return NULL;
    if (self->texts) return raise_status(BAD_LAYOUT, 0);
    self->texts = Py_NewRef(texts);
    return Py_NewRef(Py_None);
}

/* Hides a tuple's new tensors from the collector until their batches are handed over. Thousands of
 * waiting objects would grow old, and bring on full collections that cost more than making them. */
PyObject *kernel_hide(PyObject *module, PyObject *tensors) {
    const Py_ssize_t count = PyTuple_Size(tensors);
    for (Py_ssize_t i = 0; i < count; i++)
        if (PyObject_GC_IsTracked(PyTuple_GetItem(tensors, i)))
            PyObject_GC_UnTrack(PyTuple_GetItem(tensors, i));
    return count < 0 ? NULL : Py_NewRef(tensors);
}

/* The batches of a run, from a list of tensors for each of its arrays. */
PyObject *kernel_of_tensors(PyObject *module, PyObject *args) {
    PyObject *outputs, *fields;
    Entry *entries;
    Py_ssize_t count, field = 0;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyTuple_Type, &outputs, &PyList_Type, &fields, &count))
        return NULL;
    Batches *self = count < 0 ? NULL : new_batches(outputs, count, &entries);
    for (int64_t i = 0; self && i < self->output_count; i++) {
        if (self->outputs[i].kind == NOTHING) continue;
        PyObject *tensors = PyList_GetItem(fields, field++);
        if (!tensors || PyList_Size(tensors) != count) Py_CLEAR(self);
        for (Py_ssize_t at = 0; self && at < count; at++)
            self->homes[at * self->output_count + i].tensor = Py_NewRef(PyList_GetItem(tensors, at));
    }
    return self || PyErr_Occurred() ? (PyObject *)self : raise_status(BAD_LAYOUT, 0);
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
 * are copied. Each other buffer holds one array. */
PyObject *kernel_unpack(PyObject *module, PyObject *args) {
    PyObject *outputs, *table, *buffers, *capsule;
    const Entry *given;
    Entry *entries;
    Pool *pool;
    int64_t size;
    if (!PyArg_ParseTuple(args, "O!OOO", &PyTuple_Type, &outputs, &table, &buffers, &capsule) ||
        !(given = (Entry *)ints_of(table, &size)) || !(pool = pool_of(capsule)))
        return NULL;
    const int64_t each = PyTuple_Size(outputs), count = size / (sizeof(Entry) / 8) / most(each, 1);
    Batches *self = new_batches(outputs, count, &entries);
    if (!self) return NULL;
    memcpy(entries, given, count * each * sizeof(Entry));
    Status status = OK;
    for (int64_t i = 0; i < count * each; i++)
        if (!agrees(&self->outputs[i % each], &entries[i]) || !place_in(buffers, &entries[i]))
            status = BAD_LAYOUT;
        else if (entries[i].buffer)
            self->homes[i].buffer = Py_NewRef(PyTuple_GetItem(buffers, entries[i].buffer));
    const char *shared = place_in(buffers, &(Entry){0});
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < count * each; i++) {
        if (entries[i].buffer) continue;
        const int64_t offset = entries[i].offset;
        char *copy = shared ? allocate(self, i, pool) : NULL;
        if (copy) memcpy(copy, shared + offset, entries[i].bytes);
        else status = NO_MEMORY, size = entries[i].bytes;
    }
    Py_END_ALLOW_THREADS
    if (status == OK) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status, size);
}

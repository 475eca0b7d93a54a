/* Reads, once for a window, which columns there are and which arrays a batch has. */
#include "kernel.h"

#define CAPSULE "shardloader.spec"
/* With this many entries a segment, few rows lie past the segment that their entry names. */
#define DIRECTORY_ENTRIES 64

static int refuse(void) { return raise_status(BAD_LAYOUT, 0), -1; }

static void *zeros(Py_ssize_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    return memory ? memory : PyErr_NoMemory();
}

int64_t *ints_of(PyObject *object, int64_t *count) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) != 8 ||
        !PyArray_IS_C_CONTIGUOUS(array))
        return refuse(), NULL;
    *count = PyArray_SIZE(array);
    return PyArray_DATA(array);
}

/* Each item must be `item_bytes` in a row, and ragged items must follow each other. */
static int parse_segment(PyObject *pair, const Input *input, Segment *segment, int64_t *rows) {
    PyArrayObject *values;
    PyObject *offsets;
    if (!PyArg_ParseTuple(pair, "O!O", &PyArray_Type, &values, &offsets)) return -1;
    const int as_ragged = input->ragged && offsets == Py_None;
    if (PyArray_NDIM(values) < 1 + as_ragged) return refuse();
    int64_t bytes = PyArray_ITEMSIZE(values);
    for (int axis = PyArray_NDIM(values) - 1; axis >= (!input->ragged || as_ragged); axis--) {
        const int64_t size = PyArray_DIM(values, axis);
        if (size > 1 && PyArray_SIZE(values) && PyArray_STRIDE(values, axis) != bytes)
            return refuse();
        if (axis > as_ragged) bytes *= size;
    }
    if (bytes != input->item_bytes) return refuse();
    segment->values = PyArray_BYTES(values);
    *rows = PyArray_DIM(values, 0);
    segment->items = PyArray_DIM(values, as_ragged);
    segment->stride = PyArray_STRIDE(values, 0);
    if (!input->ragged || as_ragged) return 0;
    segment->offsets = (const char *)ints_of(offsets, rows);
    return segment->offsets && --*rows >= 0 ? 0 : refuse();
}

static int parse_classes(PyObject *tuple, Classes *classes) {
    PyArrayObject *text;
    PyObject *offsets, *codes, *by_name;
    if (!PyArg_ParseTuple(tuple, "O!OOO", &PyArray_Type, &text, &offsets, &codes, &by_name) ||
        !(classes->offsets = ints_of(offsets, &classes->count)) ||
        !(classes->codes = ints_of(codes, &classes->code_count)))
        return -1;
    classes->text = PyArray_BYTES(text);
    if (!PyArray_IS_C_CONTIGUOUS(text) || --classes->count < 0 ||
        classes->code_count < classes->count || classes->offsets[0] ||
        classes->offsets[classes->count] > PyArray_NBYTES(text))
        return refuse();
    for (int64_t i = 0; i < classes->count; i++)
        if (classes->offsets[i] > classes->offsets[i + 1]) return refuse();
    return 0;
}

static int parse_input(PyObject *tuple, Input *input) {
    PyObject *segments, *classes;
    long long item_bytes, round_to, room;
    if (!PyArg_ParseTuple(tuple, "O!pLiiLLppiOi", &PyTuple_Type, &segments, &input->ragged,
                          &item_bytes, &input->type, &input->arrangement, &round_to, &room,
                          &input->fixed, &input->cut, &input->like, &classes, &input->trim) ||
        (classes != Py_None && parse_classes(classes, &input->classes) < 0))
        return -1;
    input->item_bytes = item_bytes, input->round_to = round_to, input->room = room;
    const Py_ssize_t count = PyTuple_Size(segments);
    if (round_to < 1 || count > INT32_MAX || (input->fixed && room < 0)) return refuse();
    if (!(input->segments = zeros(count, sizeof(Segment))) || !(input->starts = zeros(count, 8)))
        return -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t rows;
        if (parse_segment(PyTuple_GetItem(segments, i), input, &input->segments[i], &rows) < 0)
            return -1;
        if (__builtin_add_overflow(input->rows, rows, &input->rows)) return refuse();
        input->starts[i + 1] = input->rows;
    }
    while (input->rows >> input->shift > DIRECTORY_ENTRIES * (int64_t)count) input->shift++;
    const int64_t entries = (input->rows >> input->shift) + 1;
    if (!(input->directory = zeros(entries, sizeof(int32_t)))) return -1;
    for (int64_t i = 0, at = 0; i < entries; i++) {
        while (at + 1 < count && input->starts[at + 1] <= i << input->shift) at++;
        input->directory[i] = (int32_t)at;
    }
    return 0;
}

static int parse_output(PyObject *tuple, Output *output) {
    PyObject *trailing, *pad;
    long long input;
    if (!PyArg_ParseTuple(tuple, "OiLO!O!iSi", &output->key, &output->kind, &input,
                          &PyArrayDescr_Type, &output->dtype, &PyTuple_Type, &trailing,
                          &output->type, &pad, &output->mask) ||
        PyBytes_AsStringAndSize(pad, (char **)&output->pad, &output->pad_bytes) < 0)
        return -1;
    output->input = input, output->item_values = 1;
    output->trailing_count = (int)least(PyTuple_Size(trailing), MOST_DIMENSIONS);
    if (output->trailing_count > MOST_DIMENSIONS - 3 || output->pad_bytes < 1 ||
        PyDataType_REFCHK(output->dtype))
        return refuse();
    for (int axis = 0; axis < output->trailing_count; axis++) {
        const npy_intp size = PyLong_AsSsize_t(PyTuple_GetItem(trailing, axis));
        if (size < 0 || __builtin_mul_overflow(output->item_values, size, &output->item_values))
            return refuse();
        output->trailing[axis] = size;
    }
    const int64_t size = PyDataType_ELSIZE(output->dtype);
    return __builtin_mul_overflow(output->item_values, size, &output->item_bytes) ? refuse() : 0;
}

Output *parse_outputs(PyObject *tuple) {
    Output *outputs = zeros(PyTuple_Size(tuple), sizeof(Output));
    for (Py_ssize_t i = 0; outputs && i < PyTuple_Size(tuple); i++)
        if (parse_output(PyTuple_GetItem(tuple, i), &outputs[i]) < 0) return free(outputs), NULL;
    return outputs;
}

static const int64_t sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 4, 8, 2}; /* by `type_number` */

static int can_compare(const Spec *spec, const Input *input) {
    if (input->like < 0) return 1;
    if (input->like >= spec->input_count) return 0;
    const Input *like = &spec->inputs[input->like];
    return input->ragged && like->ragged && input->rows == like->rows;
}

static int can_mask(const Spec *spec, int number) {
    if (number < 0) return 1;
    if (number >= spec->input_count) return 0;
    const Input *mask = &spec->inputs[number];
    return mask->ragged && find_cast(mask->type, BOOL_TYPE) && mask->item_bytes == sizes[mask->type];
}

static int can_trim(const Spec *spec, const Input *input) {
    return input->trim < 0 || (can_mask(spec, input->trim) && spec->inputs[input->trim].trim < 0);
}

/* Whether `fill` can write this output without leaving its array or the input's. */
static int link_output(const Spec *spec, Output *output) {
    if (output->kind == NOTHING) return 1;
    if (output->kind == INDEX || output->kind == ROW_NUMBERS) return output->item_bytes == 8;
    if (output->input < 0 || output->input >= spec->input_count) return 0;
    const Input *input = &spec->inputs[output->input];
    if (output->kind != VALUES && !input->ragged) return 0;
    if (output->kind == LENGTHS || output->kind == OFFSETS) return output->item_bytes == 8;
    if (output->kind == CLASSES)
        return input->classes.codes && input->item_bytes == 1 &&
               (output->cast = find_cast(INT64_TYPE, output->type)) &&
               output->item_bytes == sizes[output->type];
    if (output->kind != VALUES && output->kind != LABELS)
        return output->item_bytes == 4 || output->item_bytes == 8;
    if (output->kind == LABELS && (output->item_bytes != 8 || !can_mask(spec, output->mask)))
        return 0;
    for (int mask = output->mask; mask >= 0 && mask < spec->input_count; mask++)
        if (!can_mask(spec, mask)) return 0;
    if (output->type == input->type) return output->item_bytes == input->item_bytes;
    return (output->cast = find_cast(input->type, output->type)) &&
           output->item_values * sizes[input->type] == input->item_bytes &&
           output->item_values * sizes[output->type] == output->item_bytes;
}

static int parse_spec(PyObject *args, Spec *spec) {
    PyObject *inputs, *outputs, *starts, *shifts, *paths;
    long long full_size, least_per_line;
    int64_t shift_count;
    if (!PyArg_ParseTuple(args, "O!O!LOOO!L", &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
                          &full_size, &starts, &shifts, &PyTuple_Type, &paths, &least_per_line) ||
        !(spec->span_starts = ints_of(starts, &spec->spans)) ||
        !(spec->span_shifts = ints_of(shifts, &shift_count)) ||
        !(spec->inputs = zeros(PyTuple_Size(inputs), sizeof(Input))) ||
        !(spec->paths = zeros(PyTuple_Size(paths), sizeof(char *))) ||
        !(spec->outputs = parse_outputs(outputs)))
        return -1;
    if (spec->spans != shift_count || !spec->spans || full_size < 0) return refuse();
    spec->full_size = full_size, spec->least_per_line = least_per_line;
    spec->described = outputs;
    spec->input_count = PyTuple_Size(inputs);
    spec->output_count = PyTuple_Size(outputs);
    spec->path_count = PyTuple_Size(paths);
    for (Py_ssize_t i = 0; i < spec->input_count; i++)
        if (parse_input(PyTuple_GetItem(inputs, i), &spec->inputs[i]) < 0) return -1;
    for (Py_ssize_t i = 0; i < spec->input_count; i++)
        if (!can_compare(spec, &spec->inputs[i]) || !can_trim(spec, &spec->inputs[i])) return refuse();
    for (Py_ssize_t i = 0; i < spec->path_count; i++)
        if (!(spec->paths[i] = PyBytes_AsString(PyTuple_GetItem(paths, i)))) return -1;
    for (Py_ssize_t i = 0; i < spec->output_count; i++)
        if (!link_output(spec, &spec->outputs[i])) return refuse();
    return 0;
}

const Spec *spec_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static void drop_spec(PyObject *capsule) {
    Spec *spec = PyCapsule_GetPointer(capsule, CAPSULE);
    for (Py_ssize_t i = 0; i < spec->input_count; i++) {
        free(spec->inputs[i].segments);
        free(spec->inputs[i].starts);
        free(spec->inputs[i].directory);
    }
    free(spec->inputs);
    free(spec->outputs);
    free(spec->paths);
    Py_XDECREF(spec->arguments);
    free(spec);
}

PyObject *kernel_spec(PyObject *module, PyObject *args) {
    Spec *spec = zeros(0, sizeof(Spec));
    PyObject *capsule = spec ? PyCapsule_New(spec, CAPSULE, drop_spec) : NULL;
    if (!capsule) return free(spec), NULL;
    spec->arguments = Py_NewRef(args);
    if (parse_spec(args, spec) < 0) Py_CLEAR(capsule);
    return capsule;
}

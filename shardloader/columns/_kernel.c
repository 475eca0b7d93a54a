/* Gathers rows by index from several segments and pads them into a given buffer.
 *
 * Offsets come from files, so each is read once and checked before use. Buffers may be unaligned.
 * twin.py is the same in NumPy, and says what each function does. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address, 0, 2) /* L2 can await more lines than L1 */
#else
#define PREFETCH(address) ((void)0)
#endif

/* Rows are located this many at a time before any is copied, so that cache misses overlap. */
#define GROUP 64
#define CACHE_LINE 64
#define PREFETCH_BYTES 256
#define CAPSULE "shardloader.source"

typedef struct {
    Py_buffer values, offsets; /* offsets.obj is NULL in a dense segment */
    int64_t items, stride;
} Segment;

typedef struct {
    Py_ssize_t count;
    int64_t item_bytes;
    int64_t *starts; /* the first row of each segment, then the number of rows */
    Segment *segments;
} Source;

typedef struct {
    const char *data;
    int64_t length;
} Row;

typedef enum { OK, BAD_ROW, BAD_OFFSETS, BAD_LAYOUT } Status;

static inline int64_t load(const Py_buffer *buffer, int64_t index) {
    int64_t value;
    memcpy(&value, (const char *)buffer->buf + 8 * index, 8);
    return value;
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Whether count * size <= room, for count and size that are not negative. */
static inline int fits(int64_t count, int64_t size, int64_t room) {
    return size == 0 || count <= room / size;
}

/* Find `count` rows, at most a GROUP. On failure `index` is the row at fault. */
static Status locate(const Source *source, const Py_buffer *rows, int64_t first, int64_t count,
                     Row *found, int64_t *index) {
    const Segment *segments[GROUP];
    int64_t places[GROUP];
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = load(rows, first + i);
        if (row < -1 || row >= source->starts[source->count]) return *index = row, BAD_ROW;
        Py_ssize_t at = 0;
        for (Py_ssize_t span = source->count; span > 1; span -= span / 2)
            at += span / 2 & -(Py_ssize_t)(source->starts[at + span / 2] <= row); /* no branch */
        segments[i] = &source->segments[at];
        places[i] = row - source->starts[at];
        if (segments[i]->offsets.obj && row >= 0)
            PREFETCH((const char *)segments[i]->offsets.buf + 8 * places[i]);
    }
    for (int64_t i = 0; i < count; i++) {
        const Segment *segment = segments[i];
        int64_t start = places[i], stop = start + 1;
        if (start < 0) { /* filler */
            found[i] = (Row){NULL, 0};
            continue;
        }
        if (segment->offsets.obj) {
            stop = load(&segment->offsets, start + 1);
            start = load(&segment->offsets, start);
            if (start < 0 || stop < start || stop > segment->items)
                return *index = load(rows, first + i), BAD_OFFSETS;
        }
        found[i] = (Row){(const char *)segment->values.buf + start * segment->stride, stop - start};
    }
    return OK;
}

static PyObject *finish(Status status, int64_t index) {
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

static void free_source(PyObject *capsule) {
    Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    for (Py_ssize_t i = 0; i < source->count; i++) {
        PyBuffer_Release(&source->segments[i].values);
        PyBuffer_Release(&source->segments[i].offsets);
    }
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
        finish(BAD_LAYOUT, 0);
        return -1;
    }
    segment->items = items;
    segment->stride = stride;
    source->starts[source->count] = before + rows;
    return 0;
}

static PyObject *make_source(PyObject *module, PyObject *args) {
    PyObject *list;
    long long item_bytes;
    if (!PyArg_ParseTuple(args, "O!L", &PyList_Type, &list, &item_bytes)) return NULL;
    if (item_bytes < 0) return finish(BAD_LAYOUT, 0);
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
    if (failed) Py_CLEAR(capsule);
    return capsule;
}

static PyObject *lengths(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer rows, out;
    if (!PyArg_ParseTuple(args, "Oy*w*", &capsule, &rows, &out)) return NULL;
    const Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    Status status = source && out.len == rows.len ? OK : BAD_LAYOUT;
    int64_t index = 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t first = 0; status == OK && first < rows.len / 8; first += GROUP) {
        Row found[GROUP];
        const int64_t count = least(GROUP, rows.len / 8 - first);
        status = locate(source, &rows, first, count, found, &index);
        for (int64_t i = 0; status == OK && i < count; i++)
            memcpy((char *)out.buf + 8 * (first + i), &found[i].length, 8);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out);
    return finish(status, index);
}

/* Rows become lines of `width` items: one row a line, or all of a group in one when packed. */
typedef struct {
    Py_buffer rows, bounds, widths, out;
    int packed;
} Layout;

typedef struct {
    int64_t first, last, width, bytes;
} Group;

static Status next_group(const Layout *layout, int64_t number, int64_t item_bytes, int64_t room,
                         Group *group) {
    if (number + 1 >= layout->bounds.len / 8) return BAD_LAYOUT;
    group->first = load(&layout->bounds, number);
    group->last = load(&layout->bounds, number + 1);
    group->width = load(&layout->widths, number);
    if (group->first < 0 || group->last < group->first || group->last > layout->rows.len / 8 ||
        group->width < 0)
        return BAD_LAYOUT;
    int64_t lines = layout->packed ? 1 : group->last - group->first;
    group->bytes = 0;
    if (lines == 0) return OK;
    if (!fits(group->width, item_bytes, room) || !fits(lines, group->width * item_bytes, room))
        return BAD_LAYOUT;
    group->bytes = lines * group->width * item_bytes;
    return OK;
}

static void release_layout(Layout *layout) {
    PyBuffer_Release(&layout->rows);
    PyBuffer_Release(&layout->bounds);
    PyBuffer_Release(&layout->widths);
    PyBuffer_Release(&layout->out);
}

static inline void pad_out(char *out, int64_t bytes, const Py_buffer *pad) {
    if (bytes <= 0) return;
    if (pad->len == 1) {
        memset(out, *(const char *)pad->buf, bytes);
        return;
    }
    int64_t done = least(pad->len, bytes);
    memcpy(out, pad->buf, done);
    for (; done < bytes; done *= 2) memcpy(out + done, out, least(done, bytes - done));
}

static Status gather_group(const Source *source, const Layout *layout, const Group *group,
                           const Py_buffer *pad, char *out, int64_t *index) {
    const int64_t item = source->item_bytes;
    char *const end = out + group->bytes;
    /* One fill of short ragged lines is cheaper than one for each. */
    const int filled = !layout->packed && group->width > 1 && group->bytes > 0 &&
                       group->width * item <= 4 * PREFETCH_BYTES;
    if (filled) pad_out(out, group->bytes, pad);
    for (int64_t first = group->first; first < group->last; first += GROUP) {
        Row found[GROUP];
        const int64_t count = least(GROUP, group->last - first);
        const Status status = locate(source, &layout->rows, first, count, found, index);
        if (status != OK) return status;
        for (int64_t i = 0; i < count; i++) {
            const int64_t bytes = least(found[i].length * item, PREFETCH_BYTES);
            for (int64_t at = 0; at < bytes; at += CACHE_LINE) PREFETCH(found[i].data + at);
            if (bytes > 0) PREFETCH(found[i].data + bytes - 1);
        }
        for (int64_t i = 0; i < count; i++) {
            const int64_t bytes = least(found[i].length, group->width) * item;
            if (bytes > end - out) return BAD_LAYOUT;
            if (bytes == 8) memcpy(out, found[i].data, 8); /* a label: inlined */
            else if (bytes > 0) memcpy(out, found[i].data, bytes);
            const int64_t step = layout->packed ? bytes : group->width * item;
            if (!filled) pad_out(out + bytes, step - bytes, pad);
            out += step;
        }
    }
    pad_out(out, end - out, pad);
    return OK;
}

static PyObject *gather(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Layout layout;
    Py_buffer pad;
    if (!PyArg_ParseTuple(args, "Oy*y*y*py*w*", &capsule, &layout.rows, &layout.bounds,
                          &layout.widths, &layout.packed, &pad, &layout.out))
        return NULL;
    const Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    Status status = source && pad.len > 0 ? OK : BAD_LAYOUT;
    int64_t index = 0, done = 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < layout.widths.len / 8; i++) {
        Group group;
        status = next_group(&layout, i, source->item_bytes, layout.out.len - done, &group);
        if (status != OK) break;
        status = gather_group(source, &layout, &group, &pad, (char *)layout.out.buf + done, &index);
        done += group.bytes;
    }
    Py_END_ALLOW_THREADS
    if (status == OK && done != layout.out.len) status = BAD_LAYOUT;
    release_layout(&layout);
    PyBuffer_Release(&pad);
    return finish(status, index);
}

static Status number_group(const Layout *layout, const Group *group, int positions, char *out) {
    char *const end = out + group->bytes;
    if (group->bytes > 0) memset(out, 0, group->bytes);
    for (int64_t i = group->first; i < group->last; i++) {
        const int64_t length = least(load(&layout->rows, i), group->width);
        if (length < 0 || 4 * length > end - out) return BAD_LAYOUT;
        const uint32_t start = positions ? 0 : layout->packed ? (uint32_t)(i - group->first + 1) : 1;
        for (int64_t j = 0; j < length; j++) {
            const uint32_t value = start + (positions ? (uint32_t)j : 0);
            memcpy(out + 4 * j, &value, 4);
        }
        out += 4 * (layout->packed ? length : group->width);
    }
    return OK;
}

static PyObject *number(PyObject *module, PyObject *args) {
    Layout layout;
    int positions;
    if (!PyArg_ParseTuple(args, "y*y*y*ppw*", &layout.rows, &layout.bounds, &layout.widths,
                          &layout.packed, &positions, &layout.out))
        return NULL;
    Status status = OK;
    int64_t done = 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; status == OK && i < layout.widths.len / 8; i++) {
        Group group;
        status = next_group(&layout, i, 4, layout.out.len - done, &group);
        if (status != OK) break;
        status = number_group(&layout, &group, positions, (char *)layout.out.buf + done);
        done += group.bytes;
    }
    Py_END_ALLOW_THREADS
    if (status == OK && done != layout.out.len) status = BAD_LAYOUT;
    release_layout(&layout);
    return finish(status, 0);
}

static PyObject *deal(PyObject *module, PyObject *args) {
    Py_buffer groups, bits, starts, out;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &groups, &bits, &starts, &out)) return NULL;
    const int64_t count = out.len / 8, kinds = starts.len / 8;
    int64_t *sizes = calloc(kinds + 1, sizeof(int64_t));
    Status status = sizes && groups.len == out.len && bits.len >= 4 * count ? OK : BAD_LAYOUT;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t row = 0; status == OK && row < count; row++) {
        const int64_t group = load(&groups, row);
        const int64_t start = group >= 0 && group < kinds ? load(&starts, group) : -1;
        if (start < 0 || start >= count - sizes[group]) {
            status = BAD_LAYOUT;
            break;
        }
        uint32_t draw;
        memcpy(&draw, (const char *)bits.buf + 4 * row, 4);
        char *const hand = (char *)out.buf + 8 * start;
        const uint64_t size = sizes[group]++, place = draw * (size + 1) >> 32;
        memmove(hand + 8 * size, hand + 8 * place, 8);
        memcpy(hand + 8 * place, &row, 8);
    }
    Py_END_ALLOW_THREADS
    free(sizes);
    PyBuffer_Release(&groups);
    PyBuffer_Release(&bits);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return finish(status, 0);
}

static PyMethodDef methods[] = {
    {"source", make_source, METH_VARARGS, NULL},
    {"lengths", lengths, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"number", number, METH_VARARGS, NULL},
    {"deal", deal, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }

/* Gathers rows by index from a source and pads them into a given buffer. */
#include "kernel.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define CAN_STREAM
#endif

/* A row's offsets are fetched 2 * AHEAD rows before it is copied, and its values AHEAD rows before,
 * so that cache misses overlap. */
#define AHEAD 16
#define RING (4 * AHEAD)
#define PREFETCH_BYTES 256
/* Long rows of a large batch go past the cache: it could not keep them, and memory need not be
 * read before it is written. */
#define STREAM_BATCH_BYTES (1 << 20)
#define STREAM_ROW_BYTES 2048
#define STREAM_AHEAD_BYTES 1024

typedef struct {
    const char *data;
    int64_t length;
} Row;

/* Gives the rows up to `end` in turn. On failure `fault` is the row to blame. */
typedef struct {
    const Source *source;
    const Py_buffer *rows;
    int64_t next, end, fault;
    int values; /* whether they will be read */
    struct {
        const Segment *segment; /* NULL for filler */
        int64_t row, place;
        Row found;
    } ring[RING];
} Reader;

static inline Status find_segment(Reader *reader, int64_t number) {
    const Source *source = reader->source;
    const int64_t row = load(reader->rows, number), slot = number & (RING - 1);
    reader->ring[slot].segment = NULL;
    if (row == -1) return OK;
    if (row < 0 || row >= source->starts[source->count]) return reader->fault = row, BAD_ROW;
    Py_ssize_t at = source->directory[row >> source->shift];
    while (source->starts[at + 1] <= row) at++;
    const Segment *segment = reader->ring[slot].segment = &source->segments[at];
    const int64_t place = reader->ring[slot].place = row - source->starts[at];
    reader->ring[slot].row = row;
    if (segment->offsets.obj) PREFETCH((const char *)segment->offsets.buf + 8 * place);
    return OK;
}

static inline Status find_values(Reader *reader, int64_t number) {
    const int64_t slot = number & (RING - 1);
    const Segment *segment = reader->ring[slot].segment;
    reader->ring[slot].found = (Row){NULL, 0};
    if (!segment) return OK;
    int64_t start = reader->ring[slot].place, stop = start + 1;
    if (segment->offsets.obj) {
        stop = load(&segment->offsets, start + 1);
        start = load(&segment->offsets, start);
        if (start < 0 || stop < start || stop > segment->items)
            return reader->fault = reader->ring[slot].row, BAD_OFFSETS;
    }
    const char *data = (const char *)segment->values.buf + start * segment->stride;
    reader->ring[slot].found = (Row){data, stop - start};
    if (!reader->values) return OK;
    const int64_t bytes = least((stop - start) * reader->source->item_bytes, PREFETCH_BYTES);
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) PREFETCH(data + at);
    if (bytes > 8) PREFETCH(data + bytes - 1);
    return OK;
}

static Status start_reading(Reader *reader, const Source *source, const Py_buffer *rows,
                            int64_t first, int64_t end, int values) {
    *reader = (Reader){.source = source, .rows = rows, .next = first, .end = end, .values = values};
    if (!source || first < 0 || end < first || end > rows->len / 8) return BAD_LAYOUT;
    Status status = OK;
    for (int64_t i = first; status == OK && i < least(first + 2 * AHEAD, end); i++)
        status = find_segment(reader, i);
    for (int64_t i = first; status == OK && i < least(first + AHEAD, end); i++)
        status = find_values(reader, i);
    return status;
}

static inline Status read_row(Reader *reader, Row *row) {
    const int64_t number = reader->next++;
    if (number >= reader->end) return BAD_LAYOUT;
    Status status = OK;
    if (number + 2 * AHEAD < reader->end) status = find_segment(reader, number + 2 * AHEAD);
    if (status == OK && number + AHEAD < reader->end) status = find_values(reader, number + AHEAD);
    *row = reader->ring[number & (RING - 1)].found;
    return status;
}

PyObject *kernel_lengths(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer rows, out;
    if (!PyArg_ParseTuple(args, "Oy*w*", &capsule, &rows, &out)) return NULL;
    const Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    Reader reader;
    Status status;
    Py_BEGIN_ALLOW_THREADS
    status = start_reading(&reader, source, &rows, 0, rows.len / 8, 0);
    if (out.len != rows.len) status = BAD_LAYOUT;
    for (int64_t i = 0; status == OK && i < rows.len / 8; i++) {
        Row row;
        status = read_row(&reader, &row);
        if (status == OK) memcpy((char *)out.buf + 8 * i, &row.length, 8);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out);
    return kernel_finish(status, reader.fault);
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

static void stream(char *out, const char *data, int64_t bytes) {
    int64_t done = 0;
#ifdef CAN_STREAM
    done = -(uintptr_t)out % CACHE_LINE;
    memcpy(out, data, done);
    for (; done + CACHE_LINE <= bytes; done += CACHE_LINE) {
        _mm_prefetch(data + least(done + STREAM_AHEAD_BYTES, bytes), _MM_HINT_T0);
        for (int64_t at = done; at < done + CACHE_LINE; at += 16)
            _mm_stream_si128((__m128i *)(out + at), _mm_loadu_si128((const __m128i *)(data + at)));
    }
#endif
    memcpy(out + done, data + done, bytes - done);
}

static Status gather_group(Reader *reader, const Group *group, int packed, const Py_buffer *pad,
                           char *out) {
    const int64_t item = reader->source->item_bytes;
    char *const end = out + group->bytes;
    /* One fill of short ragged lines is cheaper than one for each. */
    const int filled = !packed && group->width > 1 && group->bytes > 0 &&
                       group->width * item <= 4 * PREFETCH_BYTES;
    if (filled) pad_out(out, group->bytes, pad);
    for (int64_t i = group->first; i < group->last; i++) {
        Row row;
        const Status status = read_row(reader, &row);
        if (status != OK) return status;
        const int64_t bytes = least(row.length, group->width) * item;
        if (bytes > end - out) return BAD_LAYOUT;
        if (bytes == 8) memcpy(out, row.data, 8); /* a label: inlined */
        else if (bytes >= STREAM_ROW_BYTES && group->bytes >= STREAM_BATCH_BYTES)
            stream(out, row.data, bytes);
        else if (bytes > 0) memcpy(out, row.data, bytes);
        const int64_t step = packed ? bytes : group->width * item;
        if (!filled) pad_out(out + bytes, step - bytes, pad);
        out += step;
    }
    pad_out(out, end - out, pad);
    return OK;
}

PyObject *kernel_gather(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Layout layout;
    Py_buffer pad;
    if (!PyArg_ParseTuple(args, "Oy*y*y*py*w*", &capsule, &layout.rows, &layout.bounds,
                          &layout.widths, &layout.packed, &pad, &layout.out))
        return NULL;
    const Source *source = PyCapsule_GetPointer(capsule, CAPSULE);
    const int64_t groups = layout.widths.len / 8;
    Reader reader = {0};
    Status status = pad.len > 0 && groups < layout.bounds.len / 8 ? OK : BAD_LAYOUT;
    int64_t done = 0;
    Py_BEGIN_ALLOW_THREADS
    if (status == OK)
        status = start_reading(&reader, source, &layout.rows, load(&layout.bounds, 0),
                               load(&layout.bounds, groups), 1);
    for (int64_t i = 0; status == OK && i < groups; i++) {
        Group group;
        status = next_group(&layout, i, source->item_bytes, layout.out.len - done, &group);
        if (status != OK) break;
        status = gather_group(&reader, &group, layout.packed, &pad, (char *)layout.out.buf + done);
        done += group.bytes;
    }
#ifdef CAN_STREAM
    _mm_sfence(); /* streamed stores are seen before the reply is */
#endif
    Py_END_ALLOW_THREADS
    if (status == OK && done != layout.out.len) status = BAD_LAYOUT;
    release_layout(&layout);
    PyBuffer_Release(&pad);
    return kernel_finish(status, reader.fault);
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

PyObject *kernel_number(PyObject *module, PyObject *args) {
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
    return kernel_finish(status, 0);
}

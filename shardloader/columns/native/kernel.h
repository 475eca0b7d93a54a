/* What the kernel's files share. twin.py is the same in NumPy, and says what each function does.
 *
 * Offsets come from files, so each is read once and checked before use. Buffers may be unaligned. */
#ifndef KERNEL_H
#define KERNEL_H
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

#define CACHE_LINE 64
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
    Py_ssize_t *directory; /* entry i is the segment of row i << shift */
    int shift;
} Source;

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

/* None, or the exception for a failure; `index` is the row at fault. */
PyObject *kernel_finish(Status status, int64_t index);

PyObject *kernel_source(PyObject *module, PyObject *args);
PyObject *kernel_lengths(PyObject *module, PyObject *args);
PyObject *kernel_gather(PyObject *module, PyObject *args);
PyObject *kernel_number(PyObject *module, PyObject *args);
PyObject *kernel_deal(PyObject *module, PyObject *args);
PyObject *kernel_filled(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *kernel_named(PyObject *module, PyObject *const *args, Py_ssize_t count);
#endif

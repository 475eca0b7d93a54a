/* Shuffles rows within their groups, whose numbers are int8 or int64. */
#include "kernel.h"

/* A row's place is fetched this many rows early. Its group will have grown by then, but little. */
#define AHEAD 24

typedef struct {
    int64_t start, size;
} Hand;

static inline int64_t group_of(const Py_buffer *groups, int64_t count, int64_t row) {
    if (!groups->buf) return 0;
    return groups->len == count ? ((const int8_t *)groups->buf)[row] : load(groups->buf, row);
}

static inline uint64_t place_of(const char *bits, int64_t row, uint64_t size) {
    uint32_t draw;
    memcpy(&draw, bits + 4 * row, 4);
    return draw * (size + 1) >> 32;
}

static Status deal(const Py_buffer *groups, const char *bits, Hand *hands, uint64_t kinds,
                   char *out, int64_t count) {
    for (int64_t row = 0; row < count; row++) {
        const int64_t later = least(row + AHEAD, count - 1);
        const uint64_t group = group_of(groups, count, row), next = group_of(groups, count, later);
        if (group >= kinds || next >= kinds) return BAD_LAYOUT;
        const uint64_t guess = hands[next].start + place_of(bits, later, hands[next].size);
        __builtin_prefetch((const char *)((uintptr_t)out + 8 * guess), 1);
        const int64_t start = hands[group].start, size = hands[group].size++;
        if (start < 0 || start >= count - size) return BAD_LAYOUT;
        char *const hand = out + 8 * start, *const place = hand + 8 * place_of(bits, row, size);
        memmove(hand + 8 * size, place, 8);
        memcpy(place, &row, 8);
    }
    return OK;
}

PyObject *kernel_deal(PyObject *module, PyObject *args) {
    Py_buffer groups, bits, starts, out;
    if (!PyArg_ParseTuple(args, "z*y*y*w*", &groups, &bits, &starts, &out)) return NULL;
    const int64_t count = out.len / 8, kinds = starts.len / 8;
    Hand *hands = calloc(kinds + 1, sizeof(Hand));
    Status status = hands ? BAD_LAYOUT : NO_MEMORY;
    const int one_each = !groups.buf || groups.len == count || groups.len == 8 * count;
    if (hands && one_each && bits.len >= 4 * count) {
        for (int64_t group = 0; group < kinds; group++) hands[group].start = load(starts.buf, group);
        Py_BEGIN_ALLOW_THREADS
        status = deal(&groups, bits.buf, hands, kinds, out.buf, count);
        Py_END_ALLOW_THREADS
    }
    free(hands);
    PyBuffer_Release(&groups);
    PyBuffer_Release(&bits);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return status == OK ? Py_NewRef(Py_None) : raise_status(status, 0);
}

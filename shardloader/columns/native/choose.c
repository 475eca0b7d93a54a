/* Lists the rows that `Select` and `Weighted` take from ranges of stored rows. */
#include "kernel.h"

/* Of the rows that are chosen from `size` stored ones, `take` are listed after the first `skip`. */
typedef struct {
    int64_t first, size, skip, take;
} Range;

static inline int is_valid(const Range *range, int64_t stored, int64_t room) {
    return range->first >= 0 && range->size >= 0 && range->size <= stored - range->first &&
           range->skip >= 0 && range->take >= 0 && range->take <= room;
}

/* The 64 bits from a byte on, with the first row in the highest. Those past the end are 0. */
static inline uint64_t word_at(const Py_buffer *bits, int64_t byte) {
    uint64_t word = 0;
    for (int64_t at = byte; at < byte + 8; at++)
        word = word << 8 | (at < bits->len ? ((const uint8_t *)bits->buf)[at] : 0);
    return word;
}

static Status select_rows(const Py_buffer *bits, const Range *ranges, int64_t count, int64_t *out,
                          int64_t room) {
    for (const Range *range = ranges; range < ranges + count; range++) {
        if (!is_valid(range, 8 * bits->len, room)) return BAD_LAYOUT;
        const int64_t take = range->take;
        int64_t place = -range->skip;
        for (int64_t row = -(range->first % 8); row < range->size && place < take; row += 64) {
            uint64_t word = word_at(bits, (range->first + row) / 8) & ~0ULL >> most(-row, 0);
            for (; word && place < take; place++) {
                const int bit = __builtin_clzll(word);
                if (place >= 0) out[place] = row + bit;
                word ^= 1ULL << (63 - bit);
            }
        }
        if (take && (place < take || out[take - 1] >= range->size)) return BAD_LAYOUT;
        out += take, room -= take;
    }
    return room ? BAD_LAYOUT : OK;
}

PyObject *kernel_select(PyObject *module, PyObject *args) {
    Py_buffer bits;
    PyObject *table, *picks;
    if (!PyArg_ParseTuple(args, "y*OO", &bits, &table, &picks)) return NULL;
    int64_t cells, room, *ranges, *out;
    Status status = BAD_LAYOUT;
    if ((ranges = ints_of(table, &cells)) && (out = ints_of(picks, &room))) {
        Py_BEGIN_ALLOW_THREADS
        status = select_rows(&bits, (Range *)ranges, cells * 8 / sizeof(Range), out, room);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&bits);
    return result_of(status);
}

/* The range's rows lie end to end, in the order that begins at `order` among the shuffles. Its
 * `draws` are at `point`, and then `stride` whole draws apart. */
typedef struct {
    Range range;
    int64_t order, point, stride, draws;
} Sample;

/* Sets how often each row is drawn. Returns a row before which none is, or -1 on a bad order. */
static int64_t count_draws(Sample sample, const int64_t *units, const int64_t *order, int bits,
                           int64_t *times) {
    const int64_t size = sample.range.size;
    memset(times, 0, 8 * size);
    uint64_t end = ~sample.point; /* the last unit of the rows so far, counted from the point */
    int64_t drawn = 0, row = 0;
    for (int64_t at = 0; at < size && drawn < sample.draws; at++) {
        if ((row = order[at]) < 0 || row >= size) return -1;
        int64_t last = (int64_t)(end += units[row]) >> bits; /* of the draws up to there */
        if (sample.stride > 1 && last > 0) last /= sample.stride;
        times[row] = most(least(last, sample.draws - 1) + 1, drawn) - drawn;
        drawn += times[row];
    }
    return sample.draws == 1 ? row : 0;
}

/* Lists each row as often as it is drawn. Returns whether there were enough. */
static int list_draws(Range range, const int64_t *times, int64_t row, int64_t *out) {
    int64_t place = -range.skip;
    for (; row < range.size && place < range.take; place += times[row++]) {
        /* Later rows overwrite the surplus, and no branch has to guess a small number. */
        if (times[row] <= 4 && place >= 0 && place <= range.take - 4)
            for (int at = 0; at < 4; at++) out[place + at] = row;
        else
            for (int64_t at = most(place, 0); at < least(place + times[row], range.take); at++)
                out[at] = row;
    }
    return place >= range.take;
}

static Status draw(const int64_t *units, int64_t stored, int bits, const int64_t *shuffles,
                   int64_t shuffled, const Sample *samples, int64_t count, int64_t *out,
                   int64_t room) {
    int64_t *const times = malloc(8 * shuffled + 8);
    if (!times) return NO_MEMORY;
    const Sample *sample = samples;
    for (; sample < samples + count; sample++) {
        const Range range = sample->range;
        if (!is_valid(&range, stored, room)) break;
        if (sample->order < 0 || sample->order > shuffled - range.size) break;
        /* They are read in shuffled order, which the processor cannot foresee. */
        for (int64_t at = 0; sample->draws > 1 && at < range.size; at += CACHE_LINE / 8)
            __builtin_prefetch(units + range.first + at);
        const int64_t *const order = shuffles + sample->order;
        const int64_t row = count_draws(*sample, units + range.first, order, bits, times);
        if (row < 0 || !list_draws(range, times, row, out)) break;
        out += range.take, room -= range.take;
    }
    free(times);
    return sample < samples + count || room ? BAD_LAYOUT : OK;
}

PyObject *kernel_draw(PyObject *module, PyObject *args) {
    PyObject *arrays[4];
    int bits;
    if (!PyArg_ParseTuple(args, "OiOOO", arrays, &bits, arrays + 1, arrays + 2, arrays + 3))
        return NULL;
    int64_t stored, shuffled, cells, room, *units, *shuffles, *samples, *out;
    Status status = BAD_LAYOUT;
    if ((units = ints_of(arrays[0], &stored)) && (shuffles = ints_of(arrays[1], &shuffled)) &&
        (samples = ints_of(arrays[2], &cells)) && (out = ints_of(arrays[3], &room)) &&
        bits >= 0 && bits < 63) {
        const int64_t count = cells * 8 / sizeof(Sample);
        Py_BEGIN_ALLOW_THREADS
        status = draw(units, stored, bits, shuffles, shuffled, (Sample *)samples, count, out, room);
        Py_END_ALLOW_THREADS
    }
    return result_of(status);
}

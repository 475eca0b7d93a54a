/* One batch: finds its rows in a column, and writes one of its arrays. Nothing here has the GIL. */
#include "kernel.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Rows are fetched about this many bytes before they are copied, so that cache misses overlap. */
#define AHEAD_BYTES 8192
#define FEWEST_AHEAD 4
#define MOST_AHEAD 32
#define PREFETCH(address) __builtin_prefetch(address)
/* The rows of a large batch go past the cache: it could not keep a run, and memory need not be
 * read before it is written. */
#define STREAM_BATCH_BYTES (32 << 10)
#define STREAM_ROW_BYTES 2048
#define STREAM_AHEAD_BYTES 512
#define STREAMS 4
#define STREAMS_BYTES (16 << 10)

static inline int64_t segment_of(const Input *input, int64_t row) {
    int64_t at = input->directory[row >> input->shift];
    while (input->starts[at + 1] <= row) at++;
    return at;
}

/* Dense rows that follow each other in memory, as unshuffled ones do, are located as one. */
static int locate_as_one(Batch *batch, const Input *input) {
    const int64_t count = batch->count, first = count ? batch->slots[0] : -1;
    if (input->ragged || first < 0 || first >= input->rows) return 0;
    for (int64_t i = 1; i < count; i++)
        if (batch->slots[i] != first + i) return 0;
    const int64_t at = segment_of(input, first), stride = input->segments[at].stride;
    if (stride != input->item_bytes || count > input->starts[at + 1] - first) return 0;
    batch->rows[0] = (Row){input->segments[at].values + (first - input->starts[at]) * stride, count};
    batch->lines = batch->per_line = 1, batch->width = count, batch->items = 0;
    return 1;
}

/* Sets each row's address and length, and how rows are laid out: `lines` of `width` items, each
 * with `per_line` rows end to end. Rows are cut to `room`, unless that is negative. */
Status locate(Batch *batch, const Input *input, int64_t room) {
    if (locate_as_one(batch, input)) return OK;
    Row *const rows = batch->rows;
    const int64_t count = batch->count;
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = batch->slots[i];
        rows[i] = (Row){NULL, input->ragged ? -1 : 0};
        if (row == -1) continue;
        if (row < 0 || row >= input->rows) return batch->fault = row, BAD_ROW;
        const int64_t at = segment_of(input, row);
        const Segment *segment = &input->segments[at];
        const int64_t place = row - input->starts[at];
        /* Until the next loop, a ragged row holds the address of its offsets, and its segment. */
        if (segment->offsets) rows[i] = (Row){segment->offsets + 8 * place, at};
        else rows[i] = (Row){segment->values + place * segment->stride, input->ragged ? at : 1};
        if (input->ragged || input->item_bytes <= 16) PREFETCH(rows[i].data);
    }
    batch->lines = count, batch->per_line = batch->width = 1, batch->items = 0;
    if (!input->ragged) return OK;

    const Cut *const cuts = input->cut ? batch->cuts : NULL;
    int64_t longest = 0, items = 0;
    for (int64_t i = 0; i < count; i++) {
        if (rows[i].length < 0) {
            rows[i].length = 0;
            continue;
        }
        const Segment *segment = &input->segments[rows[i].length];
        const char *values = rows[i].data;
        int64_t start = 0, stop = segment->items;
        if (segment->offsets) start = load(values, 0), stop = load(values, 1), values = segment->values;
        if (start < 0 || stop < start || stop > segment->items) return BAD_OFFSETS;
        if (cuts) {
            if (cuts[i].first < 0 || cuts[i].count < 0) return BAD_LAYOUT;
            start += least(cuts[i].first, stop - start);
            stop = start + least(cuts[i].count, stop - start);
        }
        const int64_t length = room < 0 ? stop - start : least(stop - start, room);
        rows[i] = (Row){values + start * input->item_bytes, length};
        longest = most(longest, length);
        if (__builtin_add_overflow(items, length, &items)) return BAD_LAYOUT;
    }
    batch->items = items;
    if (input->arrangement == FLAT) {
        batch->lines = 1, batch->per_line = count, batch->width = items;
        return OK;
    }
    const int64_t rounding = (input->round_to - longest % input->round_to) % input->round_to;
    if (input->fixed) batch->width = room;
    else if (__builtin_add_overflow(longest, rounding, &batch->width)) return BAD_LAYOUT;
    if (input->arrangement == PACKED) {
        if (batch->dimensions != 2) return BAD_LAYOUT;
        batch->lines = batch->shape[0], batch->per_line = batch->shape[1];
    }
    return batch->width < 0 ? BAD_LAYOUT : OK;
}

static uint64_t stored_length(const Input *input, int64_t row) {
    const int64_t at = segment_of(input, row), place = row - input->starts[at];
    const char *offsets = input->segments[at].offsets;
    if (!offsets) return input->segments[at].items;
    return (uint64_t)load(offsets, place + 1) - (uint64_t)load(offsets, place);
}

/* Whether the rows, which have been located in `input`, are as long in `like`. */
Status check_lengths(const Batch *batch, const Input *input, const Input *like) {
    for (int64_t i = 0; i < batch->count; i++) {
        const int64_t row = batch->slots[i];
        if (row >= 0 && stored_length(input, row) != stored_length(like, row)) return BAD_OFFSETS;
    }
    return OK;
}

Status shape_of(const Batch *batch, const Input *input, const Output *output, Entry *entry) {
    const int has_items = input && input->ragged && output->kind < LENGTHS;
    int64_t count = batch->dimensions;
    if (has_items && input->arrangement == PACKED) count = 1;
    if (has_items && input->arrangement == FLAT) count = 0;
    entry->leading[0] = batch->shape[0], entry->leading[1] = batch->shape[1], entry->leading[2] = 0;
    if (has_items) entry->leading[count++] = batch->width;
    if (output->kind == OFFSETS) count = 1, entry->leading[0] = batch->count + 1;
    entry->leading_count = count;
    entry->bytes = output->kind == NOTHING ? 0 : output->item_bytes;
    while (count--)
        if (__builtin_mul_overflow(entry->bytes, entry->leading[count], &entry->bytes))
            return NO_MEMORY;
    return OK;
}

static inline void pad(char *out, int64_t bytes, const Output *output) {
    if (bytes <= 0) return;
    if (output->pad_bytes == 1) {
        memset(out, *output->pad, bytes);
        return;
    }
    int64_t done = least(output->pad_bytes, bytes);
    memcpy(out, output->pad, done);
    for (; done < bytes; done *= 2) memcpy(out + done, out, least(done, bytes - done));
}

#ifdef __SSE2__
static inline void stream_16(char *out, const char *data) {
    _mm_stream_si128((__m128i *)out, _mm_loadu_si128((const __m128i *)data));
}

static inline void stream_line(char *out, const char *data) {
    _mm_prefetch((const char *)((uintptr_t)data + STREAM_AHEAD_BYTES), _MM_HINT_NTA);
    for (int at = 0; at < CACHE_LINE; at += 16) stream_16(out + at, data + at);
}
#endif

static void stream(char *out, const char *data, int64_t bytes) {
    int64_t done = 0;
#ifdef __SSE2__
    done = -(uintptr_t)out % CACHE_LINE;
    memcpy(out, data, done);
    /* Memory gives more to several sequential reads at once than to one. */
    const int64_t lines = bytes < STREAMS_BYTES ? 0 : (bytes - done) / CACHE_LINE;
    const int64_t part = lines / STREAMS * CACHE_LINE;
    for (int64_t at = done; at < done + part; at += CACHE_LINE)
        for (int n = 0; n < STREAMS; n++) stream_line(out + at + n * part, data + at + n * part);
    for (done += STREAMS * part; done + CACHE_LINE <= bytes; done += CACHE_LINE)
        stream_line(out + done, data + done);
#endif
    memcpy(out + done, data + done, bytes - done);
}

/* Streamed stores must be seen before the batch is. */
void finish_stores(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Three places reach every line of a short row, where a loop would be mispredicted. Of a row that
 * is streamed, only the start is fetched. Unless this is inlined, GCC drops it for having no effect. */
static inline __attribute__((always_inline)) void fetch(const Row *row, int64_t item_bytes, int wide) {
    int64_t bytes = row->length * item_bytes;
    if (!bytes) return;
    if (bytes >= STREAM_ROW_BYTES) bytes = STREAM_AHEAD_BYTES;
    if (wide)
        for (int64_t at = 0; at < bytes; at += CACHE_LINE) PREFETCH(row->data + at);
    else PREFETCH(row->data), PREFETCH(row->data + bytes / 2);
    PREFETCH(row->data + bytes - 1);
}

#define COPY_SCALARS(size)                                                                         \
    for (int64_t i = 0; i < batch->count; i++, out += size)                                        \
        if (rows[i].length) memcpy(out, rows[i].data, size);                                       \
        else pad(out, size, output)

static Status fill_values(const Batch *batch, const Input *input, const Output *output, char *out,
                          int64_t total) {
    const Row *const rows = batch->rows;
    const int64_t item = output->item_bytes, stored = input->item_bytes;
    if (!input->ragged && batch->width == 1 && !output->cast && (item == 8 || item == 4)) {
        if (item == 8) { COPY_SCALARS(8); } else { COPY_SCALARS(4); }
        return OK;
    }
    const int64_t line_bytes = batch->width * item, count = batch->lines * batch->per_line;
    const int64_t mean_bytes = (input->ragged ? batch->items / most(count, 1) : batch->width) * stored;
    const int64_t ahead = least(most(AHEAD_BYTES / most(mean_bytes, 1), FEWEST_AHEAD), MOST_AHEAD);
    const int wide = mean_bytes > 2 * CACHE_LINE;
    for (int64_t i = 0; i < least(ahead, count); i++) fetch(&rows[i], stored, wide);
#ifdef __SSE2__
    /* Short dense rows lie end to end, so that together their stores fill whole cache lines. */
    const int short_rows = !input->ragged && batch->width == 1 && item < STREAM_ROW_BYTES;
    const int aligned = (item | (uintptr_t)out) % 16 == 0;
    if (short_rows && aligned && !output->cast && total >= STREAM_BATCH_BYTES) {
        for (int64_t i = 0; i < count; i++, out += item) {
            const char *const data = rows[i].data;
            if (i + ahead < count) fetch(&rows[i + ahead], stored, wide);
            if (!rows[i].length) pad(out, item, output);
            else for (int64_t at = 0; at < item; at += 16) stream_16(out + at, data + at);
        }
        return OK;
    }
#endif
    /* One fill of short ragged lines is cheaper than one for each. */
    const int padded = input->ragged && line_bytes <= CACHE_LINE;
    if (padded) pad(out, total, output);
    const int left = input->ragged && input->arrangement == LEFT;
    int lost = 0;
    for (int64_t line = 0, i = 0; line < batch->lines; line++) {
        char *const end = out + line_bytes;
        if (left) {
            const int64_t bytes = indent(batch, input, line) * item;
            if (!padded) pad(out, bytes, output);
            out += bytes;
        }
        for (const int64_t last = i + batch->per_line; i < last; i++) {
            if (i + ahead < count) fetch(&rows[i + ahead], stored, wide);
            const int64_t bytes = rows[i].length * item;
            if (bytes > end - out) return BAD_LAYOUT;
            if (!bytes) continue;
            if (output->cast)
                lost |= output->cast(out, rows[i].data, rows[i].length * output->item_values);
            else if (bytes >= STREAM_ROW_BYTES && total >= STREAM_BATCH_BYTES)
                stream(out, rows[i].data, bytes);
            else memcpy(out, rows[i].data, bytes);
            out += bytes;
        }
        if (!padded) pad(out, end - out, output);
        out = end;
    }
    return lost ? BAD_VALUE : OK;
}

/* For each item: 1, its row's place in the line from 1, or its position in its row. */
#define FILL_NUMBERS(type)                                                                         \
    static Status fill_##type(const Batch *batch, const Input *input, Kind kind, type *out) {      \
        for (int64_t line = 0, i = 0; line < batch->lines; line++) {                               \
            type *const end = out + batch->width;                                                  \
            for (int64_t j = indent(batch, input, line); j > 0; j--) *out++ = 0;                   \
            for (int64_t place = 1; place <= batch->per_line; place++, i++) {                      \
                const int64_t length = batch->rows[i].length;                                      \
                if (length > end - out) return BAD_LAYOUT;                                         \
                if (kind == POSITIONS)                                                             \
                    for (int64_t j = 0; j < length; j++) out[j] = (type)j;                         \
                else                                                                               \
                    for (int64_t j = 0; j < length; j++) out[j] = kind == MASK ? 1 : (type)place;  \
                out += length;                                                                     \
            }                                                                                      \
            memset(out, 0, sizeof(type) * (end - out));                                            \
            out = end;                                                                             \
        }                                                                                          \
        return OK;                                                                                 \
    }
FILL_NUMBERS(int32_t)
FILL_NUMBERS(int64_t)

static inline int64_t row_in_source(const Spec *spec, int64_t row) {
    int64_t span = 0;
    for (int64_t left = spec->spans; left > 1; left -= left / 2)
        span += spec->span_starts[span + left / 2] <= row ? left / 2 : 0;
    return row + spec->span_shifts[span];
}

/* `out` has the `bytes` that `shape_of` asked for, and is aligned. */
Status fill(const Batch *batch, const Spec *spec, const Output *output, int repeated, char *out,
            int64_t bytes) {
    const Input *input = output->kind < INDEX ? &spec->inputs[output->input] : NULL;
    int64_t *const numbers = (int64_t *)out;
    if (!bytes) return OK;
    switch (output->kind) {
    case VALUES:
    case LABELS: return fill_values(batch, input, output, out, bytes);
    case CLASSES: return fill_classes(batch, input, output, out);
    case OFFSETS:
        numbers[0] = 0;
        for (int64_t i = 0; i < batch->count; i++) numbers[i + 1] = numbers[i] + batch->rows[i].length;
        return OK;
    case ROW_NUMBERS: memcpy(out, batch->slots, bytes); return OK;
    case LENGTHS:
        for (int64_t i = 0; i < batch->count; i++) numbers[i] = batch->rows[i].length;
        return OK;
    case INDEX:
        for (int64_t i = 0; i < batch->count; i++)
            numbers[i] = repeated || batch->slots[i] < 0 ? -1 : row_in_source(spec, batch->slots[i]);
        return OK;
    default:
        if (output->item_bytes == 8) return fill_int64_t(batch, input, output->kind, numbers);
        return fill_int32_t(batch, input, output->kind, (int32_t *)out);
    }
}

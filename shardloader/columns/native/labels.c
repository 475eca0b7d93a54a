/* What a loss is computed against: codes of classes, and tokens. Nothing here has the GIL. */
#include "kernel.h"

#define IGNORED (-100)
#define MASK_CHUNK 1024

/* The place of a row's text among the classes, or their count if it is none of them. */
static int64_t search(const Classes *classes, const Row *row) {
    for (int64_t low = 0, high = classes->count; low < high;) {
        const int64_t middle = low + (high - low) / 2, start = classes->offsets[middle];
        int64_t order = row->length - (classes->offsets[middle + 1] - start);
        if (!order && row->length) order = memcmp(row->data, classes->text + start, row->length);
        if (!order) return middle;
        if (order < 0) high = middle;
        else low = middle + 1;
    }
    return classes->count;
}

Status fill_classes(const Batch *batch, const Input *input, const Output *output, char *out) {
    for (int64_t i = 0; i < batch->count; i++) __builtin_prefetch(batch->rows[i].data);
    for (int64_t i = 0; i < batch->count; i++, out += output->item_bytes) {
        if (batch->slots[i] < 0) {
            for (int64_t at = 0; at < output->item_bytes; at++)
                out[at] = output->pad[at % output->pad_bytes];
            continue;
        }
        const int64_t place = search(&input->classes, &batch->rows[i]);
        if (place >= input->classes.code_count ||
            output->cast(out, (const char *)&input->classes.codes[place], 1))
            return BAD_VALUE;
    }
    return OK;
}

static Status apply_mask(const Row *row, const Input *mask, int64_t *labels) {
    const Cast to_flags = find_cast(mask->type, BOOL_TYPE);
    char flags[MASK_CHUNK];
    for (int64_t done = 0; done < row->length; done += MASK_CHUNK) {
        const int64_t count = least(row->length - done, MASK_CHUNK);
        if (to_flags(flags, row->data + done * mask->item_bytes, count)) return BAD_VALUE;
        for (int64_t i = 0; i < count; i++) labels[done + i] = flags[i] ? labels[done + i] : IGNORED;
    }
    return OK;
}

/* The part of each row that has a 1 in `mask`, which was located last. It must be in one piece. */
Status find_unpadded(const Batch *batch, const Input *mask, Cut *cuts) {
    const Cast to_flags = find_cast(mask->type, BOOL_TYPE);
    char flags[MASK_CHUNK];
    for (int64_t i = 0; i < batch->count; i++) {
        const Row *row = &batch->rows[i];
        int64_t first = 0, ones = 0;
        for (int64_t done = 0; done < row->length; done += MASK_CHUNK) {
            const int64_t count = least(row->length - done, MASK_CHUNK);
            if (to_flags(flags, row->data + done * mask->item_bytes, count)) return BAD_VALUE;
            int64_t start = 0, stop = count;
            while (start < stop && !flags[start]) start++;
            while (start < stop && !flags[stop - 1]) stop--;
            if (start == stop) continue;
            if (!ones) first = done + start;
            if (done + start != first + ones || memchr(flags + start, 0, stop - start))
                return BAD_VALUE;
            ones += stop - start;
        }
        if (ones && mask->cut && batch->cuts) first += batch->cuts[i].first;
        cuts[i] = (Cut){first, ones, 0};
    }
    return OK;
}

/* `out` holds tokens. Each row's first has nothing before it to be predicted from, so it is
 * ignored. If `masked`, so are those that have a 0 in `input`, which was located last. */
Status ignore_labels(const Batch *batch, const Input *input, int masked, int64_t *out,
                     int64_t bytes) {
    int64_t cells;
    if (__builtin_mul_overflow(batch->lines, batch->width, &cells) || cells != bytes / 8)
        return BAD_LAYOUT;
    for (int64_t line = 0, i = 0; cells && line < batch->lines; line++) {
        int64_t *const end = out + batch->width;
        out += indent(batch, input, line);
        for (const int64_t last = i + batch->per_line; i < last; i++) {
            const Row *row = &batch->rows[i];
            if (row->length > end - out) return BAD_LAYOUT;
            if (masked && apply_mask(row, input, out) != OK) return BAD_VALUE;
            if (row->length) *out = IGNORED;
            out += row->length;
        }
        out = end;
    }
    return OK;
}

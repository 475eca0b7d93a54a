/* What the kernel's files share. layout.py describes the arguments, and twin.py does the same work
 * in NumPy. Offsets come from files, so each is read once and checked before use. */
#ifndef KERNEL_H
#define KERNEL_H
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shardloader_numpy
#ifndef KERNEL_MODULE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define CACHE_LINE 64
#define MOST_DIMENSIONS 64

typedef enum { OK, BAD_ROW, BAD_OFFSETS, BAD_VALUE, BAD_LAYOUT, NO_MEMORY } Status;
typedef enum {
    VALUES, LABELS, MASK, SEGMENTS, POSITIONS, /* these have a value for each item */
    LENGTHS, OFFSETS, CLASSES,
    INDEX, ROW_NUMBERS, NOTHING /* these have no input */
} Kind;
typedef enum { PADDED, PACKED, FLAT, LEFT } Arrangement;
enum { BOOL_TYPE = 0, INT64_TYPE = 7 }; /* as layout.py's `type_number` gives them */

/* Files need not align their numbers. */
static inline int64_t load(const void *numbers, int64_t index) {
    int64_t value;
    memcpy(&value, (const char *)numbers + 8 * index, 8);
    return value;
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* Returns NULL, with an exception set. `row` is the one at fault, or the bytes that were lacking. */
PyObject *raise_status(Status status, int64_t row);
/* None, or NULL with the exception that is set already or else with that of the status. */
PyObject *result_of(Status status);

/* cast.c. A cast returns whether it lost a value. */
typedef int (*Cast)(char *out, const char *in, int64_t count);
Cast find_cast(int from, int to);

/* pool.c */
typedef struct Pool Pool;
Pool *pool_of(PyObject *capsule);
char *pool_take(Pool *pool, int64_t bytes); /* needs no GIL */
void pool_give_back(char *data);
PyObject *pool_owner(char *data); /* an object that gives `data` back when it dies, or at once */
int pool_start(void);

/* spec.c: the structs of layout.py's InputSpec and OutputSpec. */
typedef struct {
    const char *values, *offsets; /* dense rows have no offsets */
    int64_t items, stride;        /* if they are read as ragged, `items` are those of one row */
} Segment;

typedef struct {
    const char *text;
    const int64_t *offsets, *codes;
    int64_t count, code_count;
} Classes;

typedef struct {
    Segment *segments;
    int64_t *starts;    /* the first row of each segment, then the number of rows */
    int32_t *directory; /* entry i is the segment of row i << shift */
    int64_t rows, item_bytes, round_to, room;
    int shift, ragged, type, arrangement, fixed, cut, like, trim;
    Classes classes;
} Input;

typedef struct {
    PyObject *key;
    PyArray_Descr *dtype;
    npy_intp trailing[MOST_DIMENSIONS];
    int trailing_count, kind, type, mask;
    int64_t input, item_bytes, item_values;
    const char *pad;
    Py_ssize_t pad_bytes;
    Cast cast;
} Output;

typedef struct {
    PyObject *arguments; /* keeps alive all that is pointed to */
    PyObject *described; /* the outputs, as they were given */
    Input *inputs;
    Output *outputs;
    const char **paths;
    Py_ssize_t input_count, output_count, path_count;
    int64_t full_size, least_per_line, spans;
    const int64_t *span_starts, *span_shifts;
} Spec;

const Spec *spec_of(PyObject *capsule);
Output *parse_outputs(PyObject *tuple);
/* The data of a C-ordered int64 array, and its size. */
int64_t *ints_of(PyObject *array, int64_t *count);

/* One array of one batch: a line of the table that layout.py describes. */
typedef struct {
    int64_t leading_count, leading[3], bytes, buffer, offset;
} Entry;

/* batch.c */
typedef struct {
    const char *data;
    int64_t length;
} Row;

typedef struct {
    int64_t first, count, begins;
} Cut;

typedef struct {
    const int64_t *slots; /* row numbers, with -1 for filler */
    const Cut *cuts;      /* of each slot, or NULL if rows are whole */
    int64_t count, dimensions, shape[2];
    /* Of the input that was located last: */
    Row *rows;
    int64_t lines, per_line, width, items;
    int64_t fault;
} Batch;

Status locate(Batch *batch, const Input *input, int64_t room);
Status check_lengths(const Batch *batch, const Input *input, const Input *like);
Status shape_of(const Batch *batch, const Input *input, const Output *output, Entry *entry);
Status fill(const Batch *batch, const Spec *spec, const Output *output, int repeated, char *out,
            int64_t bytes);
void finish_stores(void);
/* The padding in front of the rows of a line, in items. */
static inline int64_t indent(const Batch *batch, const Input *input, int64_t line) {
    return input->arrangement == LEFT ? most(batch->width - batch->rows[line].length, 0) : 0;
}

/* labels.c */
Status fill_classes(const Batch *batch, const Input *input, const Output *output, char *out);
Status ignore_labels(const Batch *batch, const Input *input, int masked, int64_t *out,
                     int64_t bytes);
Status find_unpadded(const Batch *batch, const Input *mask, Cut *cuts);

/* arrays.c */
typedef struct Batches Batches;
Batches *new_batches(PyObject *outputs, int64_t count, Entry **entries);
PyObject *shortened(Batches *batches, int64_t count); /* the rest must not have been made */
char *allocate(Batches *batches, int64_t entry, Pool *pool); /* needs no GIL */
/* Where an entry lies in a tuple of arrays; NULL if it does not. */
char *place_in(PyObject *buffers, const Entry *entry);
int arrays_start(void);

PyObject *kernel_spec(PyObject *module, PyObject *args);
PyObject *kernel_gather(PyObject *module, PyObject *args);
PyObject *kernel_unpack(PyObject *module, PyObject *args);
PyObject *kernel_wrap(PyObject *module, PyObject *args);
PyObject *kernel_of_tensors(PyObject *module, PyObject *args);
PyObject *kernel_add_texts(PyObject *module, PyObject *args);
PyObject *kernel_hide(PyObject *module, PyObject *tensors);
PyObject *kernel_copy(PyObject *module, PyObject *args);
PyObject *kernel_deal(PyObject *module, PyObject *args);
PyObject *kernel_spread(PyObject *module, PyObject *args);
PyObject *kernel_select(PyObject *module, PyObject *args);
PyObject *kernel_draw(PyObject *module, PyObject *args);
PyObject *kernel_extents(PyObject *module, PyObject *args);
PyObject *kernel_look_up(PyObject *module, PyObject *args);
PyObject *kernel_count(PyObject *module, PyObject *args);
PyObject *kernel_advise(PyObject *module, PyObject *args);
PyObject *kernel_read_files(PyObject *module, PyObject *args);
PyObject *kernel_stack(PyObject *module, PyObject *args);
PyObject *kernel_join(PyObject *module, PyObject *args);
PyObject *kernel_strings(PyObject *module, PyObject *args);
PyObject *kernel_is_utf8(PyObject *module, PyObject *args);
PyObject *kernel_mix_seed(PyObject *module, PyObject *args);
PyObject *kernel_pool(PyObject *module, PyObject *args);
PyObject *kernel_pool_block(PyObject *module, PyObject *args);
PyObject *kernel_pool_state(PyObject *module, PyObject *capsule);
PyObject *kernel_pool_close(PyObject *module, PyObject *capsule);
#endif

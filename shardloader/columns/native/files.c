/* Reads a range of each of many files. In Python, threads would queue for the GIL after each of the
 * four system calls that a file takes. collate/decoders/local_files.py describes the table. */
#include "kernel.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

#define LINES_AT_ONCE 1024
#define LINES_AHEAD 4
#define BYTES_AHEAD 1024

typedef struct {
    int64_t offset, lines, line_bytes, place, stride, gap;
    int64_t size, stamp; /* results */
} Range;

typedef struct {
    const char *bytes; /* its path, or its content if it is mapped */
    int64_t mapped;    /* the size of that content, or -1 */
} File;

/* Whether the range's lines lie within so many bytes, if they begin at `first`, `stride` apart. */
static int fits(const Range *range, int64_t first, int64_t stride, int64_t bytes) {
    if (range->offset < 0 || range->lines < 0 || range->line_bytes < 0) return 0;
    if (!range->lines || !range->line_bytes) return 1;
    if (first < 0 || first > bytes || stride < 0) return 0;
    const int64_t spare = bytes - first - range->line_bytes;
    if (spare < 0 || range->lines == 1) return spare >= 0;
    return stride >= range->line_bytes && range->lines - 1 <= spare / stride;
}

static int is_within(const Range *range, const File *file, int64_t memory_bytes) {
    if (!fits(range, range->place, range->stride, memory_bytes)) return 0;
    if (file->mapped < 0) return !range->gap;
    return range->gap >= 0 && range->gap <= file->mapped && range->line_bytes <= file->mapped &&
           fits(range, range->offset, range->line_bytes + range->gap, file->mapped);
}

static int64_t copy_lines(const File *file, const Range *range, char *memory) {
    const int64_t bytes = range->line_bytes, step = bytes + range->gap;
    for (int64_t line = 0; bytes && line < range->lines; line++) {
        const char *from = file->bytes + range->offset + line * step;
        /* The processor does not look ahead across the gaps by itself. */
        for (int64_t at = 0; line + LINES_AHEAD < range->lines && at < least(bytes, BYTES_AHEAD);
             at += CACHE_LINE)
            __builtin_prefetch(from + LINES_AHEAD * step + at);
        memcpy(memory + range->place + line * range->stride, from, bytes);
    }
    return file->mapped;
}

/* Whether all of the range that lies before `size` was read. */
static int read_lines(int file, const Range *range, int64_t size, char *memory) {
    struct iovec lines[LINES_AT_ONCE];
    int64_t offset = range->offset;
    for (int64_t first = 0; range->line_bytes && first < range->lines; first += LINES_AT_ONCE) {
        const int count = least(range->lines - first, LINES_AT_ONCE);
        for (int i = 0; i < count; i++) {
            lines[i].iov_base = memory + range->place + (first + i) * range->stride;
            lines[i].iov_len = range->line_bytes;
        }
        const int64_t wanted = least(count * range->line_bytes, most(size - offset, 0));
        if (preadv(file, lines, count, offset) != wanted) return 0;
        offset += wanted;
    }
    return 1;
}

static int64_t read_range(const char *path, Range *range, char *memory) {
    /* A named pipe among the files would block an ordinary open for ever. */
    const int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return -1;
    struct stat status;
    const int whole = !fstat(file, &status) && S_ISREG(status.st_mode) &&
                      read_lines(file, range, status.st_size, memory);
    close(file);
    if (!whole) return -1;
    const uint64_t changed = UINT64_C(1000000000) * status.st_ctim.tv_sec + status.st_ctim.tv_nsec;
    range->stamp = (changed * 1000003 + status.st_ino) & INT64_MAX;
    return status.st_size;
}

static int parse_file(PyObject *given, File *file) {
    PyArrayObject *array = (PyArrayObject *)given;
    if (PyArray_Check(given) && PyArray_IS_C_CONTIGUOUS(array)) {
        *file = (File){PyArray_BYTES(array), PyArray_NBYTES(array)};
        return 1;
    }
    file->mapped = -1;
    return !PyBytes_AsStringAndSize(given, (char **)&file->bytes, NULL);
}

PyObject *kernel_read_files(PyObject *module, PyObject *args) {
    PyObject *given, *table, *result = NULL;
    Py_buffer memory;
    if (!PyArg_ParseTuple(args, "O!Ow*", &PyTuple_Type, &given, &table, &memory)) return NULL;
    const Py_ssize_t count = PyTuple_Size(given);
    File *files = malloc((count + 1) * sizeof *files);
    int64_t numbers;
    Range *ranges = (Range *)ints_of(table, &numbers);
    if (!ranges) goto done;
    Status status = files ? OK : NO_MEMORY;
    if (numbers * 8 != count * (int64_t)sizeof(Range)) status = BAD_LAYOUT;
    for (Py_ssize_t i = 0; i < count && status == OK; i++) {
        if (!parse_file(PyTuple_GetItem(given, i), &files[i])) goto done;
        if (!is_within(&ranges[i], &files[i], memory.len)) status = BAD_LAYOUT;
    }
    if (status != OK) {
        raise_status(status, 0);
        goto done;
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++)
        ranges[i].size = files[i].mapped < 0 ? read_range(files[i].bytes, &ranges[i], memory.buf)
                                             : copy_lines(&files[i], &ranges[i], memory.buf);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
done:
    free(files);
    PyBuffer_Release(&memory);
    return result;
}

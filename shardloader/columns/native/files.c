/* Reads a range of each of many files. In Python, threads would queue for the GIL after each of the
 * four system calls that a file takes. collate/decoders/array_files.py describes the table. */
#include "kernel.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define LINES_AT_ONCE 1024

typedef struct {
    int64_t offset, lines, line_bytes, place, stride, size;
} Range;

static int fits(const Range *range, int64_t bytes) {
    if (range->offset < 0 || range->lines < 0 || range->line_bytes < 0) return 0;
    if (!range->lines || !range->line_bytes) return 1;
    if (range->place < 0 || range->place > bytes || range->stride < 0) return 0;
    const int64_t spare = bytes - range->place - range->line_bytes;
    if (spare < 0 || range->lines == 1) return spare >= 0;
    return range->stride >= range->line_bytes && range->lines - 1 <= spare / range->stride;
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

static int64_t read_range(const char *path, const Range *range, char *memory) {
    /* A named pipe among the files would block an ordinary open for ever. */
    const int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return -1;
    struct stat status;
    const int whole = !fstat(file, &status) && S_ISREG(status.st_mode) &&
                      read_lines(file, range, status.st_size, memory);
    close(file);
    return whole ? status.st_size : -1;
}

PyObject *kernel_read_files(PyObject *module, PyObject *args) {
    PyObject *paths, *table, *result = NULL;
    Py_buffer memory;
    if (!PyArg_ParseTuple(args, "O!Ow*", &PyTuple_Type, &paths, &table, &memory)) return NULL;
    const Py_ssize_t count = PyTuple_Size(paths);
    const char **names = malloc((count + 1) * sizeof *names);
    int64_t numbers;
    Range *ranges = (Range *)ints_of(table, &numbers);
    if (!ranges) goto done;
    Status status = names ? OK : NO_MEMORY;
    if (numbers * 8 != count * (int64_t)sizeof(Range)) status = BAD_LAYOUT;
    for (Py_ssize_t i = 0; i < count && status == OK; i++) {
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(paths, i), (char **)&names[i], NULL)) goto done;
        if (!fits(&ranges[i], memory.len)) status = BAD_LAYOUT;
    }
    if (status != OK) {
        raise_status(status, 0);
        goto done;
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++)
        ranges[i].size = read_range(names[i], &ranges[i], memory.buf);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
done:
    free(names);
    PyBuffer_Release(&memory);
    return result;
}

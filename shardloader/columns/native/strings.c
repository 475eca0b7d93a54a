/* Checks a column of text, and makes Python's strings of it. */
#include "kernel.h"

PyObject *kernel_strings(PyObject *module, PyObject *args) {
    PyArrayObject *utf8;
    PyObject *ends;
    const int64_t *offsets;
    int64_t count;
    int binary;
    if (!PyArg_ParseTuple(args, "O!Op", &PyArray_Type, &utf8, &ends, &binary) ||
        !(offsets = ints_of(ends, &count)))
        return NULL;
    if (!count || !PyArray_IS_C_CONTIGUOUS(utf8)) return raise_status(BAD_LAYOUT, 0);
    PyObject *list = PyList_New(count - 1);
    for (int64_t row = 0, start = load(offsets, 0), stop; list && row < count - 1; row++, start = stop) {
        stop = load(offsets, row + 1);
        PyObject *item;
        if (start < 0 || stop < start || stop > PyArray_NBYTES(utf8)) item = raise_status(BAD_OFFSETS, row);
        else if (binary) item = PyBytes_FromStringAndSize(PyArray_BYTES(utf8) + start, stop - start);
        else item = PyUnicode_DecodeUTF8(PyArray_BYTES(utf8) + start, stop - start, "surrogatepass");
        if (!item || PyList_SetItem(list, row, item) < 0) Py_CLEAR(list);
    }
    return list;
}

/* The bytes of the character that begins here with one above ASCII, or 0 if it is not UTF-8.
 * Surrogates pass, as they do above. */
static int character_bytes(const uint8_t *text, int64_t left) {
    const int lead = text[0], size = lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (!size || size > left) return 0;
    uint32_t code = lead & 0xFF >> size;
    for (int at = 1; at < size; at++) {
        if (text[at] >> 6 != 2) return 0;
        code = code << 6 | (text[at] & 0x3F);
    }
    return code >= (size == 2 ? 0x80 : size == 3 ? 0x800 : 0x10000) && code <= 0x10FFFF ? size : 0;
}

static int is_utf8(const uint8_t *text, int64_t bytes, const int64_t *offsets, int64_t count) {
    for (int64_t at = 0, size; at < bytes; at += size) {
        if (at + 16 <= bytes && !((load(text + at, 0) | load(text + at, 1)) & 0x8080808080808080)) {
            size = 16;
            continue;
        }
        while (at < bytes - 1 && text[at] < 0x80) at++;
        if (!(size = text[at] < 0x80 ? 1 : character_bytes(text + at, bytes - at))) return 0;
    }
    for (int64_t row = 0; row < count; row++) { /* No row may begin inside a character. */
        const int64_t start = load(offsets, row);
        if (start < 0 || (start < bytes && text[start] >> 6 == 2)) return 0;
    }
    return 1;
}

PyObject *kernel_is_utf8(PyObject *module, PyObject *args) {
    Py_buffer utf8;
    PyObject *ends;
    if (!PyArg_ParseTuple(args, "y*O", &utf8, &ends)) return NULL;
    int64_t count;
    int valid = 0;
    const int64_t *offsets = ints_of(ends, &count);
    if (offsets) {
        Py_BEGIN_ALLOW_THREADS
        valid = is_utf8(utf8.buf, utf8.len, offsets, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&utf8);
    return offsets ? PyBool_FromLong(valid) : NULL;
}

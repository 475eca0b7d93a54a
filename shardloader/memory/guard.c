/* Survives reading a mapped file that has been cut short. mapping.py says how it is used.
 *
 * The SIGBUS handler puts zeros in place of the rest of a watched mapping, marks it as damaged and
 * lets the read go on. Any other SIGBUS goes to the handler that was there before.
 *
 * `look` finds the other changes to files: it is `stat` for many at once. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SLOTS 65536 /* as many mappings as Linux allows a process */

static struct {
    _Atomic uintptr_t start, end;
    _Atomic int damaged;
} slots[SLOTS];
static _Atomic unsigned next_slot;
static _Atomic long faults;
static uintptr_t page;
static struct sigaction previous;
static atomic_flag arming = ATOMIC_FLAG_INIT;

static int cover(uintptr_t address) {
    for (int i = 0; i < SLOTS; i++) {
        const uintptr_t end = slots[i].end, first = address - address % page;
        if (address >= end || address < slots[i].start || end != slots[i].end) continue;
        slots[i].damaged = 1; /* before any thread can read a zero */
        faults++;
        return mmap((void *)first, end - first, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1,
                    0) != MAP_FAILED;
    }
    return 0;
}

static void on_sigbus(int number, siginfo_t *info, void *context) {
    static _Atomic int forwarding;
    static void *_Atomic last_forwarded;
    const int saved = errno, fault = info->si_code > 0 && info->si_addr;
    const int covered = fault && cover((uintptr_t)info->si_addr);
    errno = saved;
    if (covered || (!fault && previous.sa_handler == SIG_IGN)) return;
    /* The earlier handler may pass the signal back to us, or return without mending the fault. */
    const int again = forwarding || (fault && last_forwarded == info->si_addr);
    if (again || previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    forwarding = 1;
    last_forwarded = fault ? info->si_addr : NULL;
    if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, info, context);
    else previous.sa_handler(number);
    forwarding = 0;
}

/* Goes in front of whichever handler has been set since the last call. */
static PyObject *arm(PyObject *module, PyObject *unused) {
    struct sigaction now, ours = {.sa_sigaction = on_sigbus};
    ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigemptyset(&ours.sa_mask);
    if (atomic_flag_test_and_set(&arming)) return Py_NewRef(Py_None);
    if (!sigaction(SIGBUS, NULL, &now) && now.sa_sigaction != on_sigbus) {
        page = sysconf(_SC_PAGESIZE);
        previous = now;
        sigaction(SIGBUS, &ours, NULL);
    }
    atomic_flag_clear(&arming);
    return Py_NewRef(Py_None);
}

static PyObject *watch(PyObject *module, PyObject *args) {
    unsigned long long address, size;
    if (!PyArg_ParseTuple(args, "KK", &address, &size)) return NULL;
    for (int tries = 0; tries < SLOTS; tries++) {
        const unsigned i = next_slot++ % SLOTS;
        uintptr_t vacant = 0;
        if (!atomic_compare_exchange_strong(&slots[i].start, &vacant, address)) continue;
        slots[i].damaged = 0;
        slots[i].end = address + size;
        return PyLong_FromLong(i);
    }
    return PyErr_Format(PyExc_MemoryError, "over %d parts of files are mapped", SLOTS);
}

static PyObject *unwatch(PyObject *module, PyObject *slot) {
    const unsigned long i = PyLong_AsUnsignedLongMask(slot) % SLOTS;
    if (PyErr_Occurred()) return NULL;
    slots[i].end = 0;
    slots[i].start = 0;
    return Py_NewRef(Py_None);
}

static PyObject *damaged(PyObject *module, PyObject *slot) {
    const unsigned long i = PyLong_AsUnsignedLongMask(slot) % SLOTS;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(slots[i].damaged);
}

static PyObject *count(PyObject *module, PyObject *unused) { return PyLong_FromLong(faults); }

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

typedef struct {
    const char *path;
    struct stat status;
    int found;
    char *content;
} File;

/* Whatever goes wrong leaves the file not found or not read, and Python then finds out why. */
static void look_at(File *file, long long limit) {
    file->found = !stat(file->path, &file->status) && S_ISREG(file->status.st_mode);
    const off_t size = file->status.st_size;
    if (!file->found || size >= limit) return;
    const int fd = open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return;
    char *content = malloc(size + 1); /* The spare byte shows a file that has grown since. */
    if (content && read(fd, content, size + 1) == size) file->content = content;
    else free(content);
    close(fd);
}

static PyObject *describe(const File *file) {
    if (!file->found) return Py_NewRef(Py_None);
    const struct stat *own = &file->status;
    const unsigned long long second = 1000000000;
    return Py_BuildValue("KLLLy#", (unsigned long long)own->st_ino, (long long)own->st_size,
                         (long long)(second * own->st_mtim.tv_sec + own->st_mtim.tv_nsec),
                         (long long)(second * own->st_ctim.tv_sec + own->st_ctim.tv_nsec),
                         file->content, (Py_ssize_t)own->st_size);
}

/* As mapping.py's `look_at`, for a tuple of encoded paths. */
static PyObject *look(PyObject *module, PyObject *args) {
    PyObject *paths, *result = NULL;
    long long limit;
    if (!PyArg_ParseTuple(args, "O!L", &PyTuple_Type, &paths, &limit)) return NULL;
    const Py_ssize_t count = PyTuple_Size(paths);
    File *files = calloc(count + 1, sizeof *files);
    if (!files) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(paths, i), (char **)&files[i].path, NULL))
            goto done;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) look_at(&files[i], limit);
    Py_END_ALLOW_THREADS
    result = PyList_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *item = describe(&files[i]);
        if (!item || PyList_SetItem(result, i, item)) Py_CLEAR(result);
    }
done:
    for (Py_ssize_t i = 0; i < count; i++) free(files[i].content);
    free(files);
    return result;
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_NOARGS, NULL},       {"watch", watch, METH_VARARGS, NULL},
    {"unwatch", unwatch, METH_O, NULL},    {"damaged", damaged, METH_O, NULL},
    {"faults", count, METH_NOARGS, NULL},  {"look", look, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot module_slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_guard", NULL, 0, methods,
                                        module_slots};

PyMODINIT_FUNC PyInit__guard(void) { return PyModuleDef_Init(&definition); }

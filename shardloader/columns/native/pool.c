/* The memory of batches in the trainer's process. Each array has a block to itself, which is used
 * again once the array's last view has died, since fresh pages cost more than the copy into them.
 *
 * Each thread has free lists of its own, and looks at the others' only when those are empty. Blocks
 * are given back without a lock, so a forked child can drop its batches whatever the parent's
 * threads were doing. They are taken under the lists' flag, which rules out the ABA problem. No
 * thread ever waits for a flag: it goes on to the next lists. */
#include "kernel.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define CAPSULE "shardloader.pool"
#define CLASSES 256
#define THREADS 32 /* further ones share lists */
#define HUGE_PAGE (2 << 20)
/* Larger blocks that may be kept bypass malloc, which would not give them back to the system. */
#define MAPPED_BYTES (256 << 10)
#define PAGE 4096

/* The data follows it. */
typedef union Block {
    struct {
        union Block *next;
        Pool *pool;
        int64_t size, mapped;
        int size_class, thread;
    };
    char line[CACHE_LINE];
} Block;

typedef struct {
    _Atomic(Block *) idle[CLASSES];
    _Atomic int taking;
} FreeLists;

struct Pool {
    FreeLists lists[THREADS];
    _Atomic int64_t idle_bytes, most_idle_bytes;
    _Atomic int64_t held; /* the bytes of all blocks, and one for the capsule */
    _Atomic int lock_refused;
    _Atomic unsigned next_to_trim;
    int lock;
};

static int this_thread(void) {
    static _Atomic unsigned count;
    static _Thread_local int number = -1;
    return number < 0 ? number = count++ % THREADS : number;
}

static void release(Pool *pool, int64_t bytes) {
    if (atomic_fetch_sub(&pool->held, bytes) == bytes) free(pool);
}

static void destroy(Block *block) {
    Pool *pool = block->pool;
    const int64_t size = block->size;
    if (block->mapped) munmap(block, block->mapped);
    else free(block);
    release(pool, size);
}

/* Huge pages are quicker to make and to fill, but need an aligned address. */
static Block *map(int64_t bytes) {
    const int64_t slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (slack) {
        const int64_t before = -(uintptr_t)start % HUGE_PAGE;
        if (before) munmap(start, before);
        start += before;
        munmap(start + bytes, slack - before);
#ifdef MADV_HUGEPAGE
        madvise(start, bytes, MADV_HUGEPAGE);
#endif
    }
    return (Block *)start;
}

static Block *create(Pool *pool, int size_class, int64_t size) {
    const int64_t page = sysconf(_SC_PAGESIZE), bytes = size + sizeof(Block);
    const int locked = pool->lock && size >= PAGE;
    const int large = size >= MAPPED_BYTES && pool->most_idle_bytes > 0;
    const int64_t mapped = locked || large ? (bytes + page - 1) / page * page : 0;
    void *memory = mapped ? map(mapped) : NULL;
    if (mapped ? !memory : posix_memalign(&memory, CACHE_LINE, bytes)) return NULL;
    if (locked && mlock(memory, mapped)) pool->lock_refused = 1;
    Block *block = memory;
    *block = (Block){.pool = pool, .size = size, .mapped = mapped, .size_class = size_class};
    pool->held += size;
    return block;
}

static Block *pop(Pool *pool, int thread, int size_class) {
    FreeLists *lists = &pool->lists[thread % THREADS];
    _Atomic(Block *) *idle = &lists->idle[size_class];
    if (!*idle || atomic_exchange(&lists->taking, 1)) return NULL;
    Block *block = *idle;
    while (block && !atomic_compare_exchange_weak(idle, &block, block->next)) {}
    atomic_store_explicit(&lists->taking, 0, memory_order_release);
    if (!block) return NULL;
    __builtin_prefetch(block->next, 1);
    pool->idle_bytes -= block->size;
    return block;
}

/* Frees idle blocks until `keep` bytes are left. Each call begins at another list. */
static void trim(Pool *pool, int64_t keep) {
    unsigned list = pool->next_to_trim;
    for (int seen = 0; seen < THREADS * CLASSES && pool->idle_bytes > most(keep, 0); seen++, list++)
        for (Block *block; pool->idle_bytes > most(keep, 0) &&
                           (block = pop(pool, list / CLASSES % THREADS, list % CLASSES));)
            destroy(block);
    pool->next_to_trim = list;
}

char *pool_take(Pool *pool, int64_t bytes) {
    if (bytes > (int64_t)1 << 60) return NULL;
    /* There are four sizes to an octave, and the next two will do: under twice what was asked. */
    const uint64_t last = most(bytes, 64) - 1;
    const int shift = 61 - __builtin_clzll(last), size_class = 4 * shift + (int)(last >> shift & 3);
    const int64_t size = (int64_t)((last >> shift) + 1) << shift;
    const int thread = this_thread();
    Block *block = NULL;
    if (pool->most_idle_bytes > 0) {
        for (int i = 0; !block && i < 3 * THREADS; i++)
            block = pop(pool, thread + i / 3, size_class + i % 3);
        if (!block) trim(pool, pool->most_idle_bytes - size); /* sizes that are no longer wanted */
    }
    if (!block && !(block = create(pool, size_class, size))) return NULL;
    block->thread = thread;
    return (char *)(block + 1);
}

void pool_give_back(char *data) {
    Block *block = (Block *)data - 1;
    Pool *pool = block->pool;
    if (atomic_fetch_add(&pool->idle_bytes, block->size) + block->size > pool->most_idle_bytes) {
        pool->idle_bytes -= block->size;
        destroy(block);
        return;
    }
    _Atomic(Block *) *idle = &pool->lists[block->thread].idle[block->size_class];
    Block *next = *idle;
    do block->next = next;
    while (!atomic_compare_exchange_weak(idle, &next, block));
}

/* The base of a delivered array. */
typedef struct {
    PyObject_HEAD char *data;
} Owner;

static PyTypeObject *owner_type;

static void owner_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    pool_give_back(((Owner *)self)->data);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* NumPy makes an array writable again only if its base has a writable buffer. */
static int owner_buffer(PyObject *self, Py_buffer *view, int flags) {
    char *data = ((Owner *)self)->data;
    return PyBuffer_FillInfo(view, self, data, ((Block *)data - 1)->size, 0, flags);
}

PyObject *pool_owner(char *data) {
    Owner *owner = PyObject_New(Owner, owner_type);
    if (owner) owner->data = data;
    else pool_give_back(data);
    return (PyObject *)owner;
}

int pool_start(void) {
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, owner_dealloc}, {Py_bf_getbuffer, owner_buffer}, {0, NULL}};
    static PyType_Spec spec = {"shardloader.BatchMemory", sizeof(Owner), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    if (!owner_type) owner_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return owner_type ? 0 : -1;
}

Pool *pool_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static void stop_keeping(Pool *pool) {
    pool->most_idle_bytes = 0;
    trim(pool, 0);
}

static void drop_pool(PyObject *capsule) {
    Pool *pool = pool_of(capsule);
    stop_keeping(pool);
    release(pool, 1);
}

PyObject *kernel_pool(PyObject *module, PyObject *args) {
    long long most_idle_bytes;
    int lock;
    if (!PyArg_ParseTuple(args, "Lp", &most_idle_bytes, &lock)) return NULL;
    Pool *pool = calloc(1, sizeof(Pool));
    if (!pool) return PyErr_NoMemory();
    pool->most_idle_bytes = most_idle_bytes;
    pool->held = 1;
    pool->lock = lock;
    PyObject *capsule = PyCapsule_New(pool, CAPSULE, drop_pool);
    if (!capsule) free(pool);
    return capsule;
}

PyObject *kernel_pool_block(PyObject *module, PyObject *args) {
    PyObject *capsule;
    long long bytes;
    Pool *pool;
    if (!PyArg_ParseTuple(args, "OL", &capsule, &bytes) || !(pool = pool_of(capsule))) return NULL;
    char *data = pool_take(pool, bytes);
    return data ? pool_owner(data) : raise_status(NO_MEMORY, bytes);
}

PyObject *kernel_pool_state(PyObject *module, PyObject *capsule) {
    Pool *pool = pool_of(capsule);
    if (!pool) return NULL;
    return Py_BuildValue("Li", (long long)most(pool->held - 1 - pool->idle_bytes, 0),
                         (int)pool->lock_refused);
}

PyObject *kernel_pool_close(PyObject *module, PyObject *capsule) {
    Pool *pool = pool_of(capsule);
    if (!pool) return NULL;
    stop_keeping(pool);
    return Py_NewRef(Py_None);
}

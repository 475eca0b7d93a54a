/* The memory of batches in the trainer's process. Each array has a block to itself, which is used
 * again once the array's last view has died, since fresh pages cost more than the copy into them.
 *
 * Blocks are given back without a lock, so a forked child can drop its batches whatever the
 * parent's threads were doing. They are taken under one, which rules out the ABA problem. */
#include "kernel.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define CAPSULE "shardloader.pool"
#define CLASSES 256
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
        int size_class;
    };
    char line[CACHE_LINE];
} Block;

struct Pool {
    _Atomic(Block *) idle[CLASSES];
    _Atomic int64_t idle_bytes, most_idle_bytes;
    _Atomic int64_t held; /* the bytes of all blocks, and one for the capsule */
    _Atomic int lock_refused;
    int lock, next_to_trim;
    pthread_mutex_t taking;
};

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

static Block *pop(Pool *pool, int size_class) {
    Block *block = pool->idle[size_class];
    while (block && !atomic_compare_exchange_weak(&pool->idle[size_class], &block, block->next)) {}
    if (!block) return NULL;
    __builtin_prefetch(block->next, 1);
    pool->idle_bytes -= block->size;
    return block;
}

/* Frees idle blocks, from each class in turn, until `keep` bytes are left. */
static void trim(Pool *pool, int64_t keep) {
    for (int empty = 0; empty < CLASSES && pool->idle_bytes > keep;) {
        Block *block = pop(pool, pool->next_to_trim = (pool->next_to_trim + 1) % CLASSES);
        empty = block ? 0 : empty + 1;
        if (block) destroy(block);
    }
}

char *pool_take(Pool *pool, int64_t bytes) {
    if (bytes > (int64_t)1 << 60) return NULL;
    /* There are four sizes to an octave, and the next two will do: under twice what was asked. */
    const uint64_t last = most(bytes, 64) - 1;
    const int shift = 61 - __builtin_clzll(last), size_class = 4 * shift + (int)(last >> shift & 3);
    const int64_t size = (int64_t)((last >> shift) + 1) << shift;
    Block *block = NULL;
    if (pool->most_idle_bytes > 0) {
        pthread_mutex_lock(&pool->taking);
        for (int larger = 0; !block && larger < 3; larger++) block = pop(pool, size_class + larger);
        if (!block) trim(pool, pool->most_idle_bytes - size); /* sizes that are no longer wanted */
        pthread_mutex_unlock(&pool->taking);
    }
    if (!block) block = create(pool, size_class, size);
    return block ? (char *)(block + 1) : NULL;
}

void pool_give_back(char *data) {
    Block *block = (Block *)data - 1;
    Pool *pool = block->pool;
    if (atomic_fetch_add(&pool->idle_bytes, block->size) + block->size > pool->most_idle_bytes) {
        pool->idle_bytes -= block->size;
        destroy(block);
        return;
    }
    _Atomic(Block *) *idle = &pool->idle[block->size_class];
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

/* In a fork the lock may belong to a thread that is gone, so it is never waited for here. */
static void stop_keeping(Pool *pool) {
    pool->most_idle_bytes = 0;
    if (pthread_mutex_trylock(&pool->taking)) return;
    trim(pool, 0);
    pthread_mutex_unlock(&pool->taking);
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
    pthread_mutex_init(&pool->taking, NULL);
    pool->most_idle_bytes = most_idle_bytes;
    pool->held = 1;
    pool->lock = lock;
    PyObject *capsule = PyCapsule_New(pool, CAPSULE, drop_pool);
    if (!capsule) free(pool);
    return capsule;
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
    Py_RETURN_NONE;
}

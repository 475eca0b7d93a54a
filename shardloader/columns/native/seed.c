/* Gives NumPy's Mersenne Twister a seed of two words, as `np.random.seed` does with a list. */
#include "kernel.h"

#define WORDS 624

/* The array has the state and position of a twister that has just been given the seed 19650218. */
PyObject *kernel_mix_seed(PyObject *module, PyObject *args) {
    PyArrayObject *words;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "O!K", &PyArray_Type, &words, &seed)) return NULL;
    if (!PyArray_ISCARRAY(words) || PyArray_TYPE(words) != NPY_UINT32 || PyArray_SIZE(words) < WORDS)
        return raise_status(BAD_LAYOUT, 0);
    uint32_t *state = PyArray_DATA(words), last = state[0];
    const uint32_t added[2] = {(uint32_t)seed, (uint32_t)(seed >> 32) + 1};
    /* Both passes go round the words from 1 on, and each word takes in the one before it. */
    for (int step = 0, at = 1; step < 2 * WORDS - 1; step++, at = at == WORDS - 1 ? 1 : at + 1) {
        const uint32_t folded = last ^ last >> 30;
        if (step < WORDS) last = (state[at] ^ folded * 1664525u) + added[step % 2];
        else last = (state[at] ^ folded * 1566083941u) - at;
        state[at] = last;
    }
    state[0] = 0x80000000u;
    return Py_NewRef(Py_None);
}

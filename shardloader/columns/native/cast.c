/* Casts between NumPy's real types. As in dtypes.py, a float may round to a narrower float, and
 * any other change of value is a loss. */
#include "kernel.h"

#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define F16C __attribute__((target("avx2,f16c")))
#include <immintrin.h>
#endif

static inline float from_half(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7FFF) << 13;
    union { uint32_t bits; float value; } number = {rest};
    if ((half & 0x7C00) == 0x7C00) number.bits |= 0x7F800000;
    else if (half & 0x7C00) number.bits += 112u << 23;
    else number.value = (float)(half & 0x3FF) * 0x1p-24f;
    number.bits |= sign;
    return number.value;
}

/* Rounds to the nearest, and ties to even. */
static inline uint16_t to_half(double value) {
    union { double value; uint64_t bits; } number = {fabs(value)};
    const uint16_t sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value)) return sign | 0x7E00;
    if (number.value >= 65520.0) return sign | 0x7C00;
    if (number.value < 0x1p-14) return sign | (uint16_t)nearbyint(number.value * 0x1p24);
    const uint64_t rounded = number.bits + ((1ull << 41) - 1) + (number.bits >> 42 & 1);
    return sign | (uint16_t)((rounded >> 42) - (1008ull << 10));
}

static inline float from_bfloat(uint16_t bfloat) {
    return (union { uint32_t bits; float value; }){(uint32_t)bfloat << 16}.value;
}

/* Cuts a double to a float, whose last bit is set if any was lost. Rounding that again gives what
 * rounding the double would. */
static inline float round_to_odd(double value) {
    union { float value; uint32_t bits; } number = {value};
    const int above = fabs(number.value) > fabs(value), below = fabs(number.value) < fabs(value);
    number.bits = (number.bits - above) | above | below;
    return number.value;
}

static inline uint16_t to_bfloat(float value) {
    const uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
    return (value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#define SAME(x) (x)
#define BFLOAT(x) to_bfloat(_Generic((x), double: round_to_odd(x), default: x))
#define TRUTH(x) ((uint8_t)((x) != 0))
#define IS_FLOAT(x) _Generic((x), float: 1, double: 1, default: 0)
/* Unlike `isfinite`, this lets the compiler use vectors. */
#define FINITE(x) ((x) - (x) == 0)
/* Whether the float `y` is exactly the integer `x`. At 2**63 and 2**64 the way back overflows. */
#define EXACT(x, y)                                                                                \
    ((y) < _Generic((x), int64_t: 0x1p63, default: 0x1p64) && (y) >= -0x1p63 &&                    \
     ((x) < 0 ? (int64_t)(y) == (int64_t)(x) : (uint64_t)(y) == (uint64_t)(x)))

/* Each sets `y` from `x`, and adds to `lost`. */
#define TO_INTEGER(type, low, end)                                                                 \
    const int inside = !IS_FLOAT(x) || (x >= (low) && x < (end));                                  \
    const type y = inside ? (type)x : 0;                                                           \
    lost |= !inside | (y != x) | ((y < 0) != (x < 0));
#define TO_FLOAT(type, write, read)                                                                \
    const type y = write(x);                                                                       \
    lost |= IS_FLOAT(x) ? FINITE(x) & !FINITE(read(y)) : sizeof x >= sizeof y && !EXACT(x, read(y));

#define TO_0 const uint8_t y = x != 0; lost |= x != y;
#define TO_1 TO_INTEGER(int8_t, -0x1p7, 0x1p7)
#define TO_2 TO_INTEGER(uint8_t, 0, 0x1p8)
#define TO_3 TO_INTEGER(int16_t, -0x1p15, 0x1p15)
#define TO_4 TO_INTEGER(uint16_t, 0, 0x1p16)
#define TO_5 TO_INTEGER(int32_t, -0x1p31, 0x1p31)
#define TO_6 TO_INTEGER(uint32_t, 0, 0x1p32)
#define TO_7 TO_INTEGER(int64_t, -0x1p63, 0x1p63)
#define TO_8 TO_INTEGER(uint64_t, 0, 0x1p64)
#define TO_9 TO_FLOAT(uint16_t, to_half, from_half)
#define TO_10 TO_FLOAT(float, SAME, SAME)
#define TO_11 TO_FLOAT(double, SAME, SAME)
#define TO_12 TO_FLOAT(uint16_t, BFLOAT, from_bfloat)

/* The types, in the order of layout.py's `type_number`: number, stored type, type of a value, reader. */
#define SOURCES(X)                                                                                 \
    X(0, uint8_t, uint8_t, TRUTH) X(1, int8_t, int8_t, SAME) X(2, uint8_t, uint8_t, SAME)          \
    X(3, int16_t, int16_t, SAME) X(4, uint16_t, uint16_t, SAME) X(5, int32_t, int32_t, SAME)       \
    X(6, uint32_t, uint32_t, SAME) X(7, int64_t, int64_t, SAME) X(8, uint64_t, uint64_t, SAME)     \
    X(9, uint16_t, float, from_half) X(10, float, float, SAME) X(11, double, double, SAME)     \
    X(12, uint16_t, float, from_bfloat)
#define TARGETS(X, ...)                                                                            \
    X(0, __VA_ARGS__) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)      \
    X(5, __VA_ARGS__) X(6, __VA_ARGS__) X(7, __VA_ARGS__) X(8, __VA_ARGS__) X(9, __VA_ARGS__)      \
    X(10, __VA_ARGS__) X(11, __VA_ARGS__) X(12, __VA_ARGS__)
#define TYPES 13

#define DEFINE(to, from, stored, value, read)                                                      \
    static int cast_##from##_##to(char *restrict out, const char *restrict in, int64_t count) {    \
        int lost = 0;                                                                              \
        for (int64_t i = 0; i < count; i++) {                                                      \
            stored raw;                                                                            \
            memcpy(&raw, in + i * sizeof raw, sizeof raw);                                         \
            const value x = read(raw);                                                             \
            TO_##to memcpy(out + i * sizeof y, &y, sizeof y);                                      \
        }                                                                                          \
        return lost;                                                                               \
    }
#define DEFINE_FROM(...) TARGETS(DEFINE, __VA_ARGS__)
#pragma GCC diagnostic ignored "-Wsign-compare" /* the signs are compared too */
SOURCES(DEFINE_FROM)

#define NAME(to, from, ...) cast_##from##_##to,
#define NAMES_FROM(...) {TARGETS(NAME, __VA_ARGS__)},
static const Cast casts[TYPES][TYPES] = {SOURCES(NAMES_FROM)};

#ifdef F16C
/* The processor converts eight half floats at once, which no compiler derives from the above. */
F16C static int floats_to_halves(char *out, const char *in, int64_t count) {
    __m256 lost = _mm256_setzero_ps();
    for (; count >= 8; count -= 8, in += 32, out += 16) {
        const __m256 x = _mm256_loadu_ps((const float *)in);
        const __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x);
        const __m256 large = _mm256_cmp_ps(size, _mm256_set1_ps(65520.0f), _CMP_GE_OQ);
        const __m256 finite = _mm256_cmp_ps(size, _mm256_set1_ps(INFINITY), _CMP_LT_OQ);
        lost = _mm256_or_ps(lost, _mm256_and_ps(large, finite));
        _mm_storeu_si128((__m128i *)out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    }
    const int any = _mm256_movemask_ps(lost) != 0;
    return count ? any | cast_10_9(out, in, count) : any;
}

F16C static int halves_to_floats(char *out, const char *in, int64_t count) {
    for (; count >= 8; count -= 8, in += 16, out += 32)
        _mm256_storeu_ps((float *)out, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)in)));
    return count ? cast_9_10(out, in, count) : 0;
}
#endif

Cast find_cast(int from, int to) {
#ifdef F16C
    if (__builtin_cpu_supports("avx2")) { /* every processor that has it also has F16C */
        if (from == 10 && to == 9) return floats_to_halves;
        if (from == 9 && to == 10) return halves_to_floats;
    }
#endif
    return from >= 0 && from < TYPES && to >= 0 && to < TYPES ? casts[from][to] : NULL;
}

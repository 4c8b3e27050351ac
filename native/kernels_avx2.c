#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,prfchw")
#endif

#define VECTOR_BYTES 32
typedef float f32v __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

static inline f32v widen_halves(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)from));
}

static inline void narrow_to_halves(char *to, f32v value) {
    _mm_storeu_si128((__m128i_u *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels_vector.h"

const KernelTable avx2_kernels = KERNEL_TABLE;

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,prfchw")
#endif

#define VECTOR_BYTES 64
typedef float f32v __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

static inline f32v widen_halves(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)from));
}

static inline void narrow_to_halves(char *to, f32v value) {
    _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels_vector.h"

const KernelTable avx512_kernels = KERNEL_TABLE;

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

/* What every processor of the architecture has: SSE2 on x86-64, NEON on aarch64. */
#include <string.h>

#include "half.h"

#define VECTOR_BYTES 16
typedef float f32v __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

#ifdef __aarch64__
#include <arm_neon.h>

static inline f32v widen_halves(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)from)));
}

static inline void narrow_to_halves(char *to, f32v value) {
    vst1_u8((uint8_t *)to, vreinterpret_u8_f16(vcvt_f16_f32(value)));
}
#else
static f32v widen_halves(const char *from) {
    uint16_t halves[4];
    memcpy(halves, from, sizeof halves);
    f32v value = {0};
    for (int lane = 0; lane < 4; lane++)
        value[lane] = half_to_float(halves[lane]);
    return value;
}

static void narrow_to_halves(char *to, f32v value) {
    uint16_t halves[4];
    for (int lane = 0; lane < 4; lane++)
        halves[lane] = float_to_half(value[lane]);
    memcpy(to, halves, sizeof halves);
}
#endif

#include "kernels_vector.h"

const KernelTable baseline_kernels = KERNEL_TABLE;

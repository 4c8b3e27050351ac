/* Portable conversions between float16 and float32, rounding to nearest even as the instructions do. */
#ifndef HALAY_HALF_H
#define HALAY_HALF_H

#include <stdint.h>

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static inline float half_to_float(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    FloatBits result = {.bits = magnitude << 13};
    if (magnitude >= 0x7c00)
        result.bits |= 0x7f800000;
    else
        result.value *= 0x1p112f; /* Moves the exponent's bias from 15 to 127, subnormals included. */
    result.bits |= (uint32_t)(half & 0x8000u) << 16;
    return result.value;
}

static inline uint16_t float_to_half(float value) {
    FloatBits number = {.value = value};
    uint32_t sign = number.bits >> 16 & 0x8000, magnitude = number.bits &= 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (number.value >= 65520.0f)
        return (uint16_t)(sign | 0x7c00);
    if (number.value < 0x1p-14f) {
        number.value += 0.5f; /* Floats near one half are 2^-24 apart, as subnormal halves are. */
        return (uint16_t)(sign | (number.bits & 0x7ff));
    }
    return (uint16_t)(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

#endif

/* The vector kernels, written once with the compiler's vector types. Each kernels_<level>.c includes this
 * after it defines VECTOR_BYTES, f32v, widen_halves() and narrow_to_halves(), and gets KERNEL_TABLE. */

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(name, item) typedef item name __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias))
VECTOR(f64v, double);
VECTOR(i8v, int8_t);
VECTOR(i16v, int16_t);
VECTOR(i32v, int32_t);
VECTOR(i64v, int64_t);
VECTOR(u8v, uint8_t);
VECTOR(u16v, uint16_t);
VECTOR(u32v, uint32_t);
VECTOR(u64v, uint64_t);

/* A block is what fills two accumulators: two vectors of most types, one vector of a 16-bit float. */
#define LOAD_PLAIN(vector, from, a, b) (a = ((const vector *)(from))[0], b = ((const vector *)(from))[1])
#define STORE_PLAIN(vector, to, a, b) (((vector *)(to))[0] = a, ((vector *)(to))[1] = b)
#define BLOCK_PLAIN (2 * VECTOR_BYTES)

#define LOAD_HALF(vector, from, a, b) (a = widen_halves(from), b = widen_halves((from) + VECTOR_BYTES / 2))
#define STORE_HALF(vector, to, a, b) (narrow_to_halves(to, a), narrow_to_halves((to) + VECTOR_BYTES / 2, b))
#define BLOCK_HALF VECTOR_BYTES

/* A bfloat16 is the top half of a float32, so the even and odd elements part with a shift and a mask. */
#define LOAD_BRAIN(vector, from, a, b)                                                                                 \
    (a = (f32v)(*(const u32v *)(from) << 16), b = (f32v)(*(const u32v *)(from)&0xffff0000u))
#define STORE_BRAIN(vector, to, a, b) (*(u32v *)(to) = round_to_brain(a) >> 16 | (round_to_brain(b) & 0xffff0000u))
#define BLOCK_BRAIN VECTOR_BYTES

/* Every NaN here is an input's or the processor's own, so its low half is zero and rounding keeps it. */
INLINE u32v round_to_brain(f32v value) {
    u32v bits = (u32v)value;
    return bits + 0x7fff + (bits >> 16 & 1);
}

#define SELECT(vector, mask, a, b) (vector)(((u8v)(mask) & (u8v)(a)) | (~(u8v)(mask) & (u8v)(b)))
#define COMBINE_SUM(vector, a, b) (a + b)
#define COMBINE_PRODUCT(vector, a, b) (a * b)
#define COMBINE_LEAST(vector, a, b) SELECT(vector, a < b, a, b)
#define COMBINE_MOST(vector, a, b) SELECT(vector, a > b, a, b)
/* A NaN wins, as in torch.minimum and numpy.minimum. */
#define COMBINE_MIN(vector, a, b) SELECT(vector, (a < b) | (a != a), a, b)
#define COMBINE_MAX(vector, a, b) SELECT(vector, (a > b) | (a != a), a, b)

/* The processor's own prefetching stops at every page, and doesn't ask for the right to write. */
#define AHEAD 1024

INLINE void prefetch_block(const char *start, size_t block, bool to_write) {
#pragma GCC unroll 2
    for (size_t part = 0; part < block; part += 64)
        to_write ? __builtin_prefetch(start + part, 1) : __builtin_prefetch(start + part, 0);
}

INLINE void relay_block(Relay relay, size_t at, size_t block) {
    prefetch_block(relay.from + at + AHEAD, block, false);
    prefetch_block(relay.lane + at + AHEAD, block, true);
#pragma GCC unroll 2
    for (size_t part = 0; part < block; part += VECTOR_BYTES) {
        *(u8v *)(relay.to + at + part) = *(const u8v *)(relay.lane + at + part);
        *(u8v *)(relay.lane + at + part) = *(const u8v *)(relay.from + at + part);
    }
}

#define DEFINE_KERNEL(name, vector, item, FORMAT, COMBINE)                                                             \
    INLINE void name##_blocks(Reduction job, const char *const *in, int count, char *const *copies, int copy_count) {  \
        item factor = (item)job.factor, divisor = (item)job.divisor;                                                   \
        bool multiplies = job.factor != 1, divides = job.divisor != 1;                                                 \
        for (size_t at = 0; at < job.bytes; at += BLOCK_##FORMAT) {                                                    \
            vector a, b, next_a, next_b;                                                                               \
            LOAD_##FORMAT(vector, in[0] + at, a, b);                                                                   \
            for (int index = 1; index < count; index++) {                                                              \
                if (count > 2)                                                                                         \
                    prefetch_block(in[index] + at + AHEAD / 4, BLOCK_##FORMAT, true);                                  \
                LOAD_##FORMAT(vector, in[index] + at, next_a, next_b);                                                 \
                a = COMBINE(vector, a, next_a);                                                                        \
                b = COMBINE(vector, b, next_b);                                                                        \
            }                                                                                                          \
            if (IS_FLOAT(item) && multiplies)                                                                          \
                a *= factor, b *= factor;                                                                              \
            if (IS_FLOAT(item) && divides)                                                                             \
                a /= divisor, b /= divisor;                                                                            \
            STORE_##FORMAT(vector, job.out + at, a, b);                                                                \
            for (int index = 0; index < copy_count; index++)                                                           \
                STORE_##FORMAT(vector, copies[index] + at, a, b);                                                      \
            if (job.relay.lane) {                                                                                      \
                prefetch_block(job.out + at + AHEAD, BLOCK_##FORMAT, true);                                            \
                relay_block(job.relay, at, BLOCK_##FORMAT);                                                            \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    static void name##_whole(const Reduction *job) {                                                                   \
        if (job->count == 2 && job->copy_count == 1) /* Keeps the pointers in registers. */                            \
            name##_blocks(*job, (const char *[]){job->in[0], job->in[1]}, 2, (char *[]){job->copies[0]}, 1);           \
        else                                                                                                           \
            name##_blocks(*job, job->in, job->count, job->copies, job->copy_count);                                    \
    }                                                                                                                  \
    static void name(const Reduction *job) {                                                                           \
        run_in_blocks(job, name##_whole, BLOCK_##FORMAT);                                                              \
    }

#define IS_FLOAT(item) ((item)0.5 != 0)

/* The last, partial block goes through the same instructions as the rest, from padded copies. */
static void run_in_blocks(const Reduction *job, Kernel whole_blocks, size_t block) {
    size_t tail = job->bytes & (block - 1);
    Reduction part = *job;
    part.bytes -= tail;
    if (part.bytes)
        whole_blocks(&part);
    if (!tail)
        return;
    size_t at = part.bytes;
    char padded[job->count][BLOCK_PLAIN];
    const char *in[job->count];
    for (int index = 0; index < job->count; index++) {
        memset(padded[index], 0, BLOCK_PLAIN);
        in[index] = memcpy(padded[index], job->in[index] + at, tail);
    }
    whole_blocks(&(Reduction){.out = padded[0],
                              .in = in,
                              .count = job->count,
                              .bytes = block,
                              .factor = job->factor,
                              .divisor = job->divisor});
    memcpy(job->out + at, padded[0], tail);
    kernels_pass_on(job, at);
}

static void copy_vectors(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    for (; at + BLOCK_PLAIN <= bytes; at += BLOCK_PLAIN) {
        u8v a, b;
        if (at + AHEAD < bytes) {
            prefetch_block(from + at + AHEAD, BLOCK_PLAIN, false);
            prefetch_block(to + at + AHEAD, BLOCK_PLAIN, true);
        }
        LOAD_PLAIN(u8v, from + at, a, b);
        STORE_PLAIN(u8v, to + at, a, b);
        __asm__ volatile("" ::: "memory"); /* Or the compiler turns the loop back into memcpy. */
    }
    memcpy(to + at, from + at, bytes - at);
}

#define DEFINE_FLOAT(name, vector, item, FORMAT)                                                                       \
    DEFINE_KERNEL(name##_sum, vector, item, FORMAT, COMBINE_SUM)                                                       \
    DEFINE_KERNEL(name##_product, vector, item, FORMAT, COMBINE_PRODUCT)                                               \
    DEFINE_KERNEL(name##_min, vector, item, FORMAT, COMBINE_MIN)                                                       \
    DEFINE_KERNEL(name##_max, vector, item, FORMAT, COMBINE_MAX)

/* Sums and products wrap around, so signed types share the unsigned kernels. */
#define DEFINE_INTEGERS(bits)                                                                                          \
    DEFINE_KERNEL(u##bits##_sum, u##bits##v, uint##bits##_t, PLAIN, COMBINE_SUM)                                       \
    DEFINE_KERNEL(u##bits##_product, u##bits##v, uint##bits##_t, PLAIN, COMBINE_PRODUCT)                               \
    DEFINE_KERNEL(u##bits##_min, u##bits##v, uint##bits##_t, PLAIN, COMBINE_LEAST)                                     \
    DEFINE_KERNEL(u##bits##_max, u##bits##v, uint##bits##_t, PLAIN, COMBINE_MOST)                                      \
    DEFINE_KERNEL(i##bits##_min, i##bits##v, int##bits##_t, PLAIN, COMBINE_LEAST)                                      \
    DEFINE_KERNEL(i##bits##_max, i##bits##v, int##bits##_t, PLAIN, COMBINE_MOST)

DEFINE_FLOAT(f16, f32v, float, HALF)
DEFINE_FLOAT(bf16, f32v, float, BRAIN)
DEFINE_FLOAT(f32, f32v, float, PLAIN)
DEFINE_FLOAT(f64, f64v, double, PLAIN)
DEFINE_INTEGERS(8)
DEFINE_INTEGERS(16)
DEFINE_INTEGERS(32)
DEFINE_INTEGERS(64)

#define ROW(arithmetic, ordered)                                                                                       \
    {                                                                                                                  \
        [OP_SUM] = arithmetic##_sum, [OP_PRODUCT] = arithmetic##_product, [OP_MIN] = ordered##_min,                    \
        [OP_MAX] = ordered##_max                                                                                       \
    }

// clang-format off
#define KERNEL_TABLE {{ \
    [TYPE_FLOAT16] = ROW(f16, f16), [TYPE_BFLOAT16] = ROW(bf16, bf16), [TYPE_FLOAT32] = ROW(f32, f32), \
    [TYPE_FLOAT64] = ROW(f64, f64), [TYPE_INT8] = ROW(u8, i8), [TYPE_INT16] = ROW(u16, i16), \
    [TYPE_INT32] = ROW(u32, i32), [TYPE_INT64] = ROW(u64, i64), [TYPE_UINT8] = ROW(u8, u8), \
    [TYPE_UINT16] = ROW(u16, u16), [TYPE_UINT32] = ROW(u32, u32), [TYPE_UINT64] = ROW(u64, u64), \
}, copy_vectors}
// clang-format on

/* Chooses a kernel, and holds the rare ones that are not worth vector code. */
#include "kernels.h"

#include <string.h>

#include "half.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#define BASELINE "sse2"
#elif defined(__aarch64__)
#define BASELINE "neon"
#else
#define BASELINE "generic"
#endif

static const KernelTable *vector_kernels = &baseline_kernels;
static const char *vector_level = BASELINE;

bool kernels_select(const char *name) {
    const struct {
        const char *name;
        const KernelTable *kernels;
        bool is_supported;
    } levels[] = {
#ifdef __x86_64__
        {"avx512", &avx512_kernels, __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")},
        {"avx2", &avx2_kernels, __builtin_cpu_supports("avx2")}, /* Every such processor has F16C. */
#endif
        {BASELINE, &baseline_kernels, true},
    };
    for (size_t index = 0; index < sizeof levels / sizeof *levels; index++) {
        if (levels[index].is_supported && (!name || !strcmp(name, levels[index].name))) {
            vector_kernels = levels[index].kernels;
            vector_level = levels[index].name;
            return true;
        }
    }
    return false;
}

const char *kernels_selected(void) {
    return vector_level;
}

void kernels_copy(char *to, const char *from, size_t bytes) {
    vector_kernels->copy(to, from, bytes);
}

void kernels_pass_on(const Reduction *job, size_t at) {
    for (int index = 0; index < job->copy_count; index++)
        kernels_copy(job->copies[index] + at, job->out + at, job->bytes - at);
    if (job->relay.lane) {
        kernels_copy(job->relay.to + at, job->relay.lane + at, job->bytes - at);
        kernels_copy(job->relay.lane + at, job->relay.from + at, job->bytes - at);
    }
}

/* A sum in a wider type, so that an average of large integers is right. It rounds toward zero. */
#define DEFINE_SCALED_SUM(name, item, wide, least, most)                                                               \
    static void name(const Reduction *job) {                                                                           \
        for (size_t at = 0; at < job->bytes; at += sizeof(item)) {                                                     \
            item value;                                                                                                \
            wide sum = 0;                                                                                              \
            for (int index = 0; index < job->count; index++) {                                                         \
                memcpy(&value, job->in[index] + at, sizeof value);                                                     \
                sum += value;                                                                                          \
            }                                                                                                          \
            if (job->factor == 1) {                                                                                    \
                value = (item)(sum / job->divisor);                                                                    \
            } else {                                                                                                   \
                double scaled = (double)sum * job->factor / job->divisor;                                              \
                value = scaled >= (double)most ? most : scaled > (double)least ? (item)scaled : least;                 \
            }                                                                                                          \
            memcpy(job->out + at, &value, sizeof value);                                                               \
        }                                                                                                              \
    }

DEFINE_SCALED_SUM(i8_scaled, int8_t, int32_t, INT8_MIN, INT8_MAX)
DEFINE_SCALED_SUM(i16_scaled, int16_t, int32_t, INT16_MIN, INT16_MAX)
DEFINE_SCALED_SUM(i32_scaled, int32_t, int64_t, INT32_MIN, INT32_MAX)
DEFINE_SCALED_SUM(i64_scaled, int64_t, __int128, INT64_MIN, INT64_MAX)
DEFINE_SCALED_SUM(u8_scaled, uint8_t, int32_t, 0, UINT8_MAX)
DEFINE_SCALED_SUM(u16_scaled, uint16_t, int32_t, 0, UINT16_MAX)
DEFINE_SCALED_SUM(u32_scaled, uint32_t, int64_t, 0, UINT32_MAX)
DEFINE_SCALED_SUM(u64_scaled, uint64_t, __int128, 0, UINT64_MAX)

static const Kernel scaled_sums[TYPE_BOOL] = {
    [TYPE_INT8] = i8_scaled,  [TYPE_INT16] = i16_scaled,  [TYPE_INT32] = i32_scaled,  [TYPE_INT64] = i64_scaled,
    [TYPE_UINT8] = u8_scaled, [TYPE_UINT16] = u16_scaled, [TYPE_UINT32] = u32_scaled, [TYPE_UINT64] = u64_scaled,
};

#define DEFINE_COMPLEX_PRODUCT(name, part, real, widen, narrow)                                                        \
    static void name(const Reduction *job) {                                                                           \
        part value[2];                                                                                                 \
        for (size_t at = 0; at < job->bytes; at += sizeof value) {                                                     \
            memcpy(value, job->in[0] + at, sizeof value);                                                              \
            real re = widen(value[0]), im = widen(value[1]);                                                           \
            for (int index = 1; index < job->count; index++) {                                                         \
                memcpy(value, job->in[index] + at, sizeof value);                                                      \
                real next_re = widen(value[0]), next_im = widen(value[1]), old_re = re;                                \
                re = old_re * next_re - im * next_im;                                                                  \
                im = old_re * next_im + im * next_re;                                                                  \
            }                                                                                                          \
            value[0] = narrow(re * (real)job->factor);                                                                 \
            value[1] = narrow(im * (real)job->factor);                                                                 \
            memcpy(job->out + at, value, sizeof value);                                                                \
        }                                                                                                              \
    }

DEFINE_COMPLEX_PRODUCT(complex32_product, uint16_t, float, half_to_float, float_to_half)
DEFINE_COMPLEX_PRODUCT(complex64_product, float, float, (float), (float))
DEFINE_COMPLEX_PRODUCT(complex128_product, double, double, (double), (double))

/* The same for every type. */
static inline __attribute__((always_inline)) void reduce_bits_at(Op op, const Reduction *job, size_t at, size_t bytes) {
    typedef uint8_t bits __attribute__((vector_size(16)));
    bits result = {0}, value = {0};
    memcpy(&result, job->in[0] + at, bytes);
    for (int index = 1; index < job->count; index++) {
        memcpy(&value, job->in[index] + at, bytes);
        result = op == OP_AND ? result & value : op == OP_OR ? result | value : result ^ value;
    }
    memcpy(job->out + at, &result, bytes);
}

static void reduce_bits(Op op, const Reduction *job) {
    size_t at = 0;
    for (; at + 16 <= job->bytes; at += 16)
        reduce_bits_at(op, job, at, 16);
    reduce_bits_at(op, job, at, job->bytes - at);
    kernels_pass_on(job, 0);
}

bool kernels_support(Type type, Op op) {
    if (type >= TYPE_COUNT || op >= OP_COUNT || op == OP_ADASUM)
        return false;
    if (op >= OP_AND)
        return type >= TYPE_INT8 && type <= TYPE_BOOL;
    return type == TYPE_BOOL ? op != OP_AVERAGE : type < TYPE_BOOL || (op != OP_MIN && op != OP_MAX);
}

static void reduce_integers(Type type, Op op, Reduction job) {
    if (job.factor == 1 && job.divisor == 1) {
        vector_kernels->reduce[type][op](&job);
        return;
    }
    const char *result = job.out;
    if (op != OP_SUM) {
        vector_kernels->reduce[type][op](
            &(Reduction){.out = job.out, .in = job.in, .count = job.count, .bytes = job.bytes});
        job.in = &result, job.count = 1;
    }
    scaled_sums[type](&job);
    kernels_pass_on(&job, 0);
}

void kernels_reduce(Type type, Op op, Reduction job) {
    static const Kernel complex_products[] = {complex32_product, complex64_product, complex128_product};
    static const Type complex_parts[] = {TYPE_FLOAT16, TYPE_FLOAT32, TYPE_FLOAT64};
    if (op == OP_AVERAGE)
        op = OP_SUM;
    if (op >= OP_AND) {
        reduce_bits(op, &job);
    } else if (type > TYPE_BOOL && op == OP_PRODUCT) {
        complex_products[type - TYPE_COMPLEX32](&job);
        kernels_pass_on(&job, 0);
    } else if (type == TYPE_BOOL) {
        reduce_integers(TYPE_UINT8, op == OP_SUM || op == OP_MAX ? OP_MAX : OP_MIN, job);
    } else if (type >= TYPE_INT8 && type < TYPE_BOOL) {
        reduce_integers(type, op, job);
    } else {
        if ((job.divisor & (job.divisor - 1)) == 0) /* Exact, and cheaper than a division. */
            job.factor /= job.divisor, job.divisor = 1;
        vector_kernels->reduce[type > TYPE_BOOL ? complex_parts[type - TYPE_COMPLEX32] : type][op](&job);
    }
}

void kernels_fill_identity(Type type, Op op, char *out, size_t bytes) {
    /* As little-endian bits. A complex one is a real one followed by zeros. */
    static const struct {
        size_t itemsize;
        uint64_t one, most, least;
    } values[TYPE_COUNT] = {
        [TYPE_FLOAT16] = {2, 0x3c00, 0x7c00, 0xfc00},
        [TYPE_BFLOAT16] = {2, 0x3f80, 0x7f80, 0xff80},
        [TYPE_FLOAT32] = {4, 0x3f800000, 0x7f800000, 0xff800000},
        [TYPE_FLOAT64] = {8, 0x3ffull << 52, 0x7ffull << 52, 0xfffull << 52},
        [TYPE_INT8] = {1, 1, INT8_MAX, 1ull << 7},
        [TYPE_INT16] = {2, 1, INT16_MAX, 1ull << 15},
        [TYPE_INT32] = {4, 1, INT32_MAX, 1ull << 31},
        [TYPE_INT64] = {8, 1, INT64_MAX, 1ull << 63},
        [TYPE_UINT8] = {1, 1, UINT8_MAX, 0},
        [TYPE_UINT16] = {2, 1, UINT16_MAX, 0},
        [TYPE_UINT32] = {4, 1, UINT32_MAX, 0},
        [TYPE_UINT64] = {8, 1, UINT64_MAX, 0},
        [TYPE_BOOL] = {1, 1, 1, 0},
        [TYPE_COMPLEX32] = {4, 0x3c00, 0, 0},
        [TYPE_COMPLEX64] = {8, 0x3f800000, 0, 0},
        [TYPE_COMPLEX128] = {16, 0x3ffull << 52, 0, 0},
    };
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Halay needs a little-endian processor");
    if (op == OP_SUM || op == OP_AVERAGE || op >= OP_AND) {
        memset(out, op == OP_AND ? 0xff : 0, bytes);
        return;
    }
    uint64_t item[2] = {op == OP_PRODUCT ? values[type].one : op == OP_MIN ? values[type].most : values[type].least};
    for (size_t at = 0; at < bytes; at += values[type].itemsize)
        memcpy(out + at, item, values[type].itemsize);
}

#if defined(__x86_64__)
#define DEFAULT_MODE 0x1f80
#define STATUS_FLAGS 0x3f
#define read_mode() _mm_getcsr()
#define write_mode(mode) _mm_setcsr((unsigned)(mode))
#elif defined(__aarch64__)
#define DEFAULT_MODE 0
#define STATUS_FLAGS 0
static uint64_t read_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
#define write_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)))
#else
#define DEFAULT_MODE 0
#define STATUS_FLAGS 0
#define read_mode() 0
#define write_mode(mode) (void)(mode)
#endif

uint64_t float_mode_reset(void) {
    uint64_t mode = read_mode() & ~(uint64_t)STATUS_FLAGS;
    if (mode != DEFAULT_MODE)
        write_mode(DEFAULT_MODE);
    return mode;
}

void float_mode_restore(uint64_t mode) {
    if (mode != DEFAULT_MODE)
        write_mode(mode);
}

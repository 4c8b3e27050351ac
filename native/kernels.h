/* Element-wise reduction of several buffers, in the order given. */
#ifndef HALAY_KERNELS_H
#define HALAY_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* halay/_request.py lists the same types and operations in the same order. */
typedef enum {
    TYPE_FLOAT16,
    TYPE_BFLOAT16,
    TYPE_FLOAT32,
    TYPE_FLOAT64,
    TYPE_INT8,
    TYPE_INT16,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_UINT8,
    TYPE_UINT16,
    TYPE_UINT32,
    TYPE_UINT64,
    TYPE_BOOL,
    TYPE_COMPLEX32,
    TYPE_COMPLEX64,
    TYPE_COMPLEX128,
    TYPE_COUNT,
} Type;

typedef enum { OP_AVERAGE, OP_SUM, OP_ADASUM, OP_MIN, OP_MAX, OP_PRODUCT, OP_AND, OP_OR, OP_XOR, OP_COUNT } Op;

/* Empties `lane` into `to` and refills it from `from`. */
typedef struct {
    char *lane, *to;
    const char *from;
} Relay;

/* out = (in[0] op in[1] op ...) * factor / divisor. `out` may be one of the inputs. */
typedef struct {
    char *out;
    const char *const *in;
    int count;
    size_t bytes;
    double factor;
    int divisor;
    /* More places for the result. They too may be inputs. */
    char *const *copies;
    int copy_count;
    /* Optional, and of the same length. Doing it in the same loop keeps more memory requests in flight. */
    Relay relay;
} Reduction;

typedef void (*Kernel)(const Reduction *);

/* One table for each vector level. Only the floating-point kernels apply the factor and the divisor. */
typedef struct {
    Kernel reduce[TYPE_BOOL][OP_COUNT];
    void (*copy)(char *to, const char *from, size_t bytes);
} KernelTable;
extern const KernelTable baseline_kernels, avx2_kernels, avx512_kernels;

/* For kernels: makes the copies and the relay from byte `at` on, once `out` holds the result. */
void kernels_pass_on(const Reduction *job, size_t at);

/* Chooses the named level, or the best for NULL. False if this processor or build lacks it. */
bool kernels_select(const char *name);
const char *kernels_selected(void);

bool kernels_support(Type type, Op op);
/* OP_AVERAGE is a sum: the caller sets the divisor. */
void kernels_reduce(Type type, Op op, Reduction reduction);
/* As memcpy, whose string instructions are slow on lines that another core holds. */
void kernels_copy(char *to, const char *from, size_t bytes);
/* Fills a buffer with the value that leaves `op`'s result unchanged. */
void kernels_fill_identity(Type type, Op op, char *out, size_t bytes);

/* Ranks that flush subnormals or round otherwise would get other bits than their peers. These two bracket
 * all arithmetic with the default mode. */
uint64_t float_mode_reset(void);
void float_mode_restore(uint64_t mode);

#endif

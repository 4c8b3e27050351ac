/* Prints, for each vector level that this processor runs, a checksum of every kernel's results on fixed inputs.
 * The inputs are random bits, unaligned and of every length up to a few blocks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static const size_t itemsizes[TYPE_COUNT] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1, 4, 8, 16};
static uint64_t state, checksum;

static uint8_t random_byte(void) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint8_t)(state >> 56);
}

/* Which NaN comes out of two is the processor's choice, so all count as one. */
static void add_to_checksum(Type type, const char *data, size_t bytes) {
    static const uint64_t infinities[] = {0x7c00, 0x7f80, 0x7f800000, 0x7ffull << 52};
    Type part = type == TYPE_COMPLEX32  ? TYPE_FLOAT16
                : type > TYPE_COMPLEX32 ? type - TYPE_COMPLEX64 + TYPE_FLOAT32
                                        : type;
    for (size_t at = 0; at < bytes; at += itemsizes[part]) {
        uint64_t bits = 0;
        memcpy(&bits, data + at, itemsizes[part]);
        if (part <= TYPE_FLOAT64 && (bits & ~(1ull << (8 * itemsizes[part] - 1))) > infinities[part])
            bits = UINT64_MAX;
        checksum = (checksum ^ bits) * 0x100000001b3;
        checksum ^= checksum >> 29;
    }
}

static void try_kernel(Type type, Op op, int count, size_t bytes, double factor) {
    char *buffers[7];
    const char *in[3];
    for (int index = 0; index < 7; index++) {
        buffers[index] = (char *)malloc(bytes + 1) + 1;
        for (size_t at = 0; at < bytes; at++)
            buffers[index][at] = (char)(random_byte() & (type == TYPE_BOOL ? 1 : 255));
    }
    memcpy(in, buffers + 2, sizeof in);
    Relay relay = {buffers[5], buffers[6], buffers[2]};
    kernels_reduce(
        type, op,
        (Reduction){buffers[0], in, count, bytes, factor, op == OP_AVERAGE ? count : 1, buffers + 1, 1, relay});
    if (memcmp(buffers[0], buffers[1], bytes) || memcmp(relay.lane, relay.from, bytes))
        exit(1);
    add_to_checksum(type, buffers[0], bytes);
    add_to_checksum(TYPE_UINT8, relay.to, bytes);
    kernels_fill_identity(type, op, buffers[0], bytes);
    add_to_checksum(type, buffers[0], bytes);
    for (int index = 0; index < 7; index++)
        free(buffers[index] - 1);
}

int main(void) {
    const char *levels[] = {"sse2", "avx2", "avx512", "neon"};
    for (int level = 0; level < 4; level++) {
        if (!kernels_select(levels[level]))
            continue;
        state = checksum = 1;
        for (Type type = 0; type < TYPE_COUNT; type++)
            for (Op op = 0; op < OP_COUNT; op++)
                for (size_t bytes = 0; kernels_support(type, op) && bytes <= 400; bytes += itemsizes[type])
                    for (int count = 1; count <= 3; count++) {
                        try_kernel(type, op, count, bytes, 1);
                        try_kernel(type, op, count, bytes, type == TYPE_BOOL ? 1 : -0.37);
                    }
        printf("%s %016llx\n", levels[level], (unsigned long long)checksum);
    }
}

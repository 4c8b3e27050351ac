/* A list of tensors seen as one stream of bytes, so that many small ones share a step without a fusion
 * buffer. */
#ifndef HALAY_STREAM_H
#define HALAY_STREAM_H

#include "collectives.h"

/* The widest element. Tensors start at multiples of it, so a cut at a cache line never splits an element. */
#define STREAM_ALIGNMENT 16

typedef struct {
    const Tensor *tensors;
    size_t count, bytes;
} Stream;

/* What one tensor has inside a window of the stream. */
typedef struct {
    const Tensor *tensor;
    size_t offset;   /* In the tensor. */
    size_t position; /* In the window. */
    size_t bytes;
} Piece;

static inline Stream stream_lay_out(Tensor *tensors, size_t count) {
    size_t bytes = 0;
    for (size_t index = 0; index < count; index++) {
        tensors[index].start = bytes;
        bytes += (tensors[index].layout.bytes + STREAM_ALIGNMENT - 1) / STREAM_ALIGNMENT * STREAM_ALIGNMENT;
    }
    return (Stream){tensors, count, bytes};
}

/* The first piece that `tensor` or a later one has in the window; its `tensor` is NULL if there is none. */
static inline Piece stream_piece_from(Stream stream, const Tensor *tensor, size_t begin, size_t width) {
    for (; tensor < stream.tensors + stream.count && tensor->start < begin + width; tensor++) {
        size_t first = tensor->start > begin ? tensor->start : begin;
        size_t offset = first - tensor->start, bytes = window(tensor->layout.bytes, offset, begin + width - first);
        if (bytes)
            return (Piece){tensor, offset, first - begin, bytes};
    }
    return (Piece){0};
}

static inline Piece stream_first_piece(Stream stream, size_t begin, size_t width) {
    size_t low = 0, high = stream.count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(stream.tensors[middle].start <= begin ? &low : &high) = middle;
    }
    return stream_piece_from(stream, stream.tensors + low, begin, width);
}

#define FOR_EACH_PIECE(piece, stream, begin, width)                                                                    \
    for (Piece piece = stream_first_piece(stream, begin, width); piece.tensor;                                         \
         piece = stream_piece_from(stream, piece.tensor + 1, begin, width))

/* Copies a window of results to the targets. */
static inline void stream_unpack(Stream stream, size_t begin, size_t width, const char *from) {
    FOR_EACH_PIECE(piece, stream, begin, width) {
        if (piece.tensor->target.base)
            view_write(piece.tensor->target, piece.offset, piece.bytes, from + piece.position);
    }
}

#endif

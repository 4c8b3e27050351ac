#include "view.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))

Strides *strides_new(size_t itemsize, const Axis *axes, int count) {
    Strides *strides = malloc(sizeof *strides + ((size_t)count + 1) * sizeof(Axis));
    if (!strides)
        return NULL;
    strides->run = itemsize;
    strides->skipped = 0;
    int kept = 0;
    for (int index = count - 1; index >= 0; index--) {
        Axis axis = axes[index], *inner = kept ? &strides->axes[kept - 1] : NULL;
        if (axis.length == 1)
            continue;
        if (!inner && axis.stride == (int64_t)strides->run)
            strides->run *= (size_t)axis.length;
        else if (inner && axis.stride == inner->stride * inner->length)
            inner->length *= axis.length;
        else
            strides->axes[kept++] = axis;
    }
    if (!kept)
        strides->axes[kept++] = (Axis){1, 0};
    strides->count = kept;
    return strides;
}

INLINE void move_runs(char *tensor, int64_t stride, char *flat, size_t run, size_t count, bool writing) {
    for (size_t index = 0; index < count; index++) {
        char *item = tensor + (int64_t)index * stride;
        memcpy(writing ? item : flat + index * run, writing ? flat + index * run : item, run);
    }
}

INLINE void move_joined(View view, size_t offset, size_t bytes, char *flat, bool writing) {
    for (const Axis *buffer = view.strides->axes; bytes; buffer++) {
        size_t size = (size_t)buffer->length;
        if (offset >= size) {
            offset -= size;
            continue;
        }
        size_t moved = size - offset < bytes ? size - offset : bytes;
        char *tensor = view.base + buffer->stride + offset;
        kernels_copy(writing ? tensor : flat, writing ? flat : tensor, moved);
        flat += moved, bytes -= moved, offset = 0;
    }
}

INLINE void move_strided(View view, size_t offset, size_t bytes, char *flat, bool writing) {
    const Strides *strides = view.strides;
    const Axis *axes = strides->axes;
    offset += strides->skipped;
    if (!strides->run) {
        move_joined(view, offset, bytes, flat, writing);
        return;
    }
    size_t run = strides->run, skip = offset % run, number = offset / run;
    int64_t index[MAX_AXES], position = 0;
    for (int axis = 0; axis < strides->count; axis++) {
        index[axis] = (int64_t)(number % (size_t)axes[axis].length);
        number /= (size_t)axes[axis].length;
        position += index[axis] * axes[axis].stride;
    }
    while (bytes) {
        char *tensor = view.base + position;
        size_t runs = 1, moved;
        if (skip || bytes < run) {
            moved = run - skip < bytes ? run - skip : bytes;
            move_runs(tensor + skip, 0, flat, moved, 1, writing);
            skip = 0;
        } else {
            runs = (size_t)(axes[0].length - index[0]);
            if (runs * run > bytes)
                runs = bytes / run;
            moved = runs * run;
            /* A constant size turns each memcpy into one load and one store. */
            switch (run) {
            case 1: move_runs(tensor, axes[0].stride, flat, 1, runs, writing); break;
            case 2: move_runs(tensor, axes[0].stride, flat, 2, runs, writing); break;
            case 4: move_runs(tensor, axes[0].stride, flat, 4, runs, writing); break;
            case 8: move_runs(tensor, axes[0].stride, flat, 8, runs, writing); break;
            default: move_runs(tensor, axes[0].stride, flat, run, runs, writing);
            }
        }
        flat += moved;
        bytes -= moved;
        index[0] += (int64_t)runs;
        position += (int64_t)runs * axes[0].stride;
        for (int axis = 0; axis + 1 < strides->count && index[axis] == axes[axis].length; axis++) {
            position += axes[axis + 1].stride - index[axis] * axes[axis].stride;
            index[axis] = 0;
            index[axis + 1]++;
        }
    }
}

void view_read(View view, size_t offset, size_t bytes, char *to) {
    if (bytes && view.strides)
        move_strided(view, offset, bytes, to, false);
    else if (bytes)
        kernels_copy(to, view.base + offset, bytes);
}

void view_write(View view, size_t offset, size_t bytes, const char *from) {
    if (bytes && view.strides)
        move_strided(view, offset, bytes, (char *)from, true);
    else if (bytes)
        kernels_copy(view.base + offset, from, bytes);
}

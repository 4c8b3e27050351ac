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

char *view_span(View view, size_t offset, size_t *bytes) {
    if (!view.base || (view.strides && view.strides->run))
        return NULL;
    if (!view.strides)
        return view.base + offset;
    const Axis *buffers = view.strides->axes;
    offset += view.strides->skipped;
    int low = 0, high = view.strides->count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if ((size_t)buffers[middle].length > offset)
            high = middle;
        else
            low = middle + 1;
    }
    if (*bytes > (size_t)buffers[low].length - offset)
        *bytes = (size_t)buffers[low].length - offset;
    return view.base + buffers[low].stride + (offset - (low ? (size_t)buffers[low - 1].length : 0));
}

INLINE void move_joined(View view, size_t offset, size_t bytes, char *flat, bool writing) {
    for (size_t moved; (moved = bytes); flat += moved, offset += moved, bytes -= moved) {
        char *tensor = view_span(view, offset, &moved);
        kernels_copy(writing ? tensor : flat, writing ? flat : tensor, moved);
    }
}

INLINE void move_strided(View view, size_t offset, size_t bytes, char *flat, bool writing) {
    const Strides *strides = view.strides;
    const Axis *axes = strides->axes;
    if (!strides->run) {
        move_joined(view, offset, bytes, flat, writing);
        return;
    }
    offset += strides->skipped;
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

void view_copy(View to, size_t to_offset, View from, size_t from_offset, size_t bytes, char *scratch) {
    for (size_t moved; (moved = bytes); to_offset += moved, from_offset += moved, bytes -= moved) {
        char *target = view_span(to, to_offset, &moved), *source = view_span(from, from_offset, &moved);
        if (target && source) {
            if (target != source)
                memmove(target, source, moved);
        } else {
            view_read(from, from_offset, moved, scratch);
            view_write(to, to_offset, moved, scratch);
        }
    }
}

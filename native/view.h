/* A tensor's memory, addressed as if its elements lay end to end in index order. */
#ifndef HALAY_VIEW_H
#define HALAY_VIEW_H

#include <stddef.h>
#include <stdint.h>

/* Enough for NumPy's 64 dimensions. */
#define MAX_AXES 64

typedef struct {
    int64_t length, stride;
} Axis;

/* Runs of `run` adjacent bytes, placed by `axes`: innermost first, strides in bytes. If `run` is 0 the view joins
 * several buffers, and each "axis" is where one ends in the view, and its distance from the base. */
typedef struct {
    size_t run;
    size_t skipped; /* The view begins this many bytes into the tensor. */
    int count;
    Axis axes[];
} Strides;

typedef struct {
    char *base;       /* NULL where this member has no such tensor. */
    Strides *strides; /* NULL where the tensor is contiguous. */
} View;

/* From axes given outermost first. Merges what it can. Returns NULL without memory; free() releases it. */
Strides *strides_new(size_t itemsize, const Axis *axes, int count);

/* Where the byte at `offset` lies, with `*bytes` cut to those that are adjacent to it. NULL for a strided view. */
char *view_span(View view, size_t offset, size_t *bytes);

void view_read(View view, size_t offset, size_t bytes, char *to);
void view_write(View view, size_t offset, size_t bytes, const char *from);
/* `scratch` holds `bytes`. What is already in its place is left alone. */
void view_copy(View to, size_t to_offset, View from, size_t from_offset, size_t bytes, char *scratch);

#endif

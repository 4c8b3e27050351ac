/* Finds a plain tensor's memory and shape, in a fraction of the time that its Python attributes would take. */
#ifndef HALAY_GLANCE_H
#define HALAY_GLANCE_H

#include <Python.h>

#include <stdbool.h>
#include <stdint.h>

#define GLANCE_AXES 8

typedef struct {
    int64_t count;
    int64_t lengths[GLANCE_AXES];
} Shape;

/* Where the elements lie, or NULL unless they are contiguous in host memory. An exception may then be set.
 * `readers` is as `Adapter.readers` in halay/_api/adapter.py. */
char *glance(PyObject *readers, PyObject *tensor, bool writable, Shape *shape);

#endif

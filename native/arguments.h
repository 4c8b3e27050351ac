/* Python objects to the core's plain data. Each function returns false with an exception set. */
#ifndef HALAY_ARGUMENTS_H
#define HALAY_ARGUMENTS_H

#include <Python.h>

#include "collectives.h"

/* Tensors from packed layouts and two sequences of addresses. The first few need no allocation. */
typedef struct {
    Tensor *items;
    size_t count;
    Tensor few[4];
} Tensors;

bool parse_tensors(PyObject *layouts, PyObject *sources, PyObject *targets, Tensors *tensors);
void release_tensors(Tensors *tensors);

/* An address is None, a pointer, (pointer, itemsize, shape, strides in bytes), a list of (pointer, bytes) to join,
 * or (one of the last two, bytes to skip). free() the strides. */
bool parse_view(PyObject *address, View *view);
/* A label is a call's number or its name. */
bool parse_ticket(PyObject *digest, PyObject *label, Ticket *ticket);
bool parse_sizes(PyObject *sequence, int count, size_t *sizes);
bool takes(Py_ssize_t given, Py_ssize_t expected);

/* The row of a method table for method_<name>(). */
#define ENTRY(name, convention) {#name, (PyCFunction)(void (*)(void))method_##name, convention, NULL}

#endif

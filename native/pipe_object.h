/* Pipes for Python. halay/_native.pyi describes each call. */
#ifndef HALAY_PIPE_OBJECT_H
#define HALAY_PIPE_OBJECT_H

#include <Python.h>

/* Adds the type and the functions. Returns 0, or -1 with an exception. */
int add_pipes(PyObject *module);

#endif

/* Pipes for Python. halay/_native.pyi describes each call. */
#ifndef HALAY_PIPE_OBJECT_H
#define HALAY_PIPE_OBJECT_H

#include <Python.h>

int add_pipes(PyObject *module);

#endif

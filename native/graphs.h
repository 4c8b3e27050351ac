/* Lets compiled graphs call collectives: a TensorFlow kernel and an XLA handler, which both describe their
 * operands to a Python function. They follow those libraries' C ABIs, and use none of their headers. */
#ifndef HALAY_GRAPHS_H
#define HALAY_GRAPHS_H

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* The status code for an error that the Python function did not report itself. Both libraries use gRPC's. */
#define STATUS_INTERNAL 13
#define STATUS_CANCELLED 1
#define PYTHON_HAS_ENDED "The script has ended."

/* Takes the GIL, unless Python is exiting. A thread that asked for it then would be ended in the middle of its op,
 * and the framework would wait for that op forever. */
bool enter_python(PyGILState_STATE *lock);
void leave_python(PyGILState_STATE lock);

/* Tensors as Python gets them: a list of pointers, and their forms as int64s: dtype, rank, dimensions, dtype...
 * One bytes object for all makes a cheap key, under which all that follows from the forms is cached. */
typedef struct {
    PyObject *pointers;
    int64_t *forms;
    size_t length, room;
    bool has_failed;
} Operands;

/* Returns where the caller writes the `rank` dimensions, or NULL. */
int64_t *operands_add(Operands *operands, void *data, int64_t dtype, int64_t rank);
/* Consumes them. Returns (forms, pointers), or NULL with an exception. */
PyObject *operands_finish(Operands *operands);

/* Reads None, or (code, message), as a Python function returned it. NULL is printed and counts as a failure.
 * The message lives as long as `status`. */
int status_code(PyObject *status, const char **message);

/* A function of a library that is already loaded, or NULL with an exception. */
void *find_function(const char *library, const char *name);

extern PyMethodDef tensorflow_functions[], xla_functions[];

int add_graphs(PyObject *module);

#endif

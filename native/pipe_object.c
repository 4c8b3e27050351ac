#include "pipe_object.h"

#include <errno.h>
#include <stdlib.h>

#include "arguments.h"
#include "pipe.h"

/* Less is copied in the time that it takes to hand the GIL over. */
#define BYTES_WORTH_THE_GIL 16384

typedef struct {
    PyObject_HEAD Pipe pipe;
    bool is_stopped;
} PipeObject;

static PyTypeObject *PipeType;

/* From the body's address, its size, how much is done, and whether to linger. It reads if there is no `head`. */
static PyObject *move(PipeObject *self, const char *head, PyObject *const *args) {
    View body = {0};
    size_t bytes = PyLong_AsSize_t(args[1]), done = PyLong_AsSize_t(args[2]);
    bool lingers = args[3] == Py_True, is_parsed = !PyErr_Occurred() && parse_view(args[0], &body);
    if (is_parsed && !self->is_stopped) {
        PyThreadState *thread = bytes > BYTES_WORTH_THE_GIL ? PyEval_SaveThread() : NULL;
        done = head ? pipe_write(&self->pipe, head, body, bytes, done, lingers && thread)
                    : pipe_read(&self->pipe, body, bytes, done, lingers && thread);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    free(body.strides);
    return is_parsed ? PyLong_FromSize_t(done) : NULL;
}

static PyObject *method_write(PipeObject *self, PyObject *const *args, Py_ssize_t given) {
    if (given != 5 || !PyBytes_Check(args[0]) || PyBytes_Size(args[0]) != HEAD_BYTES)
        return PyErr_Format(PyExc_TypeError, "expected a head of %d bytes and 4 more arguments", HEAD_BYTES);
    return move(self, PyBytes_AsString(args[0]), args + 1);
}

static PyObject *method_read(PipeObject *self, PyObject *const *args, Py_ssize_t given) {
    return takes(given, 4) ? move(self, NULL, args) : NULL;
}

static PyObject *method_read_head(PipeObject *self, PyObject *unused) {
    char head[HEAD_BYTES];
    if (self->is_stopped || !pipe_read_head(&self->pipe, head))
        return Py_NewRef(Py_None);
    return PyBytes_FromStringAndSize(head, HEAD_BYTES);
}

static PyObject *method_ending(PipeObject *self, PyObject *unused) {
    return PyLong_FromLong(atomic_load(&self->pipe.ending));
}

static PyObject *method_stop(PipeObject *self, PyObject *unused) {
    self->is_stopped = true;
    atomic_store(&self->pipe.ending, FAULT_SHUT_DOWN);
    atomic_store(&self->pipe.wants_input, false);
    atomic_store(&self->pipe.wants_room, false);
    return Py_NewRef(Py_None);
}

static PyObject *new_pipe(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int socket, memory, is_caller, crowded;
    if (!PyArg_ParseTuple(args, "iipp", &socket, &memory, &is_caller, &crowded))
        return NULL;
    PipeObject *self = (PipeObject *)PyType_GenericAlloc(type, 0);
    int error = self ? pipe_open(&self->pipe, socket, memory, is_caller, crowded) : 0;
    if (!error)
        return (PyObject *)self;
    Py_DECREF(self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Only now is the memory unmapped, as another thread may have been waiting on it. */
static void free_pipe(PipeObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    pipe_release(&self->pipe);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool parse_pipes(PyObject *tuple, Pipe **pipes) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(tuple); index++) {
        PyObject *item = PyTuple_GetItem(tuple, index);
        if (Py_TYPE(item) != PipeType)
            return PyErr_Format(PyExc_TypeError, "expected pipes");
        pipes[index] = &((PipeObject *)item)->pipe;
    }
    return true;
}

static PyObject *spin_on(PyObject *module, PyObject *args) {
    PyObject *tuple;
    unsigned long long counter, seen;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!KKd", &PyTuple_Type, &tuple, &counter, &seen, &seconds))
        return NULL;
    size_t count = (size_t)PyTuple_Size(tuple);
    Pipe *pipes[count + 1];
    if (!parse_pipes(tuple, pipes))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool has_news = pipes_spin(pipes, count, (_Atomic uint64_t *)(uintptr_t)counter, seen, (int64_t)(seconds * 1e9));
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(has_news);
}

static PyObject *sleep_on(PyObject *module, PyObject *args) {
    PyObject *tuple, *descriptors;
    int milliseconds, listens;
    if (!PyArg_ParseTuple(args, "O!O!ip", &PyTuple_Type, &tuple, &PyList_Type, &descriptors, &milliseconds, &listens))
        return NULL;
    size_t count = (size_t)PyTuple_Size(tuple), other_count = (size_t)PyList_Size(descriptors);
    Pipe *pipes[count + 1];
    int others[other_count + 1];
    for (size_t index = 0; index < other_count; index++)
        others[index] = (int)PyLong_AsLong(PyList_GetItem(descriptors, (Py_ssize_t)index));
    if (PyErr_Occurred() || !parse_pipes(tuple, pipes))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool has_news = pipes_sleep(pipes, count, others, other_count, milliseconds, listens);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(has_news);
}

static PyObject *copy_into(PyObject *module, PyObject *args) {
    PyObject *address;
    unsigned long long source, bytes;
    View target = {0};
    bool is_parsed = PyArg_ParseTuple(args, "OKK", &address, &source, &bytes) && parse_view(address, &target);
    if (is_parsed) {
        PyThreadState *thread = bytes > BYTES_WORTH_THE_GIL ? PyEval_SaveThread() : NULL;
        view_write(target, 0, bytes, (const char *)(uintptr_t)source);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    free(target.strides);
    return is_parsed ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    ENTRY(write, METH_FASTCALL), ENTRY(read, METH_FASTCALL), ENTRY(read_head, METH_NOARGS),
    ENTRY(ending, METH_NOARGS),  ENTRY(stop, METH_NOARGS),   {0},
};

static PyType_Slot slots[] = {{Py_tp_new, new_pipe}, {Py_tp_dealloc, free_pipe}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"halay._native.Pipe", sizeof(PipeObject), 0, Py_TPFLAGS_DEFAULT, slots};

static PyMethodDef functions[] = {
    {"spin_on", spin_on, METH_VARARGS, NULL},
    {"sleep_on", sleep_on, METH_VARARGS, NULL},
    {"copy_into", copy_into, METH_VARARGS, NULL},
    {0},
};

int add_pipes(PyObject *module) {
    PipeType = (PyTypeObject *)PyType_FromSpec(&spec);
    return !PipeType || PyModule_AddObjectRef(module, "Pipe", (PyObject *)PipeType) ||
           PyModule_AddFunctions(module, functions);
}

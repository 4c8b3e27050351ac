/* halay._native. halay/_native.pyi describes each call. */
#include "channel_object.h"
#include "glance.h"
#include "graphs.h"
#include "pipe_object.h"
#include "pulse.h"
#include "shortcut.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static PyObject *address_of(PyObject *module, PyObject *object) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_STRIDES))
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return address;
}

static PyObject *prefer_huge_pages(PyObject *module, PyObject *args) {
    unsigned long long start, bytes, huge = 2 << 20;
    if (!PyArg_ParseTuple(args, "KK", &start, &bytes))
        return NULL;
    uintptr_t first = (start + huge - 1) & -huge, last = (start + bytes) & -huge;
    if (first < last)
        madvise((void *)first, last - first, MADV_HUGEPAGE); /* Only advice, so a refusal is no error. */
    return Py_NewRef(Py_None);
}

static PyObject *combine(PyObject *module, PyObject *args) {
    char *packed;
    Py_ssize_t length;
    PyObject *layouts, *sources, *target;
    int divisor;
    Layout layout;
    if (!PyArg_ParseTuple(args, "OO!Oi", &layouts, &PyList_Type, &sources, &target, &divisor) ||
        PyBytes_AsStringAndSize(layouts, &packed, &length) || !takes(length, sizeof layout))
        return NULL;
    memcpy(&layout, packed, sizeof layout);
    int count = (int)PyList_Size(sources);
    if (!count || divisor < 1 || !kernels_support(layout.type, layout.op))
        return PyErr_Format(PyExc_ValueError, "no kernel does this reduction");
    const char **in = malloc((size_t)count * sizeof *in);
    if (!in)
        return PyErr_NoMemory();
    for (int index = 0; index < count; index++)
        in[index] = PyLong_AsVoidPtr(PyList_GetItem(sources, index));
    char *out = PyLong_AsVoidPtr(target);
    if (!PyErr_Occurred()) {
        PyThreadState *thread = PyEval_SaveThread();
        uint64_t mode = float_mode_reset();
        Reduction job = {.out = out,
                         .in = in,
                         .count = count,
                         .bytes = layout.bytes,
                         .factor = layout.postscale,
                         .divisor = divisor};
        kernels_reduce(layout.type, layout.op, job);
        float_mode_restore(mode);
        PyEval_RestoreThread(thread);
    }
    free(in);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *kernels(PyObject *module, PyObject *unused) {
    return PyUnicode_FromString(kernels_selected());
}

static PyObject *select_kernels(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "z", &name) ? PyBool_FromLong(kernels_select(name)) : NULL;
}

static PyObject *serve_pulse(PyObject *module, PyObject *args) {
    int socket, is_listener;
    if (!PyArg_ParseTuple(args, "ip", &socket, &is_listener))
        return NULL;
    errno = pulse_serve(socket, is_listener);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *set_pulse_rank(PyObject *module, PyObject *args) {
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank))
        return NULL;
    pulse_set_rank(rank);
    return Py_NewRef(Py_None);
}

static PyObject *dump_stacks_with(PyObject *module, PyObject *args) {
    int signal, file;
    PyObject *install;
    struct sigaction before, installed;
    if (!PyArg_ParseTuple(args, "Oii", &install, &signal, &file))
        return NULL;
    if (sigaction(signal, NULL, &before))
        return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *result = PyObject_CallFunction(install, "ii", signal, file);
    sigaction(signal, &before, &installed);
    if (result && installed.sa_handler != before.sa_handler)
        pulse_dump_with(installed.sa_handler, signal, file);
    return result;
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, NULL},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, NULL},
    {"combine", combine, METH_VARARGS, NULL},
    {"kernels", kernels, METH_NOARGS, NULL},
    {"select_kernels", select_kernels, METH_VARARGS, NULL},
    {"serve_pulse", serve_pulse, METH_VARARGS, NULL},
    {"set_pulse_rank", set_pulse_rank, METH_VARARGS, NULL},
    {"dump_stacks_with", dump_stacks_with, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "halay._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    kernels_select(NULL);
    if (pthread_atfork(NULL, NULL, pulse_forget))
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    /* Each returns 0, or else sets an exception. */
    if (!module || add_channels(module) || add_pipes(module) || add_glances(module) || add_shortcuts(module) ||
        add_graphs(module))
        Py_CLEAR(module);
    return module;
}

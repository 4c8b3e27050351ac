#include "graphs.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static atomic_bool is_closed;
static atomic_int threads_inside;

bool enter_python(PyGILState_STATE *lock) {
    threads_inside++;
    if (is_closed) {
        threads_inside--;
        return false;
    }
    *lock = PyGILState_Ensure();
    return true;
}

void leave_python(PyGILState_STATE lock) {
    PyGILState_Release(lock);
    threads_inside--;
}

static PyObject *close_graphs(PyObject *module, PyObject *unused) {
    is_closed = true;
    PyThreadState *thread = PyEval_SaveThread();
    for (int milliseconds = 0; threads_inside && milliseconds < 5000; milliseconds++)
        usleep(1000);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"close_graphs", close_graphs, METH_NOARGS, NULL}, {0}};

int add_graphs(PyObject *module) {
    return PyModule_AddFunctions(module, functions) || PyModule_AddFunctions(module, tensorflow_functions) ||
           PyModule_AddFunctions(module, xla_functions);
}

int64_t *operands_add(Operands *operands, void *data, int64_t dtype, int64_t rank) {
    size_t needed = operands->length + 2 + (size_t)rank;
    if (!operands->has_failed && needed > operands->room) {
        int64_t *larger = realloc(operands->forms, (operands->room = 2 * needed + 64) * sizeof *larger);
        operands->has_failed = !larger && !PyErr_NoMemory();
        operands->forms = larger ? larger : operands->forms;
    }
    if (!operands->has_failed && !operands->pointers)
        operands->pointers = PyList_New(0);
    PyObject *pointer = operands->has_failed || !operands->pointers ? NULL : PyLong_FromVoidPtr(data);
    operands->has_failed = !pointer || PyList_Append(operands->pointers, pointer);
    Py_XDECREF(pointer);
    if (operands->has_failed)
        return NULL;
    int64_t *form = operands->forms + operands->length;
    form[0] = dtype, form[1] = rank;
    operands->length = needed;
    return form + 2;
}

PyObject *operands_finish(Operands *operands) {
    PyObject *result = NULL;
    if (!operands->has_failed)
        result =
            Py_BuildValue("(NN)", PyBytes_FromStringAndSize((char *)operands->forms, (Py_ssize_t)operands->length * 8),
                          operands->pointers ? Py_NewRef(operands->pointers) : PyList_New(0));
    Py_XDECREF(operands->pointers);
    free(operands->forms);
    return result;
}

int status_code(PyObject *status, const char **message) {
    int code = 0;
    if (status == Py_None || (status && PyArg_ParseTuple(status, "is", &code, message)))
        return code;
    PyErr_WriteUnraisable(NULL);
    *message = "Halay failed inside a graph. The Python error is printed above.";
    return STATUS_INTERNAL;
}

void *find_function(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void *function = handle ? dlsym(handle, name) : NULL;
    if (!function)
        PyErr_Format(PyExc_ImportError, "%s has no function %s, which Halay needs. Upgrade it.", library, name);
    return function;
}

#include "glance.h"

#include <stdlib.h>
#include <string.h>

/* The parts of DLPack 1 that are needed here. */
#define DLPACK_MAJOR 1
#define DLPACK_CPU 1

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    const int64_t *shape, *strides; /* In elements. */
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*borrow)(void *object, DLTensor *tensor);
} DLPackExchangeAPI;

static char *through_dlpack(PyObject *capsule, PyObject *tensor, Form *form) {
    const DLPackExchangeAPI *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    DLTensor seen;
    if (!api || api->major != DLPACK_MAJOR || !api->borrow || api->borrow(tensor, &seen) || !seen.data ||
        seen.device_type != DLPACK_CPU || seen.ndim > GLANCE_AXES)
        return NULL;
    form->count = seen.ndim;
    int64_t inner = 1;
    for (int axis = seen.ndim - 1; axis >= 0; inner *= seen.shape[axis--]) {
        form->lengths[axis] = seen.shape[axis];
        if (seen.strides && seen.shape[axis] != 1 && seen.strides[axis] != inner)
            return NULL;
    }
    return seen.data + seen.byte_offset;
}

static char *through_buffer(PyObject *tensor, bool writable, Form *form) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(tensor, &buffer, PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0)))
        return NULL;
    char *data = buffer.ndim <= GLANCE_AXES ? buffer.buf : NULL;
    form->count = buffer.ndim;
    for (int axis = 0; data && axis < buffer.ndim; axis++)
        form->lengths[axis] = buffer.shape[axis];
    PyBuffer_Release(&buffer);
    return data;
}

static char *through_python(PyObject *function, PyObject *tensor, Form *form) {
    PyObject *seen = PyObject_CallFunctionObjArgs(function, tensor, NULL);
    form->count = seen && PyTuple_Check(seen) ? PyTuple_Size(seen) - 1 : -1;
    char *data = form->count >= 0 && form->count <= GLANCE_AXES ? PyLong_AsVoidPtr(PyTuple_GetItem(seen, 0)) : NULL;
    for (int axis = 0; data && axis < form->count; axis++)
        form->lengths[axis] = PyLong_AsLongLong(PyTuple_GetItem(seen, axis + 1));
    Py_XDECREF(seen);
    return PyErr_Occurred() ? NULL : data;
}

static PyObject *dtype_name;

char *glance(PyObject *readers, PyObject *tensor, bool writable, Form *form) {
    PyObject *reader = PyDict_GetItemWithError(readers, (PyObject *)Py_TYPE(tensor));
    char *data = !reader                        ? NULL
                 : reader == Py_None            ? through_buffer(tensor, writable, form)
                 : PyCapsule_CheckExact(reader) ? through_dlpack(reader, tensor, form)
                                                : through_python(reader, tensor, form);
    PyObject *dtype = data ? PyObject_GetAttr(tensor, dtype_name) : NULL;
    form->dtype = dtype;
    Py_XDECREF(dtype); /* The tensor or its framework holds it. */
    return dtype ? data : NULL;
}

bool is_beyond_doubt(PyObject *tensor, PyObject *doubts) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(doubts); index++) {
        PyObject *answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(doubts, index), tensor, NULL);
        bool is_false = answer == Py_False;
        Py_XDECREF(answer);
        if (!is_false)
            return false;
    }
    return true;
}

PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static PyObject *glance_at_all(PyObject *module, PyObject *args) {
    PyObject *readers, *tensors, *doubts, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyDict_Type, &readers, &PyTuple_Type, &tensors, &PyTuple_Type, &doubts))
        return NULL;
    Py_ssize_t count = PyTuple_Size(tensors), index = 0, length = 0;
    char *key = malloc((size_t)count * sizeof(Form) + 1);
    PyObject *pointers = key ? PyList_New(count) : PyErr_NoMemory();
    for (; pointers && index < count; index++) {
        Form form;
        PyObject *tensor = PyTuple_GetItem(tensors, index);
        char *data = glance(readers, tensor, true, &form);
        PyObject *pointer = data && is_beyond_doubt(tensor, doubts) ? PyLong_FromVoidPtr(data) : NULL;
        if (!pointer)
            break;
        PyList_SetItem(pointers, index, pointer);
        memcpy(key + length, &form, form_bytes(&form));
        length += (Py_ssize_t)form_bytes(&form);
    }
    /* Not "y#": compiled with the headers of Python 3.13 or later, that fails on the ones before. */
    if (pointers && index == count)
        result = Py_BuildValue("(ON)", pointers, PyBytes_FromStringAndSize(key, length));
    free(key);
    Py_XDECREF(pointers);
    return result ? result : decline();
}

static PyMethodDef functions[] = {
    {"glance_at_all", glance_at_all, METH_VARARGS, NULL},
    {0},
};

int add_glances(PyObject *module) {
    return !(dtype_name = PyUnicode_InternFromString("dtype")) || PyModule_AddFunctions(module, functions);
}

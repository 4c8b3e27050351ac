#include "glance.h"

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

static char *through_dlpack(PyObject *capsule, PyObject *tensor, Shape *shape) {
    const DLPackExchangeAPI *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    DLTensor seen;
    if (!api || api->major != DLPACK_MAJOR || !api->borrow || api->borrow(tensor, &seen) || !seen.data ||
        seen.device_type != DLPACK_CPU || seen.ndim > GLANCE_AXES)
        return NULL;
    shape->count = seen.ndim;
    int64_t inner = 1;
    for (int axis = seen.ndim - 1; axis >= 0; inner *= seen.shape[axis--]) {
        shape->lengths[axis] = seen.shape[axis];
        if (seen.strides && seen.shape[axis] != 1 && seen.strides[axis] != inner)
            return NULL;
    }
    return seen.data + seen.byte_offset;
}

static char *through_buffer(PyObject *tensor, bool writable, Shape *shape) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(tensor, &buffer, PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0)))
        return NULL;
    char *data = buffer.ndim <= GLANCE_AXES ? buffer.buf : NULL;
    shape->count = buffer.ndim;
    for (int axis = 0; data && axis < buffer.ndim; axis++)
        shape->lengths[axis] = buffer.shape[axis];
    PyBuffer_Release(&buffer);
    return data;
}

static char *through_python(PyObject *function, PyObject *tensor, Shape *shape) {
    PyObject *seen = PyObject_CallFunctionObjArgs(function, tensor, NULL);
    shape->count = seen && PyTuple_Check(seen) ? PyTuple_Size(seen) - 1 : -1;
    char *data = shape->count >= 0 && shape->count <= GLANCE_AXES ? PyLong_AsVoidPtr(PyTuple_GetItem(seen, 0)) : NULL;
    for (int axis = 0; data && axis < shape->count; axis++)
        shape->lengths[axis] = PyLong_AsLongLong(PyTuple_GetItem(seen, axis + 1));
    Py_XDECREF(seen);
    return PyErr_Occurred() ? NULL : data;
}

char *glance(PyObject *readers, PyObject *tensor, bool writable, Shape *shape) {
    PyObject *reader = PyDict_GetItemWithError(readers, (PyObject *)Py_TYPE(tensor));
    if (!reader)
        return NULL;
    if (reader == Py_None)
        return through_buffer(tensor, writable, shape);
    return (PyCapsule_CheckExact(reader) ? through_dlpack : through_python)(reader, tensor, shape);
}

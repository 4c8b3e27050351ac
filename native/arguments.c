#include "arguments.h"

#include <stdlib.h>
#include <string.h>

static bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static bool has_length(PyObject *sequence, Py_ssize_t length) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence))
        return refuse("expected a list or a tuple");
    return PySequence_Size(sequence) == length || refuse("a sequence has the wrong length");
}

/* Borrowed, from a sequence that has_length() accepted. */
static PyObject *item_of(PyObject *sequence, Py_ssize_t index) {
    return PyList_Check(sequence) ? PyList_GetItem(sequence, index) : PyTuple_GetItem(sequence, index);
}

static bool parse_joined(PyObject *buffers, View *view) {
    Py_ssize_t count = PyList_Size(buffers);
    if (!(view->strides = calloc(1, sizeof(Strides) + (size_t)count * sizeof(Axis))))
        return PyErr_NoMemory();
    view->strides->count = (int)count;
    int64_t end = 0;
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *buffer = PyList_GetItem(buffers, index);
        if (!has_length(buffer, 2))
            return false;
        char *start = PyLong_AsVoidPtr(item_of(buffer, 0));
        view->base = view->base ? view->base : start;
        end += PyLong_AsLongLong(item_of(buffer, 1));
        view->strides->axes[index] = (Axis){end, start - view->base};
    }
    return !PyErr_Occurred();
}

bool parse_view(PyObject *address, View *view) {
    *view = (View){0};
    if (address == Py_None)
        return true;
    if (PyLong_CheckExact(address)) {
        view->base = PyLong_AsVoidPtr(address);
        return view->base || !PyErr_Occurred();
    }
    if (PyList_Check(address))
        return parse_joined(address, view);
    if (PyTuple_Check(address) && PyTuple_Size(address) == 2) {
        if (!parse_view(PyTuple_GetItem(address, 0), view))
            return false;
        if (!view->strides)
            return refuse("only a tensor that is not contiguous takes bytes to skip");
        view->strides->skipped += PyLong_AsSize_t(PyTuple_GetItem(address, 1));
        return !PyErr_Occurred();
    }
    if (!has_length(address, 4))
        return false;
    view->base = PyLong_AsVoidPtr(item_of(address, 0));
    size_t itemsize = PyLong_AsSize_t(item_of(address, 1));
    PyObject *shape = item_of(address, 2), *strides = item_of(address, 3);
    Py_ssize_t count = PyErr_Occurred() ? -1 : PySequence_Size(shape);
    if (count < 0 || !has_length(shape, count) || !has_length(strides, count))
        return false;
    if (count > MAX_AXES)
        return refuse("a tensor that is not contiguous may have at most 64 dimensions");
    Axis axes[MAX_AXES];
    for (Py_ssize_t index = 0; index < count; index++)
        axes[index] = (Axis){PyLong_AsLongLong(item_of(shape, index)), PyLong_AsLongLong(item_of(strides, index))};
    if (PyErr_Occurred())
        return false;
    view->strides = strides_new(itemsize, axes, (int)count);
    return view->strides || PyErr_NoMemory();
}

bool parse_tensors(PyObject *layouts, PyObject *sources, PyObject *targets, Tensors *tensors) {
    tensors->items = tensors->few;
    tensors->count = 0;
    char *packed;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(layouts, &packed, &bytes))
        return false;
    size_t count = (size_t)bytes / sizeof(Layout);
    if (!has_length(sources, (Py_ssize_t)count) || !has_length(targets, (Py_ssize_t)count))
        return false;
    if (count > sizeof tensors->few / sizeof(Tensor) && !(tensors->items = malloc(count * sizeof(Tensor))))
        return PyErr_NoMemory();
    for (size_t index = 0; index < count; index++) {
        Tensor *tensor = &tensors->items[tensors->count++];
        *tensor = (Tensor){0};
        memcpy(&tensor->layout, packed + index * sizeof(Layout), sizeof(Layout));
        if (!parse_view(item_of(sources, (Py_ssize_t)index), &tensor->source) ||
            !parse_view(item_of(targets, (Py_ssize_t)index), &tensor->target))
            return false;
    }
    return true;
}

void release_tensors(Tensors *tensors) {
    for (size_t index = 0; index < tensors->count; index++) {
        free(tensors->items[index].source.strides);
        free(tensors->items[index].target.strides);
    }
    if (tensors->items != tensors->few)
        free(tensors->items);
}

bool parse_ticket(PyObject *digest, PyObject *label, Ticket *ticket) {
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(digest, &bytes, &length))
        return false;
    if (length != sizeof ticket->digest)
        return refuse("a digest has 16 bytes");
    memcpy(ticket->digest, bytes, sizeof ticket->digest);
    if (PyLong_CheckExact(label)) {
        ticket->label = PyLong_AsUnsignedLongLong(label);
        return !PyErr_Occurred();
    }
    const char *name = PyUnicode_AsUTF8AndSize(label, &length);
    if (!name)
        return false;
    /* FNV-1a. The top bit keeps names apart from numbers. */
    uint64_t hash = 0xcbf29ce484222325;
    for (Py_ssize_t index = 0; index < length; index++)
        hash = (hash ^ (uint8_t)name[index]) * 0x100000001b3;
    ticket->label = hash | 1ull << 63;
    return true;
}

bool parse_sizes(PyObject *sequence, int count, size_t *sizes) {
    if (!has_length(sequence, count))
        return false;
    for (int index = 0; index < count; index++)
        sizes[index] = PyLong_AsSize_t(item_of(sequence, index));
    return !PyErr_Occurred();
}

bool takes(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return given == expected;
}

/* A handler for XLA's foreign function interface, on the CPU. The call has one string attribute, its instruction.
 * Its last operand and last result only keep calls in order. */
#include "graphs.h"

#include <string.h>

/* The leading fields of the structures in xla/ffi/api/c_api.h, which grow only at their ends. */
typedef struct {
    size_t size;
    void *extension;
} Header;

typedef struct {
    Header header;
    int major, minor;
} Version;

typedef struct {
    const char *data;
    size_t length;
} Span;

typedef struct {
    Header header;
    int dtype;
    void *data;
    int64_t rank, *dimensions;
} Buffer;

typedef struct {
    Header header;
    int64_t count;
    int *kinds;
    Buffer **items;
} Buffers;

typedef struct {
    Header header;
    const char *message;
    int code;
} NewError;

typedef struct {
    Header header;
    Span name, platform;
    void *instantiate, *prepare, *initialize, *execute;
    /* Versions differ in what follows, and zero is right for all of it. */
    void *rest[8];
} Registration;

typedef struct {
    Header header;
    Version version;
    void *internal;
    void *(*new_error)(NewError *);
    void *read_error, *destroy_error;
    void *(*register_handler)(Registration *);
} Api;

typedef struct {
    Header header;
    const Api *api;
    void *context;
    int stage;
    Buffers operands, results;
    struct {
        Header header;
        int64_t count;
        int *kinds;
        Span **names;
        void **items;
    } attributes;
} CallFrame;

typedef struct {
    size_t size;
    int kind;
    void *next;
    struct {
        size_t size;
        Version version;
        uint32_t traits;
    } * metadata;
} Extension;

enum { EXTENSION_METADATA = 1, ATTRIBUTE_STRING = 4 };

static PyObject *on_execute;

static PyObject *describe(const Buffers *buffers) {
    Operands operands = {0};
    for (int64_t index = 0; index + 1 < buffers->count; index++) {
        const Buffer *buffer = buffers->items[index];
        int64_t *dimensions = operands_add(&operands, buffer->data, buffer->dtype, buffer->rank);
        if (dimensions && buffer->rank)
            memcpy(dimensions, buffer->dimensions, (size_t)buffer->rank * sizeof *dimensions);
    }
    return operands_finish(&operands);
}

static void *fail(const CallFrame *frame, int code, const char *message) {
    return frame->api->new_error(&(NewError){{sizeof(NewError), NULL}, message, code});
}

static void *execute(CallFrame *frame) {
    Extension *extension = frame->header.extension;
    if (extension && extension->kind == EXTENSION_METADATA) {
        extension->metadata->version = (Version){{sizeof(Version), NULL}, 0, 1};
        extension->metadata->traits = 0;
        return NULL;
    }
    if (frame->attributes.count != 1 || frame->attributes.kinds[0] != ATTRIBUTE_STRING)
        return fail(frame, STATUS_INTERNAL, "A Halay collective takes one string attribute.");
    const Span *instruction = frame->attributes.items[0];

    PyGILState_STATE lock;
    if (!enter_python(&lock))
        return fail(frame, STATUS_CANCELLED, PYTHON_HAS_ENDED);
    PyObject *operands = describe(&frame->operands), *results = operands ? describe(&frame->results) : NULL;
    PyObject *text = results ? PyBytes_FromStringAndSize(instruction->data, (Py_ssize_t)instruction->length) : NULL;
    PyObject *status = PyObject_CallFunction(on_execute, "NNN", text, operands, results);
    const char *message;
    int code = status_code(status, &message);
    void *error = code ? fail(frame, code, message) : NULL;
    Py_XDECREF(status);
    leave_python(lock);
    return error;
}

static PyObject *xla_handler(PyObject *module, PyObject *function) {
    on_execute = Py_NewRef(function);
    return PyCapsule_New(execute, NULL, NULL);
}

static PyObject *xla_register(PyObject *module, PyObject *args) {
    const char *library, *name;
    if (!PyArg_ParseTuple(args, "ss", &library, &name))
        return NULL;
    const Api *(*get_api)(void) = find_function(library, "XLA_FFI_GetApi");
    if (!get_api)
        return NULL;
    Registration registration = {{sizeof registration, NULL}, {name, strlen(name)}, {"Host", 4}, .execute = execute};
    if (get_api()->version.major != 0 || get_api()->register_handler(&registration))
        return PyErr_Format(PyExc_RuntimeError, "The XLA in %s refused Halay's handler. Use jit_compile=False.",
                            library);
    return Py_NewRef(Py_None);
}

PyMethodDef xla_functions[] = {
    {"xla_handler", xla_handler, METH_O, NULL},
    {"xla_register", xla_register, METH_VARARGS, NULL},
    {0},
};

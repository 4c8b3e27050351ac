/* Two TensorFlow ops, one blocking and one asynchronous. The first input of each is its instruction. */
#include "graphs.h"

/* From tensorflow/c/kernels.h, ops.h, tf_status.h and tf_tensor.h. Every handle is opaque. */
#define API(X)                                                                                                         \
    X(void *, TF_NewStatus, (void))                                                                                    \
    X(void, TF_DeleteStatus, (void *))                                                                                 \
    X(void, TF_SetStatus, (void *, int, const char *))                                                                 \
    X(int, TF_GetCode, (void *))                                                                                       \
    X(const char *, TF_Message, (void *))                                                                              \
    X(void *, TF_NewOpDefinitionBuilder, (const char *))                                                               \
    X(void, TF_OpDefinitionBuilderAddAttr, (void *, const char *))                                                     \
    X(void, TF_OpDefinitionBuilderAddInput, (void *, const char *))                                                    \
    X(void, TF_OpDefinitionBuilderAddOutput, (void *, const char *))                                                   \
    X(void, TF_OpDefinitionBuilderSetIsStateful, (void *, bool))                                                       \
    X(void, TF_OpDefinitionBuilderSetShapeInferenceFunction, (void *, void (*)(void *, void *)))                       \
    X(void, TF_ShapeInferenceContextSetUnknownShape, (void *, void *))                                                 \
    X(void, TF_RegisterOpDefinition, (void *, void *))                                                                 \
    X(void *, TF_NewKernelBuilder, (const char *, const char *, void *, void (*)(void *, void *), void *))             \
    X(void *, TF_NewAsyncKernelBuilder,                                                                                \
      (const char *, const char *, void *, void (*)(void *, void *, void *), void *))                                  \
    X(void, TF_RegisterKernelBuilder, (const char *, void *, void *))                                                  \
    X(void, TF_RunAsyncOpKernelDoneCallback, (void *))                                                                 \
    X(void, TF_OpKernelContext_Failure, (void *, void *))                                                              \
    X(int, TF_NumInputs, (void *))                                                                                     \
    X(uint64_t, TF_GetFrameId, (void *))                                                                               \
    X(int64_t, TF_GetIterId, (void *))                                                                                 \
    X(void, TF_GetInput, (void *, int, void **, void *))                                                               \
    X(void *, TF_ForwardInputOrAllocateOutput, (void *, const int *, int, int, const int64_t *, int, int *, void *))   \
    X(int, TF_TensorType, (void *))                                                                                    \
    X(int, TF_NumDims, (void *))                                                                                       \
    X(int64_t, TF_Dim, (void *, int))                                                                                  \
    X(size_t, TF_TensorByteSize, (void *))                                                                             \
    X(void *, TF_TensorData, (void *))                                                                                 \
    X(void, TF_DeleteTensor, (void *))

#define DECLARE(result, name, parameters) static result(*name) parameters;
API(DECLARE)

static PyObject *on_compute;

/* Consumes `status`. False, with an exception, if it holds an error. */
static bool check(void *status) {
    bool is_ok = TF_GetCode(status) == 0;
    if (!is_ok)
        PyErr_SetString(PyExc_RuntimeError, TF_Message(status));
    TF_DeleteStatus(status);
    return is_ok;
}

/* Returns (instruction, (forms, pointers)). The context owns the inputs until the op is done, and holding on to
 * one here would keep it from being reused as an output. */
static PyObject *describe_inputs(void *context) {
    void *status = TF_NewStatus();
    PyObject *instruction = NULL;
    Operands inputs = {0};
    for (int index = 0, count = TF_NumInputs(context); index < count && !inputs.has_failed; index++) {
        void *tensor;
        TF_GetInput(context, index, &tensor, status);
        if (TF_GetCode(status))
            break;
        if (index == 0) {
            instruction = PyBytes_FromStringAndSize(TF_TensorData(tensor), (Py_ssize_t)TF_TensorByteSize(tensor));
            inputs.has_failed = !instruction;
        } else {
            int rank = TF_NumDims(tensor);
            int64_t *dimensions = operands_add(&inputs, TF_TensorData(tensor), TF_TensorType(tensor), rank);
            for (int axis = 0; dimensions && axis < rank; axis++)
                dimensions[axis] = TF_Dim(tensor, axis);
        }
        TF_DeleteTensor(tensor);
    }
    inputs.has_failed |= !check(status);
    return Py_BuildValue("(NN)", instruction, operands_finish(&inputs));
}

static void fail(void *context, int code, const char *message) {
    void *failure = TF_NewStatus();
    TF_SetStatus(failure, code, message);
    TF_OpKernelContext_Failure(context, failure);
    TF_DeleteStatus(failure);
}

/* True if `status` was a failure. */
static bool report(void *context, PyObject *status) {
    const char *message;
    int code = status_code(status, &message);
    if (code)
        fail(context, code, message);
    return code != 0;
}

/* Unless the Python function reports a failure, it takes over `done`. */
static void compute_async(void *kernel, void *context, void *done) {
    PyGILState_STATE lock;
    if (!enter_python(&lock)) {
        fail(context, STATUS_CANCELLED, PYTHON_HAS_ENDED);
        if (done)
            TF_RunAsyncOpKernelDoneCallback(done);
        return;
    }
    PyObject *status = PyObject_CallFunction(on_compute, "NNNKL", describe_inputs(context), PyLong_FromVoidPtr(context),
                                             PyLong_FromVoidPtr(done), (unsigned long long)TF_GetFrameId(context),
                                             (long long)TF_GetIterId(context));
    /* After a success the op may already be done, and report() then leaves the context alone. */
    bool has_failed = report(context, status);
    Py_XDECREF(status);
    leave_python(lock);
    if (has_failed && done)
        TF_RunAsyncOpKernelDoneCallback(done);
}

static void compute(void *kernel, void *context) {
    compute_async(kernel, context, NULL);
}

static bool register_op(const char *name, bool is_async) {
    void *status = TF_NewStatus(), *op = TF_NewOpDefinitionBuilder(name);
    TF_OpDefinitionBuilderAddInput(op, "instruction: uint8");
    TF_OpDefinitionBuilderAddInput(op, "inputs: Tin");
    TF_OpDefinitionBuilderAddOutput(op, "outputs: Tout");
    TF_OpDefinitionBuilderAddAttr(op, "Tin: list(type) >= 0");
    TF_OpDefinitionBuilderAddAttr(op, "Tout: list(type) >= 0");
    /* Otherwise an optimizer could fold, merge or drop it, on some ranks only. */
    TF_OpDefinitionBuilderSetIsStateful(op, true);
    TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
    TF_RegisterOpDefinition(op, status);
    if (!TF_GetCode(status))
        TF_RegisterKernelBuilder(name,
                                 is_async ? TF_NewAsyncKernelBuilder(name, "CPU", NULL, compute_async, NULL)
                                          : TF_NewKernelBuilder(name, "CPU", NULL, compute, NULL),
                                 status);
    return check(status);
}

static PyObject *tensorflow_register(PyObject *module, PyObject *args) {
    const char *library, *blocking, *asynchronous;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "sssO", &library, &blocking, &asynchronous, &function))
        return NULL;
#define FIND(result, name, parameters)                                                                                 \
    if (!(name = find_function(library, #name)))                                                                       \
        return NULL;
    API(FIND)
    /* TensorFlow aborts on a second registration, which a reloaded module would make. */
    bool is_registered = on_compute != NULL;
    on_compute = Py_NewRef(function);
    return is_registered || (register_op(blocking, false) && register_op(asynchronous, true)) ? Py_NewRef(Py_None)
                                                                                              : NULL;
}

static PyObject *tensorflow_allocate(PyObject *module, PyObject *args) {
    unsigned long long context;
    int index, reuses_inputs;
    PyObject *packed;
    if (!PyArg_ParseTuple(args, "KiSp", &context, &index, &packed, &reuses_inputs))
        return NULL;
    const int64_t *form = (const int64_t *)PyBytes_AsString(packed), *end = form + PyBytes_Size(packed) / 8;
    void *status = TF_NewStatus();
    PyObject *pointers = PyList_New(0);
    for (; pointers && form < end; form += 2 + form[1], index++) {
        int input = index + 1, forwarded;
        void *tensor = TF_ForwardInputOrAllocateOutput((void *)(uintptr_t)context, &input, reuses_inputs, index,
                                                       form + 2, (int)form[1], &forwarded, status);
        if (TF_GetCode(status))
            break;
        PyObject *pointer = PyLong_FromVoidPtr(TF_TensorData(tensor));
        TF_DeleteTensor(tensor);
        if (!pointer || PyList_Append(pointers, pointer))
            Py_CLEAR(pointers);
        Py_XDECREF(pointer);
    }
    if (!check(status))
        Py_CLEAR(pointers);
    return pointers;
}

static PyObject *tensorflow_finish(PyObject *module, PyObject *args) {
    unsigned long long context, done;
    PyObject *status;
    if (!PyArg_ParseTuple(args, "KKO", &context, &done, &status))
        return NULL;
    report((void *)(uintptr_t)context, status);
    PyThreadState *thread = PyEval_SaveThread();
    TF_RunAsyncOpKernelDoneCallback((void *)(uintptr_t)done);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

PyMethodDef tensorflow_functions[] = {
    {"tensorflow_register", tensorflow_register, METH_VARARGS, NULL},
    {"tensorflow_allocate", tensorflow_allocate, METH_VARARGS, NULL},
    {"tensorflow_finish", tensorflow_finish, METH_VARARGS, NULL},
    {0},
};

#include "channel_object.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

static PyObject *ChannelFault;
PyObject *ChannelType;

/* A forked child has the objects but not the mappings. */
static unsigned fork_generation;

static void after_fork(void) {
    fork_generation++;
}

static bool is_mapped(const ChannelObject *self) {
    return self->is_attached && self->generation == fork_generation;
}

static void detach(ChannelObject *self) {
    if (self->is_attached) {
        if (!is_mapped(self))
            self->channel.shared = NULL;
        channel_detach(&self->channel);
    }
    self->is_attached = false;
    Py_CLEAR(self->on_wait);
}

static bool tick(void *context, double seconds_waited) {
    ChannelObject *self = context;
    PyEval_RestoreThread(self->driver);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(self->on_wait, "d", seconds_waited);
    Py_XDECREF(result);
    PyEval_SaveThread();
    return result != NULL;
}

static void raise_fault(Fault fault, int culprit) {
    PyObject *details = Py_BuildValue("(ii)", (int)fault, culprit);
    if (details)
        PyErr_SetObject(ChannelFault, details);
    Py_XDECREF(details);
}

bool enter(ChannelObject *self) {
    if (!is_mapped(self)) {
        raise_fault(FAULT_SHUT_DOWN, self->channel.rank);
        return false;
    }
    if (self->driver) {
        PyErr_SetString(PyExc_RuntimeError, "two calls drive one channel at once");
        return false;
    }
    self->driver = PyThreadState_Get();
    PyEval_SaveThread();
    return true;
}

PyObject *collect(const Channel *channel, const char *joined, const size_t *lengths) {
    PyObject *list = PyList_New(channel->size);
    for (int rank = 0; list && rank < channel->size; rank++) {
        const Slot *slot = channel_slot(channel, rank);
        PyObject *item = joined ? PyBytes_FromStringAndSize(joined, (Py_ssize_t)lengths[rank])
                                : PyBytes_FromStringAndSize(slot->data, (Py_ssize_t)slot->length);
        if (!item || PyList_SetItem(list, rank, item))
            Py_CLEAR(list);
        if (joined)
            joined += lengths[rank];
    }
    return list;
}

bool resume(ChannelObject *self, Outcome outcome) {
    PyEval_RestoreThread(self->driver);
    if (outcome == OUTCOME_NO_MEMORY) {
        PyErr_NoMemory();
    } else if (outcome == OUTCOME_FAULT && !PyErr_Occurred()) {
        int culprit;
        Fault fault = channel_fault(&self->channel, &culprit);
        raise_fault(fault, culprit);
    }
    return outcome >= 0;
}

PyObject *leave_with(ChannelObject *self, PyObject *result) {
    self->driver = NULL;
    if (self->is_closing)
        detach(self);
    return result;
}

static PyObject *leave(ChannelObject *self, Outcome outcome) {
    return leave_with(self, resume(self, outcome) ? PyBool_FromLong(outcome) : NULL);
}

static bool can_reduce(const Tensors *tensors) {
    for (size_t index = 0; index < tensors->count; index++) {
        if (!kernels_support(tensors->items[index].layout.type, tensors->items[index].layout.op)) {
            PyErr_SetString(PyExc_ValueError, "no kernel reduces this type with this operation");
            return false;
        }
    }
    return true;
}

#define METHOD(name) static PyObject *method_##name(ChannelObject *self, PyObject *const *args, Py_ssize_t given)

METHOD(agree) {
    Ticket ticket;
    char *payload;
    Py_ssize_t length;
    if (!takes(given, 3) || !parse_ticket(args[0], args[1], &ticket) ||
        PyBytes_AsStringAndSize(args[2], &payload, &length))
        return NULL;
    if ((size_t)length > self->channel.capacity)
        return Py_NewRef(Py_None);
    if (!enter(self))
        return NULL;
    self->channel.is_timed = true;
    Outcome outcome = round_agree(&self->channel, &ticket, payload, (size_t)length);
    if (!resume(self, outcome))
        return leave_with(self, NULL);
    return leave_with(self, outcome == OUTCOME_DONE ? collect(&self->channel, NULL, NULL) : Py_NewRef(Py_None));
}

METHOD(exchange) {
    char *post, *posts = NULL;
    Py_ssize_t length;
    size_t lengths[self->channel.size];
    if (!takes(given, 1) || PyBytes_AsStringAndSize(args[0], &post, &length) || !enter(self))
        return NULL;
    self->channel.is_timed = false;
    Outcome outcome = round_exchange(&self->channel, post, (size_t)length, lengths, &posts);
    PyObject *result = resume(self, outcome) ? collect(&self->channel, posts, lengths) : NULL;
    free(posts);
    return leave_with(self, result);
}

METHOD(listen) {
    if (!takes(given, 0) || !enter(self))
        return NULL;
    self->channel.is_timed = false;
    return leave(self, (Outcome)channel_listen(&self->channel));
}

METHOD(allreduce) {
    Ticket ticket;
    Tensors tensors;
    bool has_ticket = given == 5;
    if (has_ticket ? !parse_ticket(args[3], args[4], &ticket) : !takes(given, 3))
        return NULL;
    PyObject *result = NULL;
    if (parse_tensors(args[0], args[1], args[2], &tensors) && can_reduce(&tensors) && enter(self)) {
        self->channel.is_timed |= has_ticket;
        result = leave(self, allreduce(&self->channel, has_ticket ? &ticket : NULL, tensors.items, tensors.count));
    }
    release_tensors(&tensors);
    return result;
}

METHOD(broadcast) {
    Tensors tensors;
    long root = takes(given, 4) ? PyLong_AsLong(args[3]) : -1;
    if (root < 0 || root >= self->channel.size)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "%ld is not a member", root);
    PyObject *result = NULL;
    if (parse_tensors(args[0], args[1], args[2], &tensors) && enter(self))
        result = leave(self, broadcast(&self->channel, tensors.items, tensors.count, (int)root));
    release_tensors(&tensors);
    return result;
}

METHOD(reducescatter) {
    Tensors tensors;
    size_t shares[self->channel.size];
    if (!takes(given, 4) || !parse_sizes(args[3], self->channel.size, shares))
        return NULL;
    PyObject *result = NULL;
    if (parse_tensors(args[0], args[1], args[2], &tensors) && takes((Py_ssize_t)tensors.count, 1) &&
        can_reduce(&tensors) && enter(self))
        result = leave(self, reducescatter(&self->channel, tensors.items, shares));
    release_tensors(&tensors);
    return result;
}

METHOD(allgather) {
    View source = {0}, target = {0};
    size_t shares[self->channel.size];
    PyObject *result = NULL;
    if (takes(given, 3) && parse_view(args[0], &source) && parse_view(args[1], &target) &&
        parse_sizes(args[2], self->channel.size, shares) && enter(self))
        result = leave(self, allgather(&self->channel, source, target, shares));
    free(source.strides);
    free(target.strides);
    return result;
}

METHOD(alltoall) {
    View source = {0}, target = {0};
    size_t sent[self->channel.size], received[self->channel.size];
    size_t longest = takes(given, 5) ? PyLong_AsSize_t(args[4]) : 0;
    PyObject *result = NULL;
    if (!PyErr_Occurred() && parse_view(args[0], &source) && parse_sizes(args[1], self->channel.size, sent) &&
        parse_view(args[2], &target) && parse_sizes(args[3], self->channel.size, received) && enter(self))
        result = leave(self, alltoall(&self->channel, source, sent, target, received, longest));
    free(source.strides);
    free(target.strides);
    return result;
}

static PyObject *method_wake(ChannelObject *self, PyObject *unused) {
    if (is_mapped(self))
        channel_wake(&self->channel);
    return Py_NewRef(Py_None);
}

static PyObject *method_abort(ChannelObject *self, PyObject *args) {
    int fault, culprit = self->channel.rank;
    if (!PyArg_ParseTuple(args, "i|i", &fault, &culprit))
        return NULL;
    if (!is_fault(fault))
        return PyErr_Format(PyExc_ValueError, "%d is not a cause", fault);
    if (is_mapped(self))
        channel_fail(&self->channel, (Fault)fault, culprit);
    return Py_NewRef(Py_None);
}

static PyObject *method_fault(ChannelObject *self, PyObject *unused) {
    int culprit = self->channel.rank;
    Fault fault = FAULT_SHUT_DOWN;
    if (is_mapped(self)) {
        channel_look_for_deaths(&self->channel);
        fault = channel_fault(&self->channel, &culprit);
    }
    return fault ? Py_BuildValue("(ii)", (int)fault, culprit) : Py_NewRef(Py_None);
}

static PyObject *method_close(ChannelObject *self, PyObject *unused) {
    if (is_mapped(self))
        channel_fail(&self->channel, FAULT_SHUT_DOWN, self->channel.rank);
    self->is_closing = true;
    if (!self->driver || !is_mapped(self))
        detach(self);
    return Py_NewRef(Py_None);
}

static PyObject *method_late_members(ChannelObject *self, PyObject *args) {
    unsigned steps_ahead = 0;
    if (!PyArg_ParseTuple(args, "|I", &steps_ahead))
        return NULL;
    PyObject *late = PyList_New(0);
    for (int rank = 0; late && is_mapped(self) && rank < self->channel.size; rank++) {
        if (channel_has_published(&self->channel, rank, self->channel.step + steps_ahead))
            continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(late, number))
            Py_CLEAR(late);
        Py_XDECREF(number);
    }
    return late;
}

static PyObject *method_waited(ChannelObject *self, PyObject *unused) {
    return PyFloat_FromDouble((double)atomic_load(&self->channel.waited_ns) * 1e-9);
}

static PyObject *method_shortcuts(ChannelObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(self->shortcuts);
}

static PyObject *new_channel(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int memory, rank, size, crowded;
    PyObject *on_wait;
    if (!PyArg_ParseTuple(args, "iiipO", &memory, &rank, &size, &crowded, &on_wait))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_MEMBERS)
        return PyErr_Format(PyExc_ValueError, "rank %d of %d: a host holds at most %d ranks", rank, size, MAX_MEMBERS);
    ChannelObject *self = (ChannelObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    int error = channel_attach(&self->channel, memory, rank, size);
    self->is_attached = true;
    self->generation = fork_generation;
    self->on_wait = Py_NewRef(on_wait);
    self->channel.crowded = crowded;
    self->channel.tick = tick;
    self->channel.tick_context = self;
    if (!error)
        return (PyObject *)self;
    Py_DECREF(self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static void free_channel(ChannelObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    detach(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef channel_methods[] = {
    ENTRY(agree, METH_FASTCALL),       ENTRY(exchange, METH_FASTCALL),
    ENTRY(listen, METH_FASTCALL),      ENTRY(allreduce, METH_FASTCALL),
    ENTRY(broadcast, METH_FASTCALL),   ENTRY(reducescatter, METH_FASTCALL),
    ENTRY(allgather, METH_FASTCALL),   ENTRY(alltoall, METH_FASTCALL),
    ENTRY(wake, METH_NOARGS),          ENTRY(abort, METH_VARARGS),
    ENTRY(fault, METH_NOARGS),         ENTRY(close, METH_NOARGS),
    ENTRY(late_members, METH_VARARGS), ENTRY(waited, METH_NOARGS),
    ENTRY(shortcuts, METH_NOARGS),     {0},
};

static PyType_Slot channel_slots[] = {
    {Py_tp_new, new_channel},
    {Py_tp_dealloc, free_channel},
    {Py_tp_methods, channel_methods},
    {0},
};

static PyType_Spec channel_spec = {"halay._native.Channel", sizeof(ChannelObject), 0, Py_TPFLAGS_DEFAULT,
                                   channel_slots};

int add_channels(PyObject *module) {
    if (pthread_atfork(NULL, NULL, after_fork)) {
        PyErr_NoMemory();
        return -1;
    }
    ChannelType = PyType_FromSpec(&channel_spec);
    ChannelFault = ChannelType ? PyErr_NewException("halay._native.ChannelFault", NULL, NULL) : NULL;
    return !ChannelFault || PyModule_AddObjectRef(module, "Channel", ChannelType) ||
           PyModule_AddObjectRef(module, "ChannelFault", ChannelFault);
}

/* halay._native.Channel. */
#ifndef HALAY_CHANNEL_OBJECT_H
#define HALAY_CHANNEL_OBJECT_H

#include "arguments.h"

typedef struct {
    PyObject_HEAD Channel channel;
    PyObject *on_wait;
    PyThreadState *driver; /* The thread inside a call, which has let go of the GIL. */
    unsigned generation;
    bool is_attached, is_closing;
    uint64_t shortcuts; /* How many calls took one. */
} ChannelObject;

extern PyObject *ChannelType;

/* Lets go of the GIL for a call into the core. */
bool enter(ChannelObject *self);
/* Takes the GIL back. False, with an exception, if the call failed. */
bool resume(ChannelObject *self, Outcome outcome);
/* Ends a call, and finishes a close() that came during it. */
PyObject *leave_with(ChannelObject *self, PyObject *result);
/* One bytes object for each member, from its slot or from `joined`. */
PyObject *collect(const Channel *channel, const char *joined, const size_t *lengths);

int add_channels(PyObject *module);

#endif

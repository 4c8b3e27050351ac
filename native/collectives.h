/* The collectives. Every member makes the same call, with the same sizes. */
#ifndef HALAY_COLLECTIVES_H
#define HALAY_COLLECTIVES_H

#include "kernels.h"
#include "rounds.h"
#include "view.h"

/* What all members know of a tensor. halay/_request.py packs the same fields. */
typedef struct {
    uint64_t bytes;
    uint32_t type, op;
    double prescale, postscale;
} Layout;

typedef struct {
    Layout layout;
    View source;  /* Without one, a member adds the operation's identity. */
    View target;  /* Without one, it drops the result. */
    size_t start; /* In the stream: see stream_lay_out(). */
} Tensor;

/* With a ticket, the first step also opens a round, and nothing is written unless all tickets agree. */
Outcome allreduce(Channel *channel, const Ticket *ticket, Tensor *tensors, size_t count);

Outcome broadcast(Channel *channel, Tensor *tensors, size_t count, int root);

/* These take a number of bytes for each member, in rank order. */
Outcome reducescatter(Channel *channel, const Tensor *tensor, const size_t *shares);
Outcome allgather(Channel *channel, View source, View target, const size_t *shares);
/* `longest` is the most that any member sends to any other. */
Outcome alltoall(Channel *channel, View source, const size_t *sent, View target, const size_t *received,
                 size_t longest);

#endif

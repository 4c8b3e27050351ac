/* One end of a connection between two members, for messages. Nothing here waits for long, except pipes_sleep().
 *
 * It carries frames both ways: a head of fixed size, and perhaps a body. Within a host they go through two rings in
 * shared memory, and the socket is only a doorbell and a sign of life. Between hosts they go through the socket.
 * One thread at a time may read or write, while others wait.
 */
#ifndef HALAY_PIPE_H
#define HALAY_PIPE_H

#include "channel.h"
#include "view.h"

#define HEAD_BYTES CACHE_LINE

typedef struct {
    struct Counters *counters;
    char *data;
    size_t capacity;
} Ring;

typedef struct {
    int socket;
    char *mapping; /* NULL between hosts. */
    Ring in, out;
    bool crowded;
    /* What the last read and the last write lacked. Waits look for no more than that. */
    atomic_bool wants_input, wants_room;
    _Atomic int ending; /* The Fault for which the other end has gone. What it sent can still be read. */
    /* These serve a socket that carries the frames. */
    char head[HEAD_BYTES], *scratch;
    size_t head_bytes;
} Pipe;

/* `memory` is -1 between hosts. The caller's ring is the large one. Neither descriptor is taken over. Returns 0 or
 * an errno. */
int pipe_open(Pipe *pipe, int socket, int memory, bool is_caller, bool crowded);
void pipe_release(Pipe *pipe);

/* These two go on from `done`, and return how far they got. If `lingers`, they wait a moment for an end that is
 * keeping up. A write counts the head too. A read into a view without a base drops the bytes. */
size_t pipe_write(Pipe *pipe, const char *head, View body, size_t bytes, size_t done, bool lingers);
size_t pipe_read(Pipe *pipe, View body, size_t bytes, size_t done, bool lingers);
bool pipe_read_head(Pipe *pipe, char *head);

/* True as soon as a pipe has what it wants, or `*counter` is no longer `seen`. */
bool pipes_spin(Pipe *const *pipes, size_t count, const _Atomic uint64_t *counter, uint64_t seen, int64_t limit_ns);
/* Until a pipe ends, one of `others` is readable or, if it `listens`, a pipe has what it wants. False if the time
 * passed first. For one thread only. */
bool pipes_sleep(Pipe *const *pipes, size_t count, const int *others, size_t other_count, int milliseconds,
                 bool listens);

#endif

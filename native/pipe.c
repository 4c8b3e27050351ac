#include "pipe.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "spin.h"

#define COUNTERS_BYTES 4096
#define LARGE_RING (512 * 1024)
#define SMALL_RING (16 * 1024)
#define MAPPED_BYTES (COUNTERS_BYTES + LARGE_RING + SMALL_RING)
/* The reader starts on one chunk while the writer fills the next. */
#define CHUNK (32 * 1024)
#define SCRATCH_BYTES (128 * 1024)
#define LINGER_NS 100000
/* A call ends after this much, so that other pipes, threads and signals get their turn. */
#define LINGERING_BUDGET (16 * 1024 * 1024)

/* Both count from the start, in whole cache lines: a body is padded. */
struct Counters {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t written;
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t taken;
    /* These describe the ring's writer, and seldom change. */
    _Alignas(2 * CACHE_LINE) atomic_bool is_asleep;
    _Atomic int core;
};

static size_t padded(size_t bytes) {
    return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

static size_t filled(const Ring *ring) {
    return atomic_load(&ring->counters->written) - atomic_load(&ring->counters->taken);
}

/* A sleeper says so before its last look, and this looks after its change. So one of the two sees the other. */
static void publish(Pipe *pipe, _Atomic uint64_t *counter, uint64_t value) {
    int core = sched_getcpu();
    if (atomic_load_explicit(&pipe->out.counters->core, memory_order_relaxed) != core)
        atomic_store_explicit(&pipe->out.counters->core, core, memory_order_relaxed);
    atomic_store(counter, value);
    if (atomic_load(&pipe->in.counters->is_asleep) && atomic_exchange(&pipe->in.counters->is_asleep, false))
        send(pipe->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void note_ending(Pipe *pipe, int error) {
    int none = FAULT_NONE;
    bool has_hung_up = !error || error == ECONNRESET || error == EPIPE;
    atomic_compare_exchange_strong(&pipe->ending, &none, has_hung_up ? FAULT_DIED : FAULT_UNREACHABLE);
}

/* From what send() or recv() returned. */
static size_t moved_by(Pipe *pipe, ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        note_ending(pipe, result ? errno : 0);
    return result > 0 ? (size_t)result : 0;
}

static size_t write_ring(Pipe *pipe, const char *head, View body, size_t bytes, size_t done) {
    Ring *ring = &pipe->out;
    uint64_t at = atomic_load(&ring->counters->written);
    size_t room = ring->capacity - filled(ring), head_bytes = done ? 0 : HEAD_BYTES;
    if (!room)
        return 0;
    memcpy(ring->data + at % ring->capacity, head, head_bytes);
    at += head_bytes;
    size_t offset = done + head_bytes - HEAD_BYTES, position = at % ring->capacity;
    size_t part = smaller(window(bytes, offset, CHUNK), smaller(room - head_bytes, ring->capacity - position));
    view_read(body, offset, part, ring->data + position);
    publish(pipe, &ring->counters->written, at + padded(part));
    return head_bytes + part;
}

static size_t read_ring(Pipe *pipe, View body, size_t bytes, size_t done) {
    Ring *ring = &pipe->in;
    uint64_t at = atomic_load(&ring->counters->taken);
    size_t position = at % ring->capacity;
    size_t part = smaller(window(bytes, done, CHUNK), smaller(filled(ring), ring->capacity - position));
    if (body.base)
        view_write(body, done, part, ring->data + position);
    if (part)
        publish(pipe, &ring->counters->taken, at + padded(part));
    return part;
}

static size_t write_socket(Pipe *pipe, const char *head, View body, size_t bytes, size_t done) {
    size_t head_done = smaller(done, HEAD_BYTES), offset = done - head_done;
    size_t part = window(bytes, offset, body.strides ? SCRATCH_BYTES : LARGE_RING);
    if (body.strides)
        view_read(body, offset, part, pipe->scratch);
    struct iovec parts[] = {{(char *)head + head_done, HEAD_BYTES - head_done},
                            {body.strides || !part ? pipe->scratch : body.base + offset, part}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    return moved_by(pipe, sendmsg(pipe->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

static size_t read_socket(Pipe *pipe, View body, size_t bytes, size_t done) {
    bool is_direct = body.base && !body.strides;
    size_t most = window(bytes, done, is_direct ? LARGE_RING : SCRATCH_BYTES);
    size_t part = moved_by(pipe, recv(pipe->socket, is_direct ? body.base + done : pipe->scratch, most, MSG_DONTWAIT));
    if (body.strides)
        view_write(body, done, part, pipe->scratch);
    return part;
}

/* It reads if there is no `head`. */
static size_t move(Pipe *pipe, const char *head, View body, size_t bytes, size_t done, bool lingers) {
    atomic_bool *wants = head ? &pipe->wants_room : &pipe->wants_input;
    size_t total = head ? HEAD_BYTES + bytes : bytes, began = done;
    bool has_lingered = false;
    while (done < total && done - began < (lingers ? LINGERING_BUDGET : LARGE_RING)) {
        size_t part = head ? (pipe->mapping ? write_ring : write_socket)(pipe, head, body, bytes, done)
                           : (pipe->mapping ? read_ring : read_socket)(pipe, body, bytes, done);
        done += part;
        if (!part) {
            atomic_store(wants, true);
            if (!lingers || done == began || has_lingered || !pipes_spin(&pipe, 1, NULL, 0, LINGER_NS))
                break;
        }
        has_lingered = !part;
    }
    atomic_store_explicit(wants, done < total, memory_order_relaxed);
    return done;
}

size_t pipe_write(Pipe *pipe, const char *head, View body, size_t bytes, size_t done, bool lingers) {
    return move(pipe, head, body, bytes, done, lingers);
}

size_t pipe_read(Pipe *pipe, View body, size_t bytes, size_t done, bool lingers) {
    return move(pipe, NULL, body, bytes, done, lingers);
}

bool pipe_read_head(Pipe *pipe, char *head) {
    pipe->head_bytes = pipe_read(pipe, (View){pipe->head, NULL}, HEAD_BYTES, pipe->head_bytes, false);
    if (pipe->head_bytes < HEAD_BYTES)
        return false;
    memcpy(head, pipe->head, HEAD_BYTES);
    pipe->head_bytes = 0;
    return true;
}

static short wanted_events(const Pipe *pipe) {
    return (short)((atomic_load(&pipe->wants_input) ? POLLIN : 0) | (atomic_load(&pipe->wants_room) ? POLLOUT : 0));
}

static bool has_news(const Pipe *pipe) {
    short wanted = wanted_events(pipe);
    if (!pipe->mapping)
        return wanted && !atomic_load(&pipe->ending) && poll(&(struct pollfd){pipe->socket, wanted, 0}, 1, 0) > 0;
    return (wanted & POLLIN && filled(&pipe->in)) || (wanted & POLLOUT && filled(&pipe->out) < pipe->out.capacity);
}

bool pipes_spin(Pipe *const *pipes, size_t count, const _Atomic uint64_t *counter, uint64_t seen, int64_t limit_ns) {
    bool is_in_the_way = false;
    int core = sched_getcpu();
    for (size_t index = 0; index < count; index++)
        is_in_the_way |= pipes[index]->crowded || !pipes[index]->mapping || pipes[index]->in.counters->core == core;
    for (int64_t began = now_ns(), waited = 0; waited < limit_ns; waited = now_ns() - began) {
        for (size_t index = 0; index < count; index++)
            if (has_news(pipes[index]))
                return true;
        if (counter && atomic_load(counter) != seen)
            return true;
        if (is_in_the_way || waited > SPIN_NS)
            sched_yield();
        else
            relax();
    }
    return false;
}

/* A zero is the doorbell. Any other byte is the Fault with which the other end leaves. */
static void hear_bell(Pipe *pipe) {
    char bytes[64];
    for (size_t count; (count = moved_by(pipe, recv(pipe->socket, bytes, sizeof bytes, MSG_DONTWAIT)));)
        if (is_fault(bytes[count - 1]))
            atomic_store(&pipe->ending, bytes[count - 1]);
}

bool pipes_sleep(Pipe *const *pipes, size_t count, const int *others, size_t other_count, int milliseconds,
                 bool listens) {
    struct pollfd watched[count + other_count + 1];
    bool is_ready = false;
    for (size_t index = 0; index < count; index++) {
        Pipe *pipe = pipes[index];
        short wanted = listens ? wanted_events(pipe) : 0;
        watched[index] = (struct pollfd){pipe->socket, (short)(pipe->mapping ? POLLIN : POLLRDHUP | wanted), 0};
        if (pipe->mapping && wanted) {
            atomic_store(&pipe->out.counters->is_asleep, true);
            is_ready |= has_news(pipe);
        }
        is_ready |= atomic_load(&pipe->ending) != FAULT_NONE;
    }
    for (size_t index = 0; index < other_count; index++)
        watched[count + index] = (struct pollfd){others[index], POLLIN, 0};
    is_ready |= poll(watched, count + other_count, is_ready ? 0 : milliseconds) != 0;
    for (size_t index = 0; index < count; index++) {
        Pipe *pipe = pipes[index];
        if (pipe->mapping && listens)
            atomic_store(&pipe->out.counters->is_asleep, false);
        if (pipe->mapping && watched[index].revents) {
            hear_bell(pipe);
        } else if (watched[index].revents & ~(POLLIN | POLLOUT)) {
            int error = 0;
            getsockopt(pipe->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
            note_ending(pipe, error);
        }
    }
    return is_ready;
}

int pipe_open(Pipe *pipe, int socket, int memory, bool is_caller, bool crowded) {
    *pipe = (Pipe){.socket = socket, .crowded = crowded};
    if (memory < 0)
        return (pipe->scratch = malloc(SCRATCH_BYTES)) ? 0 : ENOMEM;
    int error = reserve_pages(memory, MAPPED_BYTES);
    if (error)
        return error;
    char *mapping = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memory, 0);
    if (mapping == MAP_FAILED)
        return errno;
    struct Counters *counters = (struct Counters *)mapping;
    Ring large = {counters, mapping + COUNTERS_BYTES, LARGE_RING};
    Ring small = {counters + 1, large.data + LARGE_RING, SMALL_RING};
    pipe->mapping = mapping;
    pipe->out = is_caller ? large : small;
    pipe->in = is_caller ? small : large;
    return 0;
}

void pipe_release(Pipe *pipe) {
    if (pipe->mapping)
        munmap(pipe->mapping, MAPPED_BYTES);
    free(pipe->scratch);
}

/* The memory that a process set shares, and the one way in which its members wait for each other.
 *
 * Members move in numbered steps. In a step each fills its own slot, publishes it, waits until all have
 * published, and reads the others' slots. A member has two slots and uses them in turn: nobody can begin
 * step n + 2 before everybody has published n + 1 and so has finished reading n. No second barrier is needed.
 */
#ifndef HALAY_CHANNEL_H
#define HALAY_CHANNEL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHE_LINE 64
#define MAX_MEMBERS 4096

/* Why a channel ended. The first fault stays for good, and every member reports the same one. */
typedef enum {
    FAULT_NONE,
    FAULT_DIED,
    FAULT_EXITED,
    FAULT_SHUT_DOWN,
    FAULT_INTERRUPTED,
    FAULT_FAILED,
    FAULT_STALLED,
    FAULT_UNREACHABLE,
    FAULT_FROZEN,
    FAULT_COUNT,
} Fault;

static inline bool is_fault(int number) {
    return number > FAULT_NONE && number < FAULT_COUNT;
}

/* Stands for one request: equal tickets mean equal requests. */
typedef struct {
    uint8_t digest[16];
    uint64_t label;
} Ticket;

typedef struct {
    _Atomic uint32_t step;
    _Atomic int32_t core; /* Where its owner ran then. */
    /* These three are set in the step that opens a round. */
    uint32_t has_ticket;
    uint64_t length;
    Ticket ticket;
    _Alignas(CACHE_LINE) char data[];
} Slot;

/* Called about every 100 ms of a wait, and after a signal. Returning false ends the channel. */
typedef bool (*Tick)(void *context, double seconds_waited);

typedef struct {
    struct Shared *shared;
    char *slots;
    size_t mapped_bytes;
    size_t capacity; /* Of a slot's data. */
    char *scratch;   /* Private, of the same capacity. */
    int memory;
    int rank, size;
    bool crowded; /* There are more ranks than cores, so spinning would keep a peer from running. */
    uint32_t step;
    int awaited; /* All members before this one have published the step. */
    atomic_bool woken;
    bool is_timed; /* Whether waits add to `waited_ns`, which any thread may read. */
    _Atomic int64_t waited_ns;
    Tick tick;
    void *tick_context;
} Channel;

/* Turns a later SIGBUS into an error now. Returns 0 or an errno. */
int reserve_pages(int memory, size_t bytes);

/* Takes over `memory`. Returns 0 or an errno. All members must attach before any takes a step. */
int channel_attach(Channel *channel, int memory, int rank, int size);
void channel_detach(Channel *channel);

/* This member's slot for the next step, or NULL after a fault. */
Slot *channel_begin(Channel *channel);
/* Publishes that slot and waits for the others'. False after a fault. */
bool channel_step(Channel *channel);

/* Sleeps until a peer begins a round (1), channel_wake() is called (0), or there is a fault (-1). */
int channel_listen(Channel *channel);
void channel_wake(Channel *channel);

void channel_fail(Channel *channel, Fault fault, int culprit);
/* Records a fault if a member has died. Waits do this by themselves. */
void channel_look_for_deaths(Channel *channel);
Fault channel_fault(const Channel *channel, int *culprit);

static inline Slot *channel_slot_at(const Channel *channel, int rank, uint32_t step) {
    return (Slot *)(channel->slots + ((size_t)rank * 2 + (step & 1)) * (sizeof(Slot) + channel->capacity));
}

/* What `rank` published in the last step. A member may write an answer over the part that only it reads. */
static inline Slot *channel_slot(const Channel *channel, int rank) {
    return channel_slot_at(channel, rank, channel->step);
}

static inline bool channel_has_published(const Channel *channel, int rank, uint32_t step) {
    return atomic_load(&channel_slot_at(channel, rank, step)->step) == step;
}

/* The part of a slot that is meant for one member, where each gets its own. */
static inline size_t channel_lane(const Channel *channel) {
    return channel->capacity / (size_t)channel->size / CACHE_LINE * CACHE_LINE;
}

static inline size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* How much of `total` lies in the window of `width` bytes at `offset`. */
static inline size_t window(size_t total, size_t offset, size_t width) {
    return offset < total ? smaller(total - offset, width) : 0;
}

#endif

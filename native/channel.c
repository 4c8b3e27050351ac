#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "spin.h"

#define HEADER_BYTES 4096
/* Small slots stay in cache. They grow with the set, so that each member's lane is still worth a step. */
#define MIN_CAPACITY (256 * 1024)
#define LANE_BYTES (8 * 1024)
#define MAX_CAPACITY (1024 * 1024)

/* Waking from a futex can take longer than a step, after which the two sides put each other to sleep in turn.
 * So a wait goes on yielding for a while, which leaves the core to anything else that wants it. */
#define YIELD_NS 2000000
#define TICK_NS 100000000

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} Bell;

struct Shared {
    _Atomic uint64_t fault; /* The culprit in the high half, the Fault in the low. */
    _Atomic int64_t last_sweep;
    Bell step_complete;
    Bell round_open;
};

/* A sleeper counts itself before its last look, and a ringer looks after its change. All of these accesses
 * are sequentially consistent, so one of the two sees the other. */
static void ring(Bell *bell) {
    if (atomic_load(&bell->sleepers)) {
        atomic_fetch_add(&bell->rings, 1);
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* Each member holds a POSIX lock on one byte. The kernel drops it when the process ends, however it ends,
 * and a forked child doesn't inherit it. Closing any other descriptor of the memory would drop it too. */
static struct flock life_sign(int rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

void channel_look_for_deaths(Channel *channel) {
    for (int rank = 0; rank < channel->size; rank++) {
        struct flock sign = life_sign(rank);
        if (rank != channel->rank && fcntl(channel->memory, F_OFD_GETLK, &sign) == 0 && sign.l_type == F_UNLCK)
            channel_fail(channel, FAULT_DIED, rank);
    }
}

/* The kernel walks all locks to answer for one, so a look costs the square of the members. One sleeper does it for
 * all. Its fault wakes the rest. */
static void sweep_if_due(Channel *channel, int64_t now) {
    int64_t last = atomic_load(&channel->shared->last_sweep);
    if (llabs(now - last) >= TICK_NS / 2 && atomic_compare_exchange_strong(&channel->shared->last_sweep, &last, now))
        channel_look_for_deaths(channel);
}

static bool is_faulty(const Channel *channel) {
    return atomic_load(&channel->shared->fault) != 0;
}

static bool is_step_complete(Channel *channel) {
    for (; channel->awaited < channel->size; channel->awaited++)
        if (!channel_has_published(channel, channel->awaited, channel->step))
            return false;
    return true;
}

static bool is_round_open(const Channel *channel) {
    for (int rank = 0; rank < channel->size; rank++)
        if (channel_has_published(channel, rank, channel->step + 1))
            return true;
    return false;
}

static bool has_news(Channel *channel) {
    return atomic_load(&channel->woken) || is_round_open(channel);
}

/* On a busy machine the scheduler may put two ranks on one core, however many there are. */
static bool shares_core(const Channel *channel) {
    int core = sched_getcpu();
    for (int rank = 0; rank < channel->size; rank++) {
        const Slot *last = channel_slot_at(channel, rank, channel->step - 1);
        if (rank != channel->rank && atomic_load_explicit(&last->core, memory_order_relaxed) == core)
            return true;
    }
    return false;
}

typedef bool (*Condition)(Channel *);

typedef struct {
    int64_t began, last_look;
} Wait;

static Wait begin_wait(void) {
    int64_t now = now_ns();
    return (Wait){now, now};
}

/* Returns how long the wait has lasted. The total comes from these looks alone, so a quick step pays for none. */
static inline int64_t look_at_clock(Channel *channel, Wait *wait) {
    int64_t now = now_ns(), total = atomic_load_explicit(&channel->waited_ns, memory_order_relaxed);
    if (channel->is_timed)
        atomic_store_explicit(&channel->waited_ns, total + now - wait->last_look, memory_order_relaxed);
    wait->last_look = now;
    return now - wait->began;
}

static inline bool poll_until(Channel *channel, Condition is_met, Wait *wait, int64_t limit_ns) {
    bool is_in_the_way = channel->crowded || shares_core(channel);
    for (int64_t waited = 0; waited < limit_ns; waited = look_at_clock(channel, wait)) {
        if (is_in_the_way || waited > SPIN_NS) {
            sched_yield();
            if (is_met(channel)) {
                look_at_clock(channel, wait); /* The core may have been away for long. */
                return true;
            }
            continue;
        }
        for (int spin = 0; spin < 32; spin++) {
            if (is_met(channel))
                return true;
            relax();
        }
    }
    return false;
}

static bool sleep_until(Channel *channel, Condition is_met, Bell *bell, Wait *wait) {
    int64_t last_tick = 0;
    for (;;) {
        atomic_fetch_add(&bell->sleepers, 1);
        uint32_t rings = atomic_load(&bell->rings);
        /* The fault is read first: a peer that finished this step and then left has not failed it. */
        bool faulty = is_faulty(channel), met = is_met(channel), signalled = false;
        if (!faulty && !met) {
            struct timespec timeout = {.tv_nsec = TICK_NS};
            signalled = syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &timeout, NULL, 0) && errno == EINTR;
        }
        atomic_fetch_sub(&bell->sleepers, 1);
        if (met || faulty)
            return met;
        int64_t waited = look_at_clock(channel, wait);
        if (signalled || waited - last_tick >= TICK_NS) {
            last_tick = waited;
            sweep_if_due(channel, wait->last_look);
            if (!channel->tick(channel->tick_context, (double)waited * 1e-9)) {
                channel_fail(channel, FAULT_INTERRUPTED, channel->rank);
                return false;
            }
        }
    }
}

int reserve_pages(int memory, size_t bytes) {
    int error;
    do
        error = posix_fallocate(memory, 0, (off_t)bytes);
    while (error == EINTR);
    return error;
}

int channel_attach(Channel *channel, int memory, int rank, int size) {
    size_t capacity = smaller((size_t)size * LANE_BYTES, MAX_CAPACITY);
    if (capacity < MIN_CAPACITY)
        capacity = MIN_CAPACITY;
    *channel = (Channel){.memory = memory, .rank = rank, .size = size, .capacity = capacity};
    channel->mapped_bytes = HEADER_BYTES + (size_t)size * 2 * (sizeof(Slot) + capacity);

    int error = reserve_pages(memory, channel->mapped_bytes);
    if (error)
        return error;
    struct flock sign = life_sign(rank);
    if (fcntl(memory, F_SETLK, &sign))
        return errno;
    void *mapping = mmap(NULL, channel->mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (mapping == MAP_FAILED)
        return errno;
    channel->shared = mapping;
    channel->slots = (char *)mapping + HEADER_BYTES;
    if (madvise(mapping, channel->mapped_bytes, MADV_DONTFORK))
        return errno;
    channel->scratch = aligned_alloc(CACHE_LINE, capacity);
    return channel->scratch ? 0 : ENOMEM;
}

void channel_detach(Channel *channel) {
    if (channel->shared)
        munmap(channel->shared, channel->mapped_bytes);
    free(channel->scratch);
    close(channel->memory);
    channel->shared = NULL;
}

Slot *channel_begin(Channel *channel) {
    return is_faulty(channel) ? NULL : channel_slot_at(channel, channel->rank, channel->step + 1);
}

bool channel_step(Channel *channel) {
    uint32_t step = ++channel->step;
    Slot *slot = channel_slot_at(channel, channel->rank, step);
    atomic_store_explicit(&slot->core, sched_getcpu(), memory_order_relaxed);
    atomic_store(&slot->step, step);
    channel->awaited = 0;
    ring(&channel->shared->round_open);
    /* Only the last to arrive rings, so a step wakes each sleeper once. */
    if (is_step_complete(channel)) {
        ring(&channel->shared->step_complete);
        return true;
    }
    Wait wait = begin_wait();
    return poll_until(channel, is_step_complete, &wait, YIELD_NS) ||
           sleep_until(channel, is_step_complete, &channel->shared->step_complete, &wait);
}

int channel_listen(Channel *channel) {
    Wait wait = begin_wait();
    if (!poll_until(channel, has_news, &wait, SPIN_NS) &&
        !sleep_until(channel, has_news, &channel->shared->round_open, &wait))
        return -1;
    atomic_store(&channel->woken, false);
    return is_round_open(channel);
}

void channel_wake(Channel *channel) {
    atomic_store(&channel->woken, true);
    ring(&channel->shared->round_open);
}

void channel_fail(Channel *channel, Fault fault, int culprit) {
    uint64_t none = 0;
    atomic_compare_exchange_strong(&channel->shared->fault, &none, (uint64_t)culprit << 32 | fault);
    ring(&channel->shared->step_complete);
    ring(&channel->shared->round_open);
}

Fault channel_fault(const Channel *channel, int *culprit) {
    uint64_t fault = atomic_load(&channel->shared->fault);
    *culprit = (int)(fault >> 32);
    return (Fault)(uint32_t)fault;
}

/* Runs the protocol with threads in place of processes. They share one mapping, because the thread sanitizer
 * tells memory apart by address. Exits with 0 if every result is right. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "collectives.h"

#define MOST 5
#define CHECK(condition)                                                                                               \
    if (!(condition))                                                                                                  \
    fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)

static int rounds;

static int32_t value(int rank, size_t index, int round) {
    return (int32_t)(index % 1009) * (rank + 1) + round;
}

/* Exactly as long as asked, so that the address sanitizer sees any overrun. */
static int32_t *filled(int rank, size_t count, int round) {
    int32_t *data = malloc(count * sizeof *data);
    for (size_t index = 0; index < count; index++)
        data[index] = value(rank, index, round);
    return data;
}

static Tensor tensor_of(int32_t *source, int32_t *target, size_t count) {
    return (Tensor){{count * 4, TYPE_INT32, OP_SUM, 1, 1}, {(char *)source, NULL}, {(char *)target, NULL}, 0};
}

static int32_t total(int size, size_t index, int round) {
    int32_t sum = 0;
    for (int rank = 0; rank < size; rank++)
        sum += value(rank, index, round);
    return sum;
}

static void try_allreduce(Channel *channel, size_t count, int round) {
    int32_t *first = filled(channel->rank, count, round), *second = filled(channel->rank, 3, round);
    Tensor tensors[] = {tensor_of(first, first, count), tensor_of(second, second, 3)};
    CHECK(allreduce(channel, &(Ticket){.label = (uint64_t)round}, tensors, 2) == OUTCOME_DONE);
    for (size_t index = 0; index < count; index++)
        CHECK(first[index] == total(channel->size, index, round));
    CHECK(second[2] == total(channel->size, 2, round));
    free(first), free(second);
}

/* Rank 0 comes with a ticket that nobody shares. The others sleep until it does, and answer in full. */
static void try_void_round(Channel *channel, size_t count, int round) {
    int32_t *data = filled(channel->rank, count + 1, round);
    if (channel->rank == 0 && channel->size > 1) {
        Tensor tensor = tensor_of(data, data, count + 1);
        CHECK(allreduce(channel, &(Ticket){.label = 1}, &tensor, 1) == OUTCOME_VOID);
    } else if (channel->size > 1) {
        channel_wake(channel);
        while (channel_listen(channel) == 0)
            ;
    }
    size_t lengths[MOST];
    char *posts;
    size_t length = count * 4 * (size_t)channel->rank / MOST / 4 * 4 + 4;
    CHECK(round_exchange(channel, (char *)data, length, lengths, &posts) == OUTCOME_DONE);
    int32_t *post = (int32_t *)posts;
    for (int rank = 0; rank < channel->size; post += lengths[rank++] / 4)
        for (size_t index = 0; index < lengths[rank] / 4; index++)
            CHECK(post[index] == value(rank, index, round));
    free(posts), free(data);
}

static void try_broadcast(Channel *channel, size_t count, int round) {
    int root = round % channel->size;
    int32_t *data = filled(channel->rank, count, round);
    Tensor tensor = tensor_of(data, data, count);
    CHECK(round_agree(channel, &(Ticket){.label = 2}, "", 0) == OUTCOME_DONE);
    CHECK(broadcast(channel, &tensor, 1, root) == OUTCOME_DONE);
    for (size_t index = 0; index < count; index++)
        CHECK(data[index] == value(root, index, round));
    free(data);
}

/* Each is in place, as torch.distributed allows. */
static void try_equal_shares(Channel *channel, size_t count, int round) {
    size_t size = (size_t)channel->size, me = (size_t)channel->rank, share = count / size, shares[MOST];
    for (size_t rank = 0; rank < size; rank++)
        shares[rank] = share * 4;
    int32_t *data = filled(channel->rank, share * size, round), *own = data + me * share;
    View whole = {(char *)data, NULL};

    CHECK(alltoall(channel, whole, shares, whole, shares, share * 4) == OUTCOME_DONE);
    for (size_t index = 0; index < share * size; index++)
        CHECK(data[index] == value((int)(index / share), me * share + index % share, round));
    CHECK(allgather(channel, (View){(char *)own, NULL}, whole, shares) == OUTCOME_DONE);
    for (size_t index = 0; index < share * size; index++)
        CHECK(data[index] == value((int)(index / share), index, round));
    Tensor tensor = tensor_of(data, own, share * size);
    CHECK(reducescatter(channel, &tensor, shares) == OUTCOME_DONE);
    for (size_t index = 0; index < share; index++)
        CHECK(own[index] == channel->size * value(channel->rank, me * share + index, round));
    free(data);
}

/* The values of `filled`, as a joined view of up to 40 buffers, some of them empty, or as a plain one. */
static View in_parts(int rank, size_t count, int round, unsigned *seed) {
    int32_t *data = filled(rank, count, round);
    if (rand_r(seed) % 3 == 0)
        return (View){(char *)data, NULL};
    int parts = 1 + rand_r(seed) % 40;
    View view = {NULL, calloc(1, sizeof(Strides) + (size_t)parts * sizeof(Axis))};
    view.strides->count = parts;
    for (size_t part = 0, start = 0, length; part < (size_t)parts; part++, start += length) {
        length = rand_r(seed) % 4 ? (size_t)rand_r(seed) % ((count - start) / 4 + 1) : 0;
        length = part + 1 < (size_t)parts ? length : count - start;
        char *buffer = memcpy(malloc(length * 4), data + start, length * 4);
        view.base = part ? view.base : buffer;
        view.strides->axes[part] = (Axis){(int64_t)(start + length) * 4, (intptr_t)buffer - (intptr_t)view.base};
    }
    free(data);
    return view;
}

/* Frees the view, and returns its elements, found without the code under test. */
static int32_t *flattened(View view, size_t count) {
    if (!view.strides)
        return (int32_t *)view.base;
    char *flat = malloc(count * 4);
    for (int64_t part = 0, start = 0; part < view.strides->count; start = view.strides->axes[part++].length) {
        char *buffer = (char *)((intptr_t)view.base + view.strides->axes[part].stride);
        memcpy(flat + start, buffer, (size_t)(view.strides->axes[part].length - start));
        free(buffer);
    }
    free(view.strides);
    return (int32_t *)flat;
}

static void try_unequal_shares(Channel *channel, size_t count, int round) {
    int size = channel->size, me = channel->rank;
    unsigned shared_seed = (unsigned)round, own_seed = (unsigned)(round * MOST + me);
    size_t bytes[MOST][MOST], starts[MOST][MOST + 1] = {0}, received[MOST], longest = 0, incoming = 0;
    for (int from = 0; from < size; from++) {
        for (int to = 0; to < size; to++) {
            size_t length = rand_r(&shared_seed) % 4 ? (size_t)rand_r(&shared_seed) % (count / 2 + 1) : 0;
            bytes[from][to] = length * 4;
            starts[from][to + 1] = starts[from][to] + length;
            longest = length > longest ? length : longest;
        }
        received[from] = bytes[from][me];
        incoming += received[from] / 4;
    }
    /* The other two calls take rank 0's shares. */
    size_t *shares = bytes[0], *first = starts[0], own = shares[me] / 4;
    size_t counts[][2] = {{starts[me][size], incoming}, {own, first[size]}, {first[size], own}};
    for (int call = 0; call < 3; call++) {
        View source = in_parts(me, counts[call][0], round, &own_seed);
        View target = in_parts(0, counts[call][1], -1, &own_seed);
        Tensor tensor = {{first[size] * 4, TYPE_INT32, OP_SUM, 1, 1}, source, target, 0};
        CHECK((call == 0   ? alltoall(channel, source, bytes[me], target, received, longest * 4)
               : call == 1 ? allgather(channel, source, target, shares)
                           : reducescatter(channel, &tensor, shares)) == OUTCOME_DONE);
        int32_t *result = flattened(target, counts[call][1]), *next = result;
        for (int rank = 0; call < 2 && rank < size; rank++)
            for (size_t index = 0; index < (call ? shares : received)[rank] / 4; index++)
                CHECK(*next++ == value(rank, (call ? 0 : starts[rank][me]) + index, round));
        for (size_t index = 0; call == 2 && index < own; index++)
            CHECK(result[index] == total(size, first[me] + index, round));
        free(result), free(flattened(source, counts[call][0]));
    }
}

static void *member(void *argument) {
    Channel *channel = argument;
    void (*tries[])(Channel *, size_t, int) = {try_allreduce, try_void_round, try_broadcast, try_equal_shares,
                                               try_unequal_shares};
    unsigned shared_seed = 1, own_seed = (unsigned)channel->rank;
    for (int round = 0; round < rounds; round++) {
        int choice = rand_r(&shared_seed) % 5, most = 300 << rand_r(&shared_seed) % 11;
        if (rand_r(&own_seed) % 32 == 0)
            usleep(4000); /* Long enough for the others to fall asleep. */
        tries[choice](channel, (size_t)(rand_r(&shared_seed) % most), round);
    }

    /* The last member leaves, which must end the others' waits and not their finished steps. */
    int culprit;
    if (channel->rank == channel->size - 1)
        channel_fail(channel, FAULT_EXITED, channel->rank);
    CHECK(round_agree(channel, &(Ticket){0}, "", 0) == OUTCOME_FAULT);
    CHECK(channel_fault(channel, &culprit) == FAULT_EXITED && culprit == channel->size - 1);
    return NULL;
}

static bool keep_waiting(void *context, double seconds) {
    (void)context;
    return seconds < 60;
}

int main(int argc, char **argv) {
    rounds = argc > 1 ? atoi(argv[1]) : 100;
    kernels_select(NULL);
    for (int size = 1; size <= MOST; size++) {
        Channel mapped, channels[MOST];
        pthread_t threads[MOST];
        int memory = memfd_create("test", 0);
        CHECK(channel_attach(&mapped, memory, 0, size) == 0);
        CHECK(fcntl(memory, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_len = size}) == 0);
        for (int rank = 0; rank < size; rank++) {
            channels[rank] = mapped;
            channels[rank].rank = rank;
            channels[rank].crowded = size > 3 || rank == 0;
            channels[rank].tick = keep_waiting;
            channels[rank].scratch = malloc(mapped.capacity);
            CHECK(pthread_create(&threads[rank], NULL, member, &channels[rank]) == 0);
        }
        for (int rank = 0; rank < size; rank++) {
            pthread_join(threads[rank], NULL);
            free(channels[rank].scratch);
        }
        channel_detach(&mapped);
    }
    puts("ok");
}

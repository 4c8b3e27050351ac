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

static void try_the_ragged_ones(Channel *channel, size_t count, int round) {
    size_t size = (size_t)channel->size, me = (size_t)channel->rank, share = count / size, shares[MOST];
    for (size_t rank = 0; rank < size; rank++)
        shares[rank] = share * 4;
    int32_t *data = filled(channel->rank, share * size, round), *result = filled(0, share * size, 0);
    View source = {(char *)data, NULL}, target = {(char *)result, NULL};

    CHECK(alltoall(channel, source, shares, target, shares, share * 4) == OUTCOME_DONE);
    for (size_t index = 0; index < share * size; index++)
        CHECK(result[index] == value((int)(index / share), me * share + index % share, round));
    CHECK(allgather(channel, source, target, shares) == OUTCOME_DONE);
    for (size_t index = 0; index < share * size; index++)
        CHECK(result[index] == value((int)(index / share), index % share, round));
    Tensor tensor = tensor_of(data, result, share * size);
    CHECK(reducescatter(channel, &tensor, shares) == OUTCOME_DONE);
    for (size_t index = 0; index < share; index++)
        CHECK(result[index] == total(channel->size, me * share + index, round));
    free(data), free(result);
}

static void *member(void *argument) {
    Channel *channel = argument;
    void (*tries[])(Channel *, size_t, int) = {try_allreduce, try_void_round, try_broadcast, try_the_ragged_ones};
    unsigned shared_seed = 1, own_seed = (unsigned)channel->rank;
    for (int round = 0; round < rounds; round++) {
        int choice = rand_r(&shared_seed) % 4, most = 300 << rand_r(&shared_seed) % 11;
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

/* The collectives that only move bytes. */
#include "lanes.h"
#include "stream.h"

#define SHORTEST_BROADCAST_CHUNK (16 * 1024)

Outcome broadcast(Channel *channel, Tensor *tensors, size_t count, int root) {
    Stream stream = stream_lay_out(tensors, count);
    /* The root fills one slot while the others empty the one before, so short chunks start them sooner. */
    size_t chunk = smaller(stream.bytes / 4 / CACHE_LINE * CACHE_LINE, channel->capacity / 4);
    if (chunk < SHORTEST_BROADCAST_CHUNK)
        chunk = SHORTEST_BROADCAST_CHUNK;
    for (size_t begin = 0; begin < stream.bytes; begin += chunk) {
        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        if (channel->rank == root) {
            FOR_EACH_PIECE(piece, stream, begin, chunk) {
                view_read(piece.tensor->source, piece.offset, piece.bytes, slot->data + piece.position);
            }
        }
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        stream_unpack(stream, begin, chunk, channel_slot(channel, root)->data);
    }
    return OUTCOME_DONE;
}

/* Sends each member the `sent` bytes of the source at `starts`, and lays what comes end to end in the target. */
static Outcome swap(Channel *channel, View source, const size_t *starts, const size_t *sent, View target,
                    const size_t *received, size_t longest) {
    int me = channel->rank;
    size_t width = lanes_width(channel, longest), own_start = start_of(received, me);
    for (size_t turn = 0, offset = 0; offset < longest; turn++, offset += width) {
        if (!channel_begin(channel))
            return OUTCOME_FAULT;
        for (int rank = 0; rank < channel->size; rank++)
            if (rank != me)
                view_read(source, starts[rank] + offset, window(sent[rank], offset, width),
                          lane_to(channel, rank, turn));
        if (target.base)
            view_copy(target, own_start + offset, source, starts[me] + offset, window(received[me], offset, width),
                      channel->scratch);
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        size_t start = offset;
        for (int rank = 0; target.base && rank < channel->size; start += received[rank++])
            if (rank != me)
                view_write(target, start, window(received[rank], offset, width), lane_from(channel, rank, turn));
    }
    return OUTCOME_DONE;
}

Outcome allgather(Channel *channel, View source, View target, const size_t *shares) {
    size_t chunk = channel->capacity, longest = longest_of(shares, channel->size), own = shares[channel->rank];
    if (channel->size == 2) /* With more, a lane for each peer would mean writing the source that often. */
        return swap(channel, source, (size_t[]){0, 0}, (size_t[]){own, own}, target, shares, longest);
    size_t own_start = start_of(shares, channel->rank);
    for (size_t offset = 0; offset < longest; offset += chunk) {
        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        view_read(source, offset, window(own, offset, chunk), slot->data);
        if (target.base)
            view_copy(target, own_start + offset, source, offset, window(own, offset, chunk), channel->scratch);
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        size_t start = offset;
        for (int rank = 0; target.base && rank < channel->size; start += shares[rank++])
            if (rank != channel->rank)
                view_write(target, start, window(shares[rank], offset, chunk), channel_slot(channel, rank)->data);
    }
    return OUTCOME_DONE;
}

Outcome alltoall(Channel *channel, View source, const size_t *sent, View target, const size_t *received,
                 size_t longest) {
    size_t starts[channel->size];
    for (size_t rank = 0, start = 0; rank < (size_t)channel->size; start += sent[rank++])
        starts[rank] = start;
    return swap(channel, source, starts, sent, target, received, longest);
}

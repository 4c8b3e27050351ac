/* The collectives that only move bytes. */
#include "stream.h"

Outcome broadcast(Channel *channel, Tensor *tensors, size_t count, int root) {
    Stream stream = stream_lay_out(tensors, count);
    /* The root fills one slot while the others empty the one before, so short chunks start them sooner. */
    size_t chunk = channel->capacity / 4;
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

Outcome allgather(Channel *channel, View source, View target, const size_t *shares) {
    size_t chunk = channel->capacity, longest = 0;
    for (int rank = 0; rank < channel->size; rank++)
        longest = shares[rank] > longest ? shares[rank] : longest;
    for (size_t offset = 0; offset < longest; offset += chunk) {
        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        view_read(source, offset, window(shares[channel->rank], offset, chunk), slot->data);
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        size_t start = 0;
        for (int rank = 0; target.base && rank < channel->size; start += shares[rank++])
            view_write(target, start + offset, window(shares[rank], offset, chunk), channel_slot(channel, rank)->data);
    }
    return OUTCOME_DONE;
}

Outcome alltoall(Channel *channel, View source, const size_t *sent, View target, const size_t *received,
                 size_t longest) {
    size_t lane = channel_lane(channel);
    for (size_t offset = 0; offset < longest; offset += lane) {
        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        size_t start = 0;
        for (int rank = 0; rank < channel->size; start += sent[rank++])
            view_read(source, start + offset, window(sent[rank], offset, lane), slot->data + (size_t)rank * lane);
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        start = 0;
        for (int rank = 0; rank < channel->size; start += received[rank++])
            view_write(target, start + offset, window(received[rank], offset, lane),
                       channel_slot(channel, rank)->data + (size_t)channel->rank * lane);
    }
    return OUTCOME_DONE;
}

/* The collectives that compute. Contributions are always combined in rank order. */
#include "stream.h"

/* Up to this many bytes read from peers, one step in which everybody reduces everything beats two. */
#define ONE_SHOT_BYTES (32 * 1024)

/* Writes this member's contribution for a part of a tensor. */
static void pack(const Tensor *tensor, size_t offset, size_t bytes, char *to) {
    Layout layout = tensor->layout;
    View source = tensor->source;
    if (!source.base) {
        kernels_fill_identity(layout.type, layout.op, to, bytes);
        return;
    }
    const char *from = to;
    if (source.strides || layout.prescale == 1)
        view_read(source, offset, bytes, to);
    else
        from = source.base + offset;
    if (layout.prescale != 1)
        kernels_reduce(layout.type, OP_SUM, (Reduction){to, NULL, &from, 1, bytes, layout.prescale, 1});
}

static void pack_window(Stream stream, size_t begin, size_t width, char *to) {
    FOR_EACH_PIECE(piece, stream, begin, width) {
        pack(piece.tensor, piece.offset, piece.bytes, to + piece.position);
    }
}

/* Reduces a piece, whose `position` is in the peers' slots, into the target and into `copy` if there is one.
 */
static void reduce(Channel *channel, Piece piece, size_t target_offset, char *copy) {
    const Tensor *tensor = piece.tensor;
    const char *in[channel->size];
    for (int rank = 0; rank < channel->size; rank++)
        in[rank] = channel_slot(channel, rank)->data + piece.position;
    if (tensor->source.base && !tensor->source.strides && tensor->layout.prescale == 1) {
        in[channel->rank] = tensor->source.base + piece.offset;
    } else {
        pack(tensor, piece.offset, piece.bytes, channel->scratch);
        in[channel->rank] = channel->scratch;
    }

    View target = tensor->target;
    bool is_direct = target.base && !target.strides;
    char *out = is_direct ? target.base + target_offset : channel->scratch;
    int divisor = tensor->layout.op == OP_AVERAGE ? channel->size : 1;
    kernels_reduce(tensor->layout.type, tensor->layout.op,
                   (Reduction){out, copy, in, channel->size, piece.bytes, tensor->layout.postscale, divisor});
    if (target.base && !is_direct)
        view_write(target, target_offset, piece.bytes, out);
}

static Outcome allreduce_in_one_shot(Channel *channel, const Ticket *ticket, Stream stream) {
    Slot *slot = channel_begin(channel);
    if (!slot)
        return OUTCOME_FAULT;
    pack_window(stream, 0, stream.bytes, slot->data);
    Outcome outcome = round_step(channel, slot, ticket);
    if (outcome == OUTCOME_DONE) {
        FOR_EACH_PIECE(piece, stream, 0, stream.bytes) {
            reduce(channel, piece, piece.offset, NULL);
        }
    }
    return outcome;
}

/* The stream is cut into chunks, and a chunk into one lane for each member. A chunk takes two steps: the
 * members send each lane to its owner, and the owners publish the results. A slot's own lane would be empty
 * in the first and is all that the second needs, so one step does both, for neighbouring chunks. */
static Outcome allreduce_in_chunks(Channel *channel, const Ticket *ticket, Stream stream) {
    size_t size = (size_t)channel->size, me = (size_t)channel->rank;
    size_t chunks = (stream.bytes - 1) / (channel_lane(channel) * size) + 1;
    size_t lane = ((stream.bytes - 1) / (chunks * size * CACHE_LINE) + 1) * CACHE_LINE;

    for (size_t turn = 0;; turn++) {
        for (size_t rank = 0; turn >= 2 && rank < size; rank++)
            if (rank != me)
                stream_unpack(stream, ((turn - 2) * size + rank) * lane, lane,
                              channel_slot(channel, (int)rank)->data + rank * lane);
        if (turn > chunks)
            return OUTCOME_DONE;

        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        if (turn >= 1) {
            FOR_EACH_PIECE(piece, stream, ((turn - 1) * size + me) * lane, lane) {
                Piece in_slot = piece;
                in_slot.position += me * lane;
                reduce(channel, in_slot, piece.offset, slot->data + in_slot.position);
            }
        }
        for (size_t rank = 0; turn < chunks && rank < size; rank++)
            if (rank != me)
                pack_window(stream, (turn * size + rank) * lane, lane, slot->data + rank * lane);
        Outcome outcome = round_step(channel, slot, turn == 0 ? ticket : NULL);
        if (outcome != OUTCOME_DONE)
            return outcome;
    }
}

Outcome allreduce(Channel *channel, const Ticket *ticket, Tensor *tensors, size_t count) {
    Stream stream = stream_lay_out(tensors, count);
    bool is_small = stream.bytes <= channel->capacity && stream.bytes * (size_t)(channel->size - 1) <= ONE_SHOT_BYTES;
    uint64_t mode = float_mode_reset();
    Outcome outcome = (is_small ? allreduce_in_one_shot : allreduce_in_chunks)(channel, ticket, stream);
    float_mode_restore(mode);
    return outcome;
}

static Outcome reduce_shares(Channel *channel, const Tensor *tensor, const size_t *shares) {
    size_t lane = channel_lane(channel), me = (size_t)channel->rank, longest = 0, my_start = 0;
    for (size_t rank = 0; rank < (size_t)channel->size; rank++) {
        longest = shares[rank] > longest ? shares[rank] : longest;
        my_start += rank < me ? shares[rank] : 0;
    }
    for (size_t offset = 0; offset < longest; offset += lane) {
        Slot *slot = channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        for (size_t rank = 0, start = 0; rank < (size_t)channel->size; start += shares[rank++])
            if (rank != me && offset < shares[rank])
                pack(tensor, start + offset, window(shares[rank], offset, lane), slot->data + rank * lane);
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        if (offset < shares[me])
            reduce(channel, (Piece){tensor, my_start + offset, me * lane, window(shares[me], offset, lane)}, offset,
                   NULL);
    }
    return OUTCOME_DONE;
}

Outcome reducescatter(Channel *channel, const Tensor *tensor, const size_t *shares) {
    uint64_t mode = float_mode_reset();
    Outcome outcome = reduce_shares(channel, tensor, shares);
    float_mode_restore(mode);
    return outcome;
}

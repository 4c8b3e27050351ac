/* The collectives that compute. Contributions are always combined in rank order. */
#include "lanes.h"
#include "stream.h"

/* Up to these sizes, one step in which everybody reduces everything beats two. All members must choose alike, so
 * the choice may depend on nothing that is a member's own, such as its cores. */
#define ONE_SHOT_BYTES (8 * 1024)
#define ONE_SHOT_BYTES_FROM_PEERS (32 * 1024)
/* A result goes where an input was read two turns before. With longer lanes, that may have left the cache. */
#define LONGEST_LANE (64 * 1024)

static bool is_plain(View view) {
    return view.base && !view.strides;
}

static bool contributes_as_is(const Tensor *tensor) {
    return is_plain(tensor->source) && tensor->layout.prescale == 1;
}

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
        kernels_reduce(
            layout.type, OP_SUM,
            (Reduction){.out = to, .in = &from, .count = 1, .bytes = bytes, .factor = layout.prescale, .divisor = 1});
}

static void pack_window(Stream stream, size_t begin, size_t width, char *to) {
    FOR_EACH_PIECE(piece, stream, begin, width) {
        pack(piece.tensor, piece.offset, piece.bytes, to + piece.position);
    }
}

/* Reduces a piece into the target. Its `position` is in the peers' `lanes`, where `answers` puts the result too. */
static void reduce(Channel *channel, char *const *lanes, Piece piece, size_t target_offset, bool answers, Relay relay) {
    const Tensor *tensor = piece.tensor;
    const char *in[channel->size];
    char *theirs[channel->size];
    int divisor = tensor->layout.op == OP_AVERAGE ? channel->size : 1;
    /* Only a joined view takes more than one pass. */
    for (size_t done = 0, bytes; (bytes = piece.bytes - done); done += bytes) {
        const char *own = tensor->layout.prescale == 1 ? view_span(tensor->source, piece.offset + done, &bytes) : NULL;
        char *target = view_span(tensor->target, target_offset + done, &bytes);
        if (!own)
            pack(tensor, piece.offset + done, bytes, channel->scratch);
        in[channel->rank] = own ? own : channel->scratch;
        for (int rank = 0, peers = 0; rank < channel->size; rank++)
            if (rank != channel->rank)
                in[rank] = theirs[peers++] = lanes[rank] + piece.position + done;

        kernels_reduce(tensor->layout.type, tensor->layout.op,
                       (Reduction){target ? target : channel->scratch, in, channel->size, bytes,
                                   tensor->layout.postscale, divisor, theirs, answers ? channel->size - 1 : 0, relay});
        if (!target && tensor->target.base)
            view_write(tensor->target, target_offset + done, bytes, channel->scratch);
    }
}

/* Reduces a window of the stream, which each peer has put `position` bytes into its slot. */
static void reduce_window(Channel *channel, Stream stream, size_t begin, size_t width, size_t position, bool answers,
                          Relay relay) {
    char *lanes[channel->size];
    for (int rank = 0; rank < channel->size; rank++)
        lanes[rank] = channel_slot(channel, rank)->data + position;
    FOR_EACH_PIECE(piece, stream, begin, width) {
        reduce(channel, lanes, piece, piece.offset, answers, relay);
    }
}

static Outcome allreduce_in_one_shot(Channel *channel, const Ticket *ticket, Stream stream) {
    Slot *slot = channel_begin(channel);
    if (!slot)
        return OUTCOME_FAULT;
    pack_window(stream, 0, stream.bytes, slot->data);
    Outcome outcome = round_step(channel, slot, ticket);
    if (outcome == OUTCOME_DONE)
        reduce_window(channel, stream, 0, stream.bytes, 0, false, (Relay){0});
    return outcome;
}

/* The relay that takes the results at `done` out of a lane and puts in the inputs at `next`, if both lie in one
 * plain tensor. */
static Relay relay_for(Stream stream, size_t done, size_t next, size_t width, char *lane) {
    Piece piece = stream_first_piece(stream, done, width);
    const Tensor *tensor = piece.tensor;
    if (!tensor || tensor->start > done || next + width > tensor->start + tensor->layout.bytes ||
        !contributes_as_is(tensor) || !is_plain(tensor->target))
        return (Relay){0};
    return (Relay){lane, tensor->target.base + piece.offset, tensor->source.base + (next - tensor->start)};
}

/* The stream is cut into chunks, and a chunk into one lane for each member, which owns it. In turn t a member
 *   - takes the results of chunk t - 2 out of its slot, and puts in its inputs for chunk t;
 *   - reduces its own lane of chunk t - 1, and writes the result over the inputs in the peers' other slots.
 * So a core writes only cache lines that it has just read, and each line crosses between cores once a turn.
 * Publishing results in the owner's slot costs twice that, and up to four times as much between chiplets. */
static Outcome allreduce_in_chunks(Channel *channel, const Ticket *ticket, Stream stream) {
    size_t size = (size_t)channel->size, me = (size_t)channel->rank;
    size_t chunks = (stream.bytes - 1) / (smaller(channel_lane(channel), LONGEST_LANE) * size) + 1;
    size_t lane = ((stream.bytes - 1) / (chunks * size * CACHE_LINE) + 1) * CACHE_LINE, chunk = lane * size;

    for (size_t turn = 0;; turn++) {
        /* The last turn takes no step, so a peer that has finished and left must not fail it. */
        Slot *slot =
            turn > chunks ? channel_slot_at(channel, channel->rank, channel->step + 1) : channel_begin(channel);
        if (!slot)
            return OUTCOME_FAULT;
        Relay relay = {0};
        for (size_t rank = 0; rank < size; rank++) {
            if (rank == me)
                continue;
            size_t next = turn * chunk + rank * lane;
            char *data = slot->data + rank * lane;
            /* A relay spans this member's lane of the chunk between, which is then a single piece. */
            if (turn >= 2 && !relay.lane && (relay = relay_for(stream, next - 2 * chunk, next, lane, data)).lane)
                continue;
            if (turn >= 2)
                stream_unpack(stream, next - 2 * chunk, lane, data);
            pack_window(stream, next, lane, data);
        }
        if (turn > chunks)
            return OUTCOME_DONE;
        if (turn >= 1)
            reduce_window(channel, stream, (turn - 1) * chunk + me * lane, lane, me * lane, true, relay);
        Outcome outcome = round_step(channel, slot, turn == 0 ? ticket : NULL);
        if (outcome != OUTCOME_DONE)
            return outcome;
    }
}

Outcome allreduce(Channel *channel, const Ticket *ticket, Tensor *tensors, size_t count) {
    Stream stream = stream_lay_out(tensors, count);
    bool is_small =
        stream.bytes <= ONE_SHOT_BYTES && stream.bytes * (size_t)(channel->size - 1) <= ONE_SHOT_BYTES_FROM_PEERS;
    uint64_t mode = float_mode_reset();
    Outcome outcome = (is_small ? allreduce_in_one_shot : allreduce_in_chunks)(channel, ticket, stream);
    float_mode_restore(mode);
    return outcome;
}

static Outcome reduce_shares(Channel *channel, const Tensor *tensor, const size_t *shares) {
    size_t me = (size_t)channel->rank, longest = longest_of(shares, channel->size);
    size_t my_start = start_of(shares, channel->rank), width = lanes_width(channel, longest);
    char *lanes[channel->size];
    for (size_t turn = 0, offset = 0; offset < longest; turn++, offset += width) {
        if (!channel_begin(channel))
            return OUTCOME_FAULT;
        for (size_t rank = 0, start = 0; rank < (size_t)channel->size; start += shares[rank++])
            if (rank != me && offset < shares[rank])
                pack(tensor, start + offset, window(shares[rank], offset, width), lane_to(channel, (int)rank, turn));
        if (!channel_step(channel))
            return OUTCOME_FAULT;
        for (int rank = 0; rank < channel->size; rank++)
            lanes[rank] = lane_from(channel, rank, turn);
        Piece piece = {tensor, my_start + offset, 0, window(shares[me], offset, width)};
        reduce(channel, lanes, piece, offset, false, (Relay){0});
    }
    return OUTCOME_DONE;
}

Outcome reducescatter(Channel *channel, const Tensor *tensor, const size_t *shares) {
    uint64_t mode = float_mode_reset();
    Outcome outcome = reduce_shares(channel, tensor, shares);
    float_mode_restore(mode);
    return outcome;
}

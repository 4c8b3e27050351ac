/* Carries bytes between each pair of members, in turns of one step.
 *
 * In even turns a member writes into its own slot. In odd ones it writes over what it has just read in the peer's. So
 * a core writes only cache lines that it holds, and each line crosses between cores once a turn and not twice.
 */
#ifndef HALAY_LANES_H
#define HALAY_LANES_H

#include "channel.h"

/* Below this, a second step costs more than it saves. */
#define ONE_TURN_BYTES (8 * 1024)

static inline size_t start_of(const size_t *shares, int member) {
    size_t start = 0;
    for (int rank = 0; rank < member; rank++)
        start += shares[rank];
    return start;
}

static inline size_t longest_of(const size_t *shares, int count) {
    size_t longest = 0;
    for (int rank = 0; rank < count; rank++)
        longest = shares[rank] > longest ? shares[rank] : longest;
    return longest;
}

/* The bytes of a turn. An even number of turns leaves each member with the lines that its next call writes first. */
static inline size_t lanes_width(const Channel *channel, size_t longest) {
    size_t lane = channel_lane(channel);
    if (longest <= ONE_TURN_BYTES)
        return lane;
    size_t turns = ((longest - 1) / (2 * lane) + 1) * 2;
    return ((longest - 1) / (turns * CACHE_LINE) + 1) * CACHE_LINE;
}

static inline char *lane_at(const Channel *channel, int owner, uint32_t step, int other) {
    return channel_slot_at(channel, owner, step)->data + (size_t)other * channel_lane(channel);
}

/* Before the turn's step. */
static inline char *lane_to(const Channel *channel, int peer, size_t turn) {
    return turn & 1 ? lane_at(channel, peer, channel->step, channel->rank)
                    : lane_at(channel, channel->rank, channel->step + 1, peer);
}

/* After it. */
static inline char *lane_from(const Channel *channel, int peer, size_t turn) {
    return turn & 1 ? lane_at(channel, channel->rank, channel->step - 1, peer)
                    : lane_at(channel, peer, channel->step, channel->rank);
}

#endif

#include "rounds.h"

#include <stdlib.h>
#include <string.h>

Outcome round_step(Channel *channel, Slot *slot, const Ticket *ticket) {
    if (ticket) {
        slot->has_ticket = true;
        slot->ticket = *ticket;
    }
    if (!channel_step(channel))
        return OUTCOME_FAULT;
    for (int rank = 0; ticket && rank < channel->size; rank++) {
        const Slot *theirs = channel_slot(channel, rank);
        if (rank != channel->rank && (!theirs->has_ticket || memcmp(&theirs->ticket, ticket, sizeof *ticket)))
            return OUTCOME_VOID;
    }
    return OUTCOME_DONE;
}

Outcome round_agree(Channel *channel, const Ticket *ticket, const char *payload, size_t length) {
    Slot *slot = channel_begin(channel);
    if (!slot)
        return OUTCOME_FAULT;
    slot->length = length;
    memcpy(slot->data, payload, length);
    /* The same request may also come with a collective's first data in place of a payload. Those must not agree. */
    Ticket without_data = *ticket;
    without_data.digest[0] ^= 1;
    return round_step(channel, slot, &without_data);
}

static bool post_part(Channel *channel, const char *post, size_t length, size_t offset) {
    Slot *slot = channel_begin(channel);
    if (!slot)
        return false;
    slot->has_ticket = false;
    slot->length = length;
    if (offset < length)
        memcpy(slot->data, post + offset, window(length, offset, channel->capacity));
    return channel_step(channel);
}

static bool is_void(const Channel *channel) {
    for (int rank = 0; rank < channel->size; rank++)
        if (channel_slot(channel, rank)->has_ticket)
            return true;
    return false;
}

Outcome round_exchange(Channel *channel, const char *post, size_t length, size_t *lengths, char **posts) {
    do {
        if (!post_part(channel, post, length, 0))
            return OUTCOME_FAULT;
    } while (is_void(channel));

    size_t total = 0, longest = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        lengths[rank] = channel_slot(channel, rank)->length;
        total += lengths[rank];
        longest = lengths[rank] > longest ? lengths[rank] : longest;
    }
    if (!(*posts = malloc(total + 1)))
        return OUTCOME_NO_MEMORY;
    for (size_t offset = 0; offset < longest; offset += channel->capacity) {
        if (offset && !post_part(channel, post, length, offset))
            return OUTCOME_FAULT;
        char *start = *posts;
        for (int rank = 0; rank < channel->size; start += lengths[rank++])
            if (offset < lengths[rank])
                memcpy(start + offset, channel_slot(channel, rank)->data,
                       window(lengths[rank], offset, channel->capacity));
    }
    return OUTCOME_DONE;
}

/* The step that opens a round: every member posts either a ticket or its new requests in full.
 *
 * If all post the same ticket, the request is agreed. If any posts a ticket otherwise, the round is void:
 * ticket holders are told so, and everybody posts again in full.
 */
#ifndef HALAY_ROUNDS_H
#define HALAY_ROUNDS_H

#include "channel.h"

typedef enum { OUTCOME_FAULT = -1, OUTCOME_VOID = 0, OUTCOME_DONE = 1, OUTCOME_NO_MEMORY = -2 } Outcome;

/* Publishes `slot`, whose data the caller has filled, under `ticket`. Without a ticket it is a plain step. */
Outcome round_step(Channel *channel, Slot *slot, const Ticket *ticket);

/* Posts a ticket and a payload that fits a slot. The members' payloads are then in their slots. */
Outcome round_agree(Channel *channel, const Ticket *ticket, const char *payload, size_t length);

/* Posts any number of bytes. Fills `lengths`, and sets `posts` to all posts end to end, to be freed. */
Outcome round_exchange(Channel *channel, const char *post, size_t length, size_t *lengths, char **posts);

#endif

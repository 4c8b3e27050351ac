/* A thread that answers for this process without the GIL, so that a busy rank can be told from a frozen one.
 *
 * It sleeps until a caller sends a byte, and answers with the rank, as an int32. After PULSE_DUMP it adds the Python
 * stacks.
 */
#ifndef HALAY_PULSE_H
#define HALAY_PULSE_H

#include <stdbool.h>

#define PULSE_DUMP 'd'

/* Answers on a listening or a connected socket. The thread closes a connection at its end. Returns 0 or an errno. */
int pulse_serve(int socket, bool is_listener);
void pulse_set_rank(int rank);
/* `handler` is called with `signal`, which is never sent, and writes the stacks to `file`. */
void pulse_dump_with(void (*handler)(int), int signal, int file);
/* In a forked child, which has no such thread. Its copies of the sockets would outlive an exec of the rank. */
void pulse_forget(void);

#endif

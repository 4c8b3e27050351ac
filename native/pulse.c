#include "pulse.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define DUMP_BYTES (60 * 1024)
#define DUMPER_STACK_BYTES (128 * 1024)
#define DUMPER_SECONDS 2
#define LISTENER_BIT (1ull << 32)
#define MAX_SOCKETS 1024

/* A script may close descriptors that it did not open, and get their numbers again. So each of ours bears a mark: the
 * signal for asynchronous I/O, which is never asked for. An inode would not tell one epoll from another. */
enum mark { POLLER = 61, SOCKET, DUMP_FILE };

static _Atomic int poller = -1;
static _Atomic int32_t own_rank = -1;
static void (*write_stacks)(int);
static int dump_signal, dump_file = -1;
static _Atomic int sockets[MAX_SOCKETS]; /* Each is a descriptor plus one, or 0. */

static bool is_ours(int descriptor, enum mark mark) {
    return fcntl(descriptor, F_GETSIG) == (int)mark;
}

static bool note_socket(int old, int new) {
    for (size_t index = 0; index < MAX_SOCKETS; index++)
        if (atomic_compare_exchange_strong(&sockets[index], &(int){old + 1}, new + 1))
            return true;
    return false;
}

static void close_sockets(void) {
    for (size_t index = 0; index < MAX_SOCKETS; index++) {
        int socket = atomic_exchange(&sockets[index], 0) - 1;
        if (socket >= 0 && is_ours(socket, SOCKET))
            close(socket);
    }
}

static void give_up(int signal) {
    _exit(1);
}

static int run_dumper(void *unused) {
    const int fatal[] = {SIGSEGV, SIGBUS, SIGABRT, SIGALRM};
    sigset_t set;
    sigemptyset(&set);
    for (size_t index = 0; index < sizeof fatal / sizeof *fatal; index++) {
        sigaction(fatal[index], &(struct sigaction){.sa_handler = give_up}, NULL);
        sigaddset(&set, fatal[index]);
    }
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    alarm(DUMPER_SECONDS);
    write_stacks(dump_signal);
    _exit(0);
}

/* Without the GIL, a frame may be freed while it is read. So a process that shares only our memory reads them, and a
 * crash ends nothing else. A signal to the busy thread would be no safer for the script: it cuts system calls short. */
static size_t dump(char *text) {
    static _Alignas(64) char stack[DUMPER_STACK_BYTES];
    if (!write_stacks || !is_ours(dump_file, DUMP_FILE) || ftruncate(dump_file, 0) || lseek(dump_file, 0, SEEK_SET))
        return 0;
    pid_t dumper = clone(run_dumper, stack + sizeof stack, CLONE_VM | CLONE_VFORK | CLONE_FILES, NULL);
    if (dumper < 0)
        return 0;
    waitpid(dumper, NULL, __WALL);
    /* The main thread comes last. */
    off_t end = lseek(dump_file, 0, SEEK_CUR);
    ssize_t length = pread(dump_file, text, DUMP_BYTES, end > DUMP_BYTES ? end - DUMP_BYTES : 0);
    return length > 0 ? (size_t)length : 0;
}

static int watch(int socket, bool is_listener) {
    struct epoll_event event = {.events = EPOLLIN, .data.u64 = (uint32_t)socket | (is_listener ? LISTENER_BIT : 0)};
    if (fcntl(socket, F_SETSIG, SOCKET))
        return errno;
    if (!note_socket(-1, socket))
        return EMFILE;
    if (!epoll_ctl(poller, EPOLL_CTL_ADD, socket, &event))
        return 0;
    note_socket(socket, -1);
    return errno;
}

static void admit(int listener) {
    int caller = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (caller < 0) { /* Out of descriptors: the caller stays queued. */
        usleep(50000);
        return;
    }
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(caller, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid() || watch(caller, false))
        close(caller);
}

static void answer(int caller) {
    static struct {
        int32_t rank;
        char text[DUMP_BYTES];
    } reply;
    char request;
    ssize_t got = recv(caller, &request, 1, MSG_DONTWAIT);
    if (got == 1) {
        size_t length = request == PULSE_DUMP ? dump(reply.text) : 0;
        reply.rank = atomic_load(&own_rank);
        send(caller, &reply, sizeof reply.rank + length, MSG_DONTWAIT | MSG_NOSIGNAL);
    } else if (got == 0 || errno != EAGAIN) {
        epoll_ctl(poller, EPOLL_CTL_DEL, caller, NULL); /* A copy would keep it in the set. */
        note_socket(caller, -1);
        close(caller);
    }
}

static void *serve(void *argument) {
    int own_poller = (int)(intptr_t)argument;
    while (is_ours(own_poller, POLLER)) {
        struct epoll_event event;
        if (epoll_wait(own_poller, &event, 1, -1) != 1)
            continue;
        int socket = (int)(uint32_t)event.data.u64;
        if (is_ours(socket, SOCKET))
            (event.data.u64 & LISTENER_BIT ? admit : answer)(socket);
        else /* A copy keeps it ready for a while. */
            usleep(10000);
    }
    if (!is_ours(poller, POLLER))
        close_sockets(); /* Silence would pass for a freeze. */
    return NULL;
}

static int start(void) {
    if ((poller = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return errno;
    /* The process's signals are for the script's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error =
        fcntl(poller, F_SETSIG, POLLER) ? errno : pthread_create(&thread, NULL, serve, (void *)(intptr_t)poller);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        close(poller);
        poller = -1;
        return error;
    }
    pthread_setname_np(thread, "halay-pulse");
    return pthread_detach(thread);
}

int pulse_serve(int socket, bool is_listener) {
    int error = is_ours(poller, POLLER) ? 0 : start();
    return error ? error : watch(socket, is_listener);
}

void pulse_set_rank(int rank) {
    atomic_store(&own_rank, rank);
}

void pulse_dump_with(void (*handler)(int), int signal, int file) {
    dump_signal = signal;
    dump_file = file;
    fcntl(file, F_SETSIG, DUMP_FILE);
    write_stacks = handler;
}

void pulse_forget(void) {
    if (poller < 0)
        return;
    close_sockets();
    if (is_ours(poller, POLLER))
        close(poller);
    poller = -1;
    atomic_store(&own_rank, -1);
}

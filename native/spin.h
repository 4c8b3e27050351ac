/* What the waits that keep their core have in common. */
#ifndef HALAY_SPIN_H
#define HALAY_SPIN_H

#include <stdint.h>
#include <time.h>

/* After this long, a wait yields its core between looks. */
#define SPIN_NS 30000

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif

#ifdef _WIN32
int QueryPerformanceCounter(int64_t *ticks), QueryPerformanceFrequency(int64_t *rate);

static int64_t now(void) {
  int64_t ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return ticks / rate * 1000000000 + ticks % rate * 1000000000 / rate;
}
#else
#include <time.h>

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}
#endif

#ifndef TIMERS_RUN
#define TIMERS_RUN 1
#endif

#define TIMED(total, call)                                                       \
  do {                                                                           \
    const int64_t start = TIMERS_RUN ? now() : 0;                                \
    call;                                                                        \
    if (TIMERS_RUN) __atomic_fetch_add(&total, now() - start, __ATOMIC_RELAXED); \
  } while (0)

#include <time.h>

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#define TIMED(total, call)                                       \
  do {                                                           \
    const int64_t start = now();                                 \
    call;                                                        \
    __atomic_fetch_add(&total, now() - start, __ATOMIC_RELAXED); \
  } while (0)

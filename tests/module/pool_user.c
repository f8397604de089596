/* Two callers share one pool. Each task must run once, and no two at the same time on one worker. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#include "opkiln_pool.h"

enum { THREADS = 3, JOBS = 2000, MOST_TASKS = 9 };

static int faults, busy[THREADS], arrived;

static void fault(void) { __atomic_fetch_add(&faults, 1, __ATOMIC_RELAXED); }

static void count_run(void *runs, int32_t index, int32_t worker) {
  if (worker < 0 || worker >= THREADS || __atomic_exchange_n(&busy[worker], 1, __ATOMIC_SEQ_CST)) {
    fault();
    return;
  }
  ((int *)runs)[index]++;
  __atomic_store_n(&busy[worker], 0, __ATOMIC_SEQ_CST);
}

static void *caller(void *pool) {
  for (int job = 0; job < JOBS; job++) {
    int runs[MOST_TASKS] = {0}, count = job % (MOST_TASKS + 1);
    opkiln_pool_parallel_for(pool, count_run, runs, count);
    for (int index = 0; index < MOST_TASKS; index++) {
      if (runs[index] != (index < count)) fault();
    }
  }
  return NULL;
}

/* Returns only once every thread of the pool is in it. */
static void meet(void *unused, int32_t index, int32_t worker) {
  (void)unused, (void)index, (void)worker;
  __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < THREADS) sched_yield();
}

int main(void) {
  const struct timespec until_workers_sleep = {0, 100000000};
  opkiln_pool *pool = opkiln_pool_create(THREADS);
  pthread_t other;
  if (!pool || opkiln_pool_create(0) || pthread_create(&other, NULL, caller, pool)) return 1;
  caller(pool);
  pthread_join(other, NULL);
  nanosleep(&until_workers_sleep, NULL);
  opkiln_pool_parallel_for(pool, meet, NULL, THREADS);
  nanosleep(&until_workers_sleep, NULL);
  opkiln_pool_destroy(pool);
  opkiln_pool_destroy(NULL);
  printf("%d faults\n", faults);
  return 0;
}

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "opkiln_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

/* A network's steps follow each other within microseconds, and waking a thread takes longer than many of them last.
   So an idle worker first spins, for about a millisecond. It yields in case the cores are overbooked, but seldom:
   a job that comes during the system call waits for it. */
enum { SPINS_PER_YIELD = 1024, YIELDS_BEFORE_SLEEP = 32 };

#define LOAD(value) __atomic_load_n(&(value), __ATOMIC_SEQ_CST)
#define STORE(value, new_value) __atomic_store_n(&(value), new_value, __ATOMIC_SEQ_CST)
#define ADD(value, amount) __atomic_fetch_add(&(value), amount, __ATOMIC_SEQ_CST)

typedef struct {
  opkiln_pool *pool;
  pthread_t thread;
} pool_worker;

struct opkiln_pool {
  /* The job. It cannot end while a claimed task runs, so a thread that has claimed one may read these. */
  void (*task)(void *, int32_t, int32_t);
  void *arg;
  int32_t count;

  int32_t unclaimed, unfinished, sleepers, stopping; /* atomic */

  pthread_mutex_t turn, sleep;
  pthread_cond_t wake;
  int32_t started;      /* counts the caller, which is worker 0 */
  pool_worker *workers; /* they follow this structure; C++ has no flexible array member */
};

static void relax(int32_t spin) {
  if (spin % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) sched_yield();
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__ARM_ARCH) && __ARM_ARCH >= 7
  __asm__ volatile("isb"); /* takes about as long as x86's pause, where Arm's yield takes no time */
#endif
}

/* Whoever is awake takes the next task, so a job never waits for a worker that has not started on it. */
static void run_tasks(opkiln_pool *pool, int32_t worker) {
  int32_t left;
  while ((left = LOAD(pool->unclaimed)) > 0) {
    if (__atomic_compare_exchange_n(&pool->unclaimed, &left, left - 1, 1, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
      pool->task(pool->arg, pool->count - left, worker);
      ADD(pool->unfinished, -1);
    }
  }
}

static int is_idle(opkiln_pool *pool) { return !LOAD(pool->unclaimed) && !LOAD(pool->stopping); }

static void wait_for_work(opkiln_pool *pool) {
  for (int32_t spin = 0; spin < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP; spin++) {
    if (!is_idle(pool)) return;
    relax(spin);
  }
  pthread_mutex_lock(&pool->sleep);
  ADD(pool->sleepers, 1);
  /* One wake-up is enough to spin again, even if the job that caused it is over: the next one is near. */
  if (is_idle(pool)) pthread_cond_wait(&pool->wake, &pool->sleep);
  ADD(pool->sleepers, -1);
  pthread_mutex_unlock(&pool->sleep);
}

static void wake_sleepers(opkiln_pool *pool) {
  if (!LOAD(pool->sleepers)) return;
  pthread_mutex_lock(&pool->sleep);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->sleep);
}

static void *work(void *argument) {
  pool_worker *self = (pool_worker *)argument;
  opkiln_pool *pool = self->pool;
  while (!LOAD(pool->stopping)) {
    run_tasks(pool, (int32_t)(self - pool->workers));
    wait_for_work(pool);
  }
  return NULL;
}

void opkiln_pool_parallel_for(void *opaque, void (*task)(void *, int32_t, int32_t), void *arg, int32_t count) {
  opkiln_pool *pool = (opkiln_pool *)opaque;
  if (count < 1) return;
  pthread_mutex_lock(&pool->turn);
  pool->task = task;
  pool->arg = arg;
  pool->count = count;
  STORE(pool->unfinished, count);
  STORE(pool->unclaimed, count - 1); /* the caller keeps task 0, whose rows its cache is likely to hold */
  wake_sleepers(pool);
  task(arg, 0, 0);
  ADD(pool->unfinished, -1);
  run_tasks(pool, 0);
  for (int32_t spin = 0; LOAD(pool->unfinished); spin = (spin + 1) % SPINS_PER_YIELD) relax(spin);
  pthread_mutex_unlock(&pool->turn);
}

opkiln_pool *opkiln_pool_create(int32_t threads) {
  if (threads < 1 || (size_t)threads > SIZE_MAX / 2 / sizeof(pool_worker)) return NULL;
  opkiln_pool *pool = (opkiln_pool *)calloc(1, sizeof *pool + (size_t)threads * sizeof(pool_worker));
  if (!pool) return NULL;
  pool->workers = (pool_worker *)(pool + 1);
  pthread_mutex_init(&pool->turn, NULL);
  pthread_mutex_init(&pool->sleep, NULL);
  pthread_cond_init(&pool->wake, NULL);
  for (pool->started = 1; pool->started < threads; pool->started++) {
    pool_worker *worker = &pool->workers[pool->started];
    worker->pool = pool;
    if (pthread_create(&worker->thread, NULL, work, worker)) {
      opkiln_pool_destroy(pool);
      return NULL;
    }
  }
  return pool;
}

void opkiln_pool_destroy(opkiln_pool *pool) {
  if (!pool) return;
  STORE(pool->stopping, 1);
  wake_sleepers(pool);
  for (int32_t worker = 1; worker < pool->started; worker++) pthread_join(pool->workers[worker].thread, NULL);
  pthread_cond_destroy(&pool->wake);
  pthread_mutex_destroy(&pool->sleep);
  pthread_mutex_destroy(&pool->turn);
  free(pool);
}

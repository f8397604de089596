#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "opkiln_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

/* A network's steps follow each other within microseconds, and waking a thread takes longer than many of them last.
   So a thread that waits first spins, for about a millisecond. It yields in case the cores are overbooked, but seldom:
   a job that comes during the system call waits for it. */
enum { SPINS_PER_YIELD = 256, YIELDS_BEFORE_SLEEP = 96 };
enum { LINE_BYTES = 128 }; /* Apple's cache lines, and the pairs of lines that Intel's cores fetch */
enum { IDLE, OFFERED, TAKEN, STOPPED };

#define LOAD(value) __atomic_load_n(&(value), __ATOMIC_SEQ_CST)
#define STORE(value, new_value) __atomic_store_n(&(value), new_value, __ATOMIC_SEQ_CST)
#define ADD(value, amount) __atomic_fetch_add(&(value), amount, __ATOMIC_SEQ_CST)

/* A worker's share of a job. It watches only this line, so a step costs one transfer there and one back, and the same
   task of every step meets the cache that holds the last one's data. */
typedef union {
  struct {
    int32_t state, sleepers; /* atomic */
    void (*task)(void *, int32_t, int32_t);
    void *arg;
    int32_t count;
    opkiln_pool *pool;
    pthread_t thread;
  } is;
  char line[LINE_BYTES];
} pool_slot;

struct opkiln_pool {
  pthread_mutex_t turn, sleep;
  pthread_cond_t wake;
  int32_t started; /* counts the caller, which is worker 0 */
  char apart[LINE_BYTES];
  int32_t threads;
  pool_slot *slots; /* they follow this structure; C++ has no flexible array member */
};

static void relax(int32_t spin) {
  if (spin % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) sched_yield();
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__ARM_ARCH) && __ARM_ARCH >= 7
  __asm__ volatile("isb"); /* takes about as long as x86's pause, where Arm's yield takes no time */
#endif
}

/* Returns once the state is another, or on being woken: the next job is then near, even if this one is over. */
static void wait_while(opkiln_pool *pool, pool_slot *slot, int32_t state) {
  for (int32_t spin = 0; spin < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP; spin++) {
    if (LOAD(slot->is.state) != state) return;
    relax(spin);
  }
  pthread_mutex_lock(&pool->sleep);
  ADD(slot->is.sleepers, 1);
  if (LOAD(slot->is.state) == state) pthread_cond_wait(&pool->wake, &pool->sleep);
  ADD(slot->is.sleepers, -1);
  pthread_mutex_unlock(&pool->sleep);
}

static void wake_all(opkiln_pool *pool) {
  pthread_mutex_lock(&pool->sleep);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->sleep);
}

/* Whoever is awake may take a share, so a job never waits for a worker that has not started on it. */
static int take(opkiln_pool *pool, int32_t number, int32_t worker) {
  pool_slot *slot = &pool->slots[number];
  int32_t state = LOAD(slot->is.state);
  if (state != OFFERED) return 0;
  if (!__atomic_compare_exchange_n(&slot->is.state, &state, TAKEN, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) return 0;
  for (int64_t index = number; index < slot->is.count; index += pool->threads) {
    slot->is.task(slot->is.arg, (int32_t)index, worker);
  }
  STORE(slot->is.state, IDLE);
  if (worker && LOAD(slot->is.sleepers)) wake_all(pool);
  return 1;
}

static void *work(void *argument) {
  pool_slot *own = (pool_slot *)argument;
  opkiln_pool *pool = own->is.pool;
  const int32_t worker = (int32_t)(own - pool->slots);
  for (int32_t state; (state = LOAD(own->is.state)) != STOPPED;) {
    if (state != OFFERED) wait_while(pool, own, state);
    if (!take(pool, worker, worker)) continue;
    /* Only neighbours are helped, since all reading all slots would slow every step down. */
    for (int32_t number = worker + 1; number < pool->threads && take(pool, number, worker);) number++;
    for (int32_t number = worker - 1; number > 0 && take(pool, number, worker);) number--;
  }
  return NULL;
}

void opkiln_pool_parallel_for(void *opaque, void (*task)(void *, int32_t, int32_t), void *arg, int32_t count) {
  opkiln_pool *pool = (opkiln_pool *)opaque;
  const int32_t shares = count < pool->threads ? count : pool->threads;
  int32_t sleepers = 0;
  pthread_mutex_lock(&pool->turn);
  for (int32_t number = 1; number < shares; number++) {
    pool_slot *slot = &pool->slots[number];
    slot->is.task = task;
    slot->is.arg = arg;
    slot->is.count = count;
    __atomic_store_n(&slot->is.state, OFFERED, __ATOMIC_RELEASE);
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST); /* one for all, so that the lines travel together */
  for (int32_t number = 1; number < shares; number++) sleepers |= LOAD(pool->slots[number].is.sleepers);
  if (sleepers) wake_all(pool);
  for (int64_t index = 0; index < count; index += pool->threads) task(arg, (int32_t)index, 0);
  for (int32_t number = 1; number < shares; number++) take(pool, number, 0);
  for (int32_t number = 1; number < shares; number++) {
    /* Its sleep leaves this core to a worker that another program has pushed aside. */
    while (LOAD(pool->slots[number].is.state) == TAKEN) wait_while(pool, &pool->slots[number], TAKEN);
  }
  pthread_mutex_unlock(&pool->turn);
}

opkiln_pool *opkiln_pool_create(int32_t threads) {
  if (threads < 1 || (size_t)threads > SIZE_MAX / 2 / sizeof(pool_slot)) return NULL;
  opkiln_pool *pool = (opkiln_pool *)calloc(1, sizeof *pool + ((size_t)threads + 1) * sizeof(pool_slot));
  if (!pool) return NULL;
  pool->threads = threads;
  pool->slots = (pool_slot *)((uintptr_t)(pool + 1) / LINE_BYTES * LINE_BYTES + LINE_BYTES);
  pthread_mutex_init(&pool->turn, NULL);
  pthread_mutex_init(&pool->sleep, NULL);
  pthread_cond_init(&pool->wake, NULL);
  for (pool->started = 1; pool->started < threads; pool->started++) {
    pool_slot *slot = &pool->slots[pool->started];
    slot->is.pool = pool;
    if (pthread_create(&slot->is.thread, NULL, work, slot)) {
      opkiln_pool_destroy(pool);
      return NULL;
    }
  }
  return pool;
}

void opkiln_pool_destroy(opkiln_pool *pool) {
  if (!pool) return;
  for (int32_t worker = 1; worker < pool->started; worker++) STORE(pool->slots[worker].is.state, STOPPED);
  wake_all(pool);
  for (int32_t worker = 1; worker < pool->started; worker++) pthread_join(pool->slots[worker].is.thread, NULL);
  pthread_cond_destroy(&pool->wake);
  pthread_mutex_destroy(&pool->sleep);
  pthread_mutex_destroy(&pool->turn);
  free(pool);
}

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "opkiln_pool.h"

#include <stdlib.h>

/* What differs between systems. Windows' part needs nothing that MSVC lacks. */
#ifdef _WIN32
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

typedef volatile LONG pool_atomic;
typedef HANDLE pool_thread;
typedef SRWLOCK pool_mutex;
typedef CONDITION_VARIABLE pool_condition;
#define THREAD_RESULT DWORD WINAPI
#define START(thread, function, argument) ((*(thread) = CreateThread(NULL, 0, function, argument, 0, NULL)) != NULL)
#define JOIN(thread) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#define LET_OTHERS_RUN() SwitchToThread()
#define INIT_MUTEX InitializeSRWLock
#define DESTROY_MUTEX (void)
#define LOCK AcquireSRWLockExclusive
#define UNLOCK ReleaseSRWLockExclusive
#define INIT_CONDITION InitializeConditionVariable
#define DESTROY_CONDITION (void)
#define AWAIT(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define BROADCAST WakeAllConditionVariable

#ifdef _M_X64
#define KEEP_ORDER() _ReadWriteBarrier() /* the processor keeps it by itself */
#else
#define KEEP_ORDER() MemoryBarrier()
#endif
#define LOAD(value) load_in_order(&(value))
#define STORE(value, new_value) InterlockedExchange(&(value), new_value)
#define RELEASE(value, new_value) store_in_order(&(value), new_value)
#define ADD(value, amount) InterlockedExchangeAdd(&(value), amount)
#define REPLACE(value, old, new_value) (InterlockedCompareExchange(&(value), new_value, old) == (old))
#define FENCE() MemoryBarrier()

static int32_t load_in_order(pool_atomic *word) {
  const int32_t value = *word;
  KEEP_ORDER();
  return value;
}

static void store_in_order(pool_atomic *word, int32_t value) {
  KEEP_ORDER();
  *word = value;
}
#else
#include <pthread.h>
#include <sched.h>

typedef int32_t pool_atomic;
typedef pthread_t pool_thread;
typedef pthread_mutex_t pool_mutex;
typedef pthread_cond_t pool_condition;
#define THREAD_RESULT void *
#define START(thread, function, argument) !pthread_create(thread, NULL, function, argument)
#define JOIN(thread) pthread_join(thread, NULL)
#define LET_OTHERS_RUN() sched_yield()
#define INIT_MUTEX(mutex) pthread_mutex_init(mutex, NULL)
#define DESTROY_MUTEX pthread_mutex_destroy
#define LOCK pthread_mutex_lock
#define UNLOCK pthread_mutex_unlock
#define INIT_CONDITION(condition) pthread_cond_init(condition, NULL)
#define DESTROY_CONDITION pthread_cond_destroy
#define AWAIT pthread_cond_wait
#define BROADCAST pthread_cond_broadcast

#define LOAD(value) __atomic_load_n(&(value), __ATOMIC_SEQ_CST)
#define STORE(value, new_value) __atomic_store_n(&(value), new_value, __ATOMIC_SEQ_CST)
#define RELEASE(value, new_value) __atomic_store_n(&(value), new_value, __ATOMIC_RELEASE)
#define ADD(value, amount) __atomic_fetch_add(&(value), amount, __ATOMIC_SEQ_CST)
#define REPLACE(value, old, new_value) \
  __atomic_compare_exchange_n(&(value), &(old), new_value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#define FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#endif

/* A network's steps follow each other within microseconds, and waking a thread takes longer than many of them last.
   So a thread that waits first spins, for about a millisecond. It yields in case the cores are overbooked, but seldom:
   a job that comes during the system call waits for it. */
enum { SPINS_PER_YIELD = 256, YIELDS_BEFORE_SLEEP = 96 };
enum { LINE_BYTES = 128 }; /* Apple's cache lines, and the pairs of lines that Intel's cores fetch */
enum { IDLE, OFFERED, TAKEN, STOPPED };

/* A worker's share of a job. It watches only this line, so a step costs one transfer there and one back, and the same
   task of every step meets the cache that holds the last one's data. */
typedef union {
  struct {
    pool_atomic state, sleepers;
    void (*task)(void *, int32_t, int32_t);
    void *arg;
    int32_t count;
    opkiln_pool *pool;
    pool_thread thread;
  } is;
  char line[LINE_BYTES];
} pool_slot;

struct opkiln_pool {
  pool_mutex turn, sleep;
  pool_condition wake;
  int32_t started; /* counts the caller, which is worker 0 */
  char apart[LINE_BYTES];
  int32_t threads;
  pool_slot *slots; /* they follow this structure; C++ has no flexible array member */
};

static void relax(int32_t spin) {
  if (spin % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) LET_OTHERS_RUN();
#if defined(_MSC_VER)
  YieldProcessor();
#elif defined(__x86_64__)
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
  LOCK(&pool->sleep);
  ADD(slot->is.sleepers, 1);
  if (LOAD(slot->is.state) == state) AWAIT(&pool->wake, &pool->sleep);
  ADD(slot->is.sleepers, -1);
  UNLOCK(&pool->sleep);
}

static void wake_all(opkiln_pool *pool) {
  LOCK(&pool->sleep);
  BROADCAST(&pool->wake);
  UNLOCK(&pool->sleep);
}

/* Whoever is awake may take a share, so a job never waits for a worker that has not started on it. */
static int take(opkiln_pool *pool, int32_t number, int32_t worker) {
  pool_slot *slot = &pool->slots[number];
  int32_t state = LOAD(slot->is.state);
  if (state != OFFERED) return 0;
  if (!REPLACE(slot->is.state, state, TAKEN)) return 0;
  for (int64_t index = number; index < slot->is.count; index += pool->threads) {
    slot->is.task(slot->is.arg, (int32_t)index, worker);
  }
  STORE(slot->is.state, IDLE);
  if (worker && LOAD(slot->is.sleepers)) wake_all(pool);
  return 1;
}

static THREAD_RESULT work(void *argument) {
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
  return 0;
}

void opkiln_pool_parallel_for(void *opaque, void (*task)(void *, int32_t, int32_t), void *arg, int32_t count) {
  opkiln_pool *pool = (opkiln_pool *)opaque;
  const int32_t shares = count < pool->threads ? count : pool->threads;
  int32_t sleepers = 0;
  LOCK(&pool->turn);
  for (int32_t number = 1; number < shares; number++) {
    pool_slot *slot = &pool->slots[number];
    slot->is.task = task;
    slot->is.arg = arg;
    slot->is.count = count;
    RELEASE(slot->is.state, OFFERED);
  }
  FENCE(); /* one for all, so that the lines travel together */
  for (int32_t number = 1; number < shares; number++) sleepers |= LOAD(pool->slots[number].is.sleepers);
  if (sleepers) wake_all(pool);
  for (int64_t index = 0; index < count; index += pool->threads) task(arg, (int32_t)index, 0);
  for (int32_t number = 1; number < shares; number++) take(pool, number, 0);
  for (int32_t number = 1; number < shares; number++) {
    /* Its sleep leaves this core to a worker that another program has pushed aside. */
    while (LOAD(pool->slots[number].is.state) == TAKEN) wait_while(pool, &pool->slots[number], TAKEN);
  }
  UNLOCK(&pool->turn);
}

opkiln_pool *opkiln_pool_create(int32_t threads) {
  if (threads < 1 || (size_t)threads > SIZE_MAX / 2 / sizeof(pool_slot)) return NULL;
  opkiln_pool *pool = (opkiln_pool *)calloc(1, sizeof *pool + ((size_t)threads + 1) * sizeof(pool_slot));
  if (!pool) return NULL;
  pool->threads = threads;
  pool->slots = (pool_slot *)((uintptr_t)(pool + 1) / LINE_BYTES * LINE_BYTES + LINE_BYTES);
  INIT_MUTEX(&pool->turn);
  INIT_MUTEX(&pool->sleep);
  INIT_CONDITION(&pool->wake);
  for (pool->started = 1; pool->started < threads; pool->started++) {
    pool_slot *slot = &pool->slots[pool->started];
    slot->is.pool = pool;
    if (!START(&slot->is.thread, work, slot)) {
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
  for (int32_t worker = 1; worker < pool->started; worker++) JOIN(pool->slots[worker].is.thread);
  DESTROY_CONDITION(&pool->wake);
  DESTROY_MUTEX(&pool->sleep);
  DESTROY_MUTEX(&pool->turn);
  free(pool);
}

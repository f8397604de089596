/* A worker computes in the caller's modes, whatever they were when its pool was made, and then gets its own back. */
#include <fenv.h>
#include <float.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "context.h"
#include "opkiln_pool.h"
#include "share.c"

static volatile float least = FLT_MIN, one = 1;
static int arrived, seen[2];

static void flush_to_zero(void) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)1 << 24));
#else
  __asm__ volatile("vmsr fpscr, %0" : : "r"(1 << 24));
#endif
}

/* Each thread notes 10 if it flushes, and 1 if it rounds up. Neither leaves before the other has come. */
static void observe(int64_t index) {
  volatile float small = least / 2, sum = one + least;
  seen[index] = 10 * (small == 0) + (sum > 1);
  __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) % 2) sched_yield();
}

static void step(const void *frame, char *scratch, int64_t begin, int64_t end) { observe(begin); }
static void task(void *arg, int32_t index, int32_t worker) { observe(index); }

static void try_pool(opkiln_pool *pool) {
  const opkiln_context context = {sizeof context, 2, opkiln_pool_parallel_for, pool, NULL};
  const team both = {NULL, &context, NULL, 0};
  share(&both, step, 2, 1, 2);
  printf("step %d %d, ", seen[0], seen[1]);
  opkiln_pool_parallel_for(pool, task, NULL, 2);
  printf("then %d %d\n", seen[0], seen[1]);
}

int main(void) {
  opkiln_pool *plain = opkiln_pool_create(2);
  flush_to_zero();
  fesetround(FE_UPWARD);
  opkiln_pool *flushing = opkiln_pool_create(2);
  try_pool(plain);
  fesetenv(FE_DFL_ENV);
  try_pool(flushing);
  return 0;
}

/* Runs the network on a painted stack, and then on pools of 2 to 4 threads. Prints the stack used and the one stated. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "network.h"
#include "opkiln_pool.h"

enum { PAINT = 0xA5, MOST_THREADS = 4 };

static float image[3 * 32 * 32], maps[MOST_THREADS][24 * 32 * 32], means[24];
static unsigned char stack[1 << 20] __attribute__((aligned(4096))), *stack_top;

static void run(int32_t threads, const opkiln_context *context, void *workspace) {
  if (network_run(image, maps[threads - 1], means, workspace, context)) exit(1);
}

static void *run_alone(void *workspace) {
  stack_top = __builtin_frame_address(0);
  run(1, NULL, workspace);
  return NULL;
}

int main(void) {
  FILE *in = fopen("image.bin", "rb"), *out = fopen("maps.bin", "wb");
  void *workspace;
  if (!in || !out || fread(image, sizeof image, 1, in) != 1) return 2;
  if (network_workspace_bytes(1) != NETWORK_WORKSPACE_BYTES) return 3;
  if (posix_memalign(&workspace, 64, network_workspace_bytes(MOST_THREADS))) return 4;

  pthread_t thread;
  pthread_attr_t attributes;
  memset(stack, PAINT, sizeof stack);
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, stack, sizeof stack);
  if (pthread_create(&thread, &attributes, run_alone, workspace) || pthread_join(thread, NULL)) return 5;
  const unsigned char *deepest = stack;
  while (*deepest == PAINT) deepest++;
  printf("%ld %ld\n", (long)(stack_top - deepest), (long)NETWORK_STACK_BYTES);

  for (int32_t threads = 2; threads <= MOST_THREADS; threads++) {
    opkiln_pool *pool = opkiln_pool_create(threads);
    const opkiln_context context = {sizeof context, threads, opkiln_pool_parallel_for, pool, NULL};
    run(threads, &context, workspace);
    opkiln_pool_destroy(pool);
  }
  return fwrite(maps, sizeof maps, 1, out) != 1 || fclose(out);
}

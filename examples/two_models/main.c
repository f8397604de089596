/* Two models in one program: the first finds edges, and the second says which way they run. */
#include <stdio.h>
#include <stdlib.h>

#include "direction.h"
#include "edges.h"
#include "opkiln_pool.h"

#if EDGES_OUTPUT0_BYTES != DIRECTION_INPUT0_BYTES || DIRECTION_OUTPUT0_ELEMENTS != 2
#error "the models do not fit each other, or this program"
#endif

enum { HEIGHT = EDGES_INPUT0_DIM2, WIDTH = EDGES_INPUT0_DIM3, THREADS = 2 };

static float image[EDGES_INPUT0_ELEMENTS], strength[EDGES_OUTPUT0_ELEMENTS], chances[DIRECTION_OUTPUT0_ELEMENTS];

static void draw_stripes(int vertical) {
  for (int y = 0; y < HEIGHT; y++)
    for (int x = 0; x < WIDTH; x++) image[y * WIDTH + x] = (float)((vertical ? x : y) / 4 % 2);
}

int main(void) {
  if (!edges_supported() || !direction_supported()) {
    fputs("this processor lacks the instructions that the models were built for\n", stderr);
    return 1;
  }

  /* The models run one after the other, so they can share a workspace and a pool. */
  size_t bytes = edges_workspace_bytes(THREADS);
  if (bytes < direction_workspace_bytes(THREADS)) bytes = direction_workspace_bytes(THREADS);
  char *memory = malloc(bytes + 64); /* Windows has no aligned_alloc */
  opkiln_pool *pool = opkiln_pool_create(THREADS);
  if (!memory || !pool) return 1;
  void *workspace = memory + 64 - (uintptr_t)memory % 64;
  const opkiln_context context = {sizeof context, THREADS, opkiln_pool_parallel_for, pool, NULL};

  for (int vertical = 1; vertical >= 0; vertical--) {
    draw_stripes(vertical);
    int32_t status = edges_run(image, strength, workspace, &context);
    if (status == OPKILN_OK) status = direction_run(strength, chances, workspace, &context);
    if (status != OPKILN_OK) {
      fprintf(stderr, "a model returned %s\n", edges_status_name(status));
      return 1;
    }
    printf("vertical %.3f, horizontal %.3f\n", chances[0], chances[1]);
  }

  opkiln_pool_destroy(pool);
  free(memory);
  return 0;
}

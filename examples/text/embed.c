/* Embeds each line of token numbers on standard input, and says how near it lies to the first. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"
#include "opkiln_pool.h"

enum { LONGEST = ENCODER_DIM0_MOST, WIDTH = ENCODER_OUTPUT0_DIM2 };

static int64_t tokens[LONGEST], mask[LONGEST], segments[LONGEST];
static float states[ENCODER_OUTPUT0_ELEMENTS(LONGEST)];

/* The mean of the tokens' states, at length 1. The model has positions for LONGEST tokens, so more go in pieces. */
static int32_t embed(char *line, float *vector, long *count, void *workspace, const opkiln_context *context) {
  memset(vector, 0, WIDTH * sizeof *vector);
  for (*count = 0;;) {
    int64_t length = 0;
    for (char *end; length < LONGEST && (tokens[length] = strtoll(line, &end, 10), end != line); line = end)
      mask[length++] = 1;
    if (length == 0) break;
    int32_t status = encoder_run(tokens, mask, segments, states, length, workspace, context);
    if (status != OPKILN_OK) return status;
    for (int64_t i = 0; i < length * WIDTH; i++) vector[i % WIDTH] += states[i];
    *count += length;
  }
  float squares = 0;
  for (int i = 0; i < WIDTH; i++) squares += vector[i] * vector[i];
  for (int i = 0; i < WIDTH && squares > 0; i++) vector[i] /= sqrtf(squares);
  return OPKILN_OK;
}

int main(int argc, char **argv) {
  const int32_t threads = argc > 1 ? atoi(argv[1]) : 1;
  opkiln_pool *pool = opkiln_pool_create(threads);
  void *workspace = aligned_alloc(64, encoder_workspace_bytes(LONGEST, threads));
  if (!pool || !workspace) return 1;
  const opkiln_context context = {sizeof context, threads, opkiln_pool_parallel_for, pool, NULL};

  float first[WIDTH], vector[WIDTH];
  char *line = NULL;
  size_t capacity = 0;
  for (int number = 1; getline(&line, &capacity, stdin) > 0; number++) {
    long count;
    int32_t status = embed(line, vector, &count, workspace, &context);
    if (status != OPKILN_OK) {
      fprintf(stderr, "the encoder returned %s\n", encoder_status_name(status));
      return 1;
    }
    if (number == 1) memcpy(first, vector, sizeof first);
    float cosine = 0;
    for (int i = 0; i < WIDTH; i++) cosine += first[i] * vector[i];
    printf("text %d: %ld tokens, starts %.4f %.4f %.4f, cosine with the first %.3f\n", number, count, vector[0],
           vector[1], vector[2], cosine);
  }

  free(line);
  free(workspace);
  opkiln_pool_destroy(pool);
  return 0;
}

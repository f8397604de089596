/* Reads the token that ends an answer and then a prompt's tokens, and writes the likeliest answer, a token a line. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"
#include "opkiln_pool.h"

enum { LONGEST_STEP = DECODER_DIM0_MOST, LONGEST_ANSWER = 200 };

static int64_t tokens[LONGEST_STEP];
static float scores[DECODER_OUTPUT0_ELEMENTS];

static int64_t read_tokens(void) {
  int64_t count = 0;
  while (count < LONGEST_STEP && scanf("%" SCNd64, &tokens[count]) == 1) count++;
  return count;
}

static int64_t likeliest(void) {
  int64_t best = 0;
  for (int64_t token = 1; token < DECODER_OUTPUT0_ELEMENTS; token++)
    if (scores[token] > scores[best]) best = token;
  return best;
}

int main(int argc, char **argv) {
  const int32_t threads = argc > 1 ? atoi(argv[1]) : 1;
  opkiln_pool *pool = opkiln_pool_create(threads);
  void *workspace = aligned_alloc(64, decoder_workspace_bytes(LONGEST_STEP, threads));
  void *cache = aligned_alloc(64, decoder_state_bytes());
  int64_t last;
  if (!pool || !workspace || !cache || scanf("%" SCNd64, &last) != 1) return 1;
  const opkiln_context context = {sizeof context, threads, opkiln_pool_parallel_for, pool, NULL};

  /* The same function takes the prompt, many tokens at a time, and then each new token. The cache holds the past. */
  int32_t status = decoder_reset(cache);
  for (int64_t count; status == OPKILN_OK && (count = read_tokens()) > 0;)
    status = decoder_run(tokens, scores, cache, count, workspace, &context);
  for (int count = 0; status == OPKILN_OK && count < LONGEST_ANSWER && (tokens[0] = likeliest()) != last; count++) {
    printf("%" PRId64 "\n", tokens[0]);
    fflush(stdout);
    status = decoder_run(tokens, scores, cache, 1, workspace, &context);
  }
  if (status != OPKILN_OK) fprintf(stderr, "the decoder returned %s\n", decoder_status_name(status));

  free(cache);
  free(workspace);
  opkiln_pool_destroy(pool);
  return status != OPKILN_OK;
}

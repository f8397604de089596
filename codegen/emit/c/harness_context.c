/* The harness's threads. One pool is kept for each count, as the calls of a job take turns. */
const void *harness_context(int32_t threads) {
  static opkiln_context contexts[MOST_THREADS + 1];
  opkiln_context *context = &contexts[threads];
  if (!context->pool) {
    const opkiln_context fresh = {sizeof fresh, threads, opkiln_pool_parallel_for, opkiln_pool_create(threads), NULL};
    *context = fresh;
  }
  return context->pool ? context : NULL;
}

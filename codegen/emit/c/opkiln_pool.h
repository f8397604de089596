/* An optional thread pool for opkiln's modules. Compile opkiln_pool.c once into the program, with -pthread
   but on Windows.

     opkiln_pool *pool = opkiln_pool_create(4);
     opkiln_context context = {sizeof context, 4, opkiln_pool_parallel_for, pool, NULL};

   One pool serves any number of modules. Callers that share it take turns, step by step. */

#ifndef OPKILN_POOL_H
#define OPKILN_POOL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct opkiln_pool opkiln_pool;

/* The calling thread counts as one of the threads. NULL if they cannot be started, or if threads is below 1. */
opkiln_pool *opkiln_pool_create(int32_t threads);

/* No call may be using the pool. NULL is ignored. */
void opkiln_pool_destroy(opkiln_pool *pool);

/* For a context's parallel_for. A call uses the smaller of the context's threads and the pool's. */
void opkiln_pool_parallel_for(void *pool, void (*task)(void *arg, int32_t index, int32_t worker), void *arg,
                              int32_t count);

#ifdef __cplusplus
}
#endif

#endif

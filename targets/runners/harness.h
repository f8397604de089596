/* What harness.c needs from the table that harness.py writes for each program. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int32_t (*run)(void *const *buffers, const int64_t *dims, const void *context);
  size_t (*workspace_bytes)(const int64_t *dims, int32_t threads);
  int32_t (*supported)(void);
  int32_t (*wait)(const void *workspace, const void *context); /* only on a GPU */
} harness_function;

extern const harness_function harness_functions[];

/* The nanoseconds that a profiling library adds up for each of its kernel calls. */
extern int64_t *const harness_timers;
extern const size_t harness_timer_count;

/* What follows the dimensions of the call that runs. A program for tuning picks its kernels by them. */
extern const int64_t *harness_choices;

/* On a GPU, a profiling library launches each kernel for as long as this is true of the passes, counted from 0. */
int harness_next_pass(size_t timer, int pass);
int harness_is_timing(void);

/* An opkiln_context with that many threads, or NULL if they cannot be started. */
const void *harness_context(int32_t threads);

/* What harness.c needs from the table that harness.py writes for each program. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int32_t (*run)(void *const *buffers, const int64_t *dims, const void *context);
  size_t (*workspace_bytes)(const int64_t *dims, int32_t threads);
  int32_t (*supported)(void);
} harness_function;

extern const harness_function harness_functions[];

/* The nanoseconds that a profiling library adds up for each of its kernel calls. */
extern int64_t *const harness_timers;
extern const size_t harness_timer_count;

/* An opkiln_context with that many threads, or NULL if they cannot be started. */
const void *harness_context(int32_t threads);

/* Functions with a module's interface, one right and the others each wrong in one way. */
#define _POSIX_C_SOURCE 200809L
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define SPECIMEN(name)                                                                            \
  size_t name##_workspace_bytes(int64_t n, int32_t threads) { return (n * 4 + 63) / 64 * 64; }    \
  int32_t name##_run(float *x, float *y, int64_t n, float *workspace, const void *context)

int32_t specimens_supported(void) { return 1; }
int32_t specimens_unsupported(void) { return 0; }

SPECIMEN(twice) {
  for (int64_t i = 0; i < n; i++) workspace[i] = x[i];
  for (int64_t i = 0; i < n; i++) y[i] = workspace[i] + x[i];
  return 0;
}

SPECIMEN(every_other) {
  for (int64_t i = 0; i < n; i++) y[2 * i] = x[3 * i];
  return 0;
}

#define AFTER_TWICE(name, fault)           \
  SPECIMEN(name) {                         \
    twice_run(x, y, n, workspace, context); \
    fault;                                 \
    return 0;                              \
  }

AFTER_TWICE(reads_after, (void)*(volatile float *)&x[n])
AFTER_TWICE(reads_before, (void)*(volatile float *)&x[-1])
AFTER_TWICE(writes_after, y[n] = 1)
AFTER_TWICE(writes_input, x[0] = 1)
AFTER_TWICE(overruns_workspace, workspace[(n + 15) / 16 * 16] = 1)
AFTER_TWICE(needs_alignment, if ((uintptr_t)y % 8) __builtin_trap())
AFTER_TWICE(refuses_late, return 2)
AFTER_TWICE(hangs, for (volatile int forever = 1; forever;))

SPECIMEN(skips_last) { return twice_run(x, y, n - 1, workspace, context); }
SPECIMEN(refuses) { return 2; }
SPECIMEN(too_new) { __builtin_trap(); }

SPECIMEN(trusts_workspace) {
  for (int64_t i = 0; i < n; i++) y[i] = workspace[i] > x[i] ? workspace[i] : x[i];
  return 0;
}

/* x holds a path. Each process that gets here adds its id to that file, and the first one then waits to be killed. */
SPECIMEN(waits_once) {
  FILE *log = fopen((const char *)x, "a");
  fseek(log, 0, SEEK_END);
  int first = ftell(log) == 0;
  fprintf(log, "%d\n", (int)getpid());
  fclose(log);
  if (first) sleep(600);
  for (int64_t i = 0; i < n; i++) y[i] = (float)i;
  return 0;
}

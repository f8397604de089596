/* Every way to share a small step must cover its tasks once, in ranges of at least a grain that are nearly even. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "context.h"
#include "share.c"

static int64_t next, grain, shortest, longest, faults, cases;

static void step(const void *frame, char *scratch, int64_t begin, int64_t end) {
  (void)frame, (void)scratch;
  faults += begin != next || begin % grain || end - begin < grain;
  shortest = end - begin < shortest ? end - begin : shortest;
  longest = end - begin > longest ? end - begin : longest;
  next = end;
}

static void in_order(void *pool, void (*task)(void *, int32_t, int32_t), void *arg, int32_t count) {
  (void)pool;
  for (int32_t index = 0; index < count; index++) task(arg, index, 0);
}

int main(void) {
  for (int32_t threads = 1; threads <= 9; threads++) {
    const opkiln_context context = {sizeof context, threads, in_order, NULL, NULL};
    const team all = {NULL, &context, NULL, 0};
    for (grain = 1; grain <= 12; grain++) {
      for (int64_t tasks = grain; tasks < grain + 100; tasks++, cases++) {
        next = longest = 0, shortest = tasks;
        share(&all, step, tasks, grain, 100);
        faults += next != tasks || longest - shortest > (threads == 2 ? grain : 2 * grain);
      }
    }
  }
  printf("%ld faults in %ld cases\n", (long)faults, (long)cases);
  return 0;
}

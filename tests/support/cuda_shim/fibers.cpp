// One fiber for each thread of a block. A fiber parks at barriers and at instructions of the whole warp, and goes on
// when all its peers are there.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>

#include "shim.h"

namespace shim {
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
struct Fiber {
  alignas(64) char stack[1 << 16];
  jmp_buf resume;  // swapcontext makes a system call each time, so it only starts a fiber
  bool started;
  State state;
  size_t argument;  // the barrier's line, or what tells one exchange from another
  Offer offered;
};

static Fiber fibers[1024], *current;
static Offer received[1024];
static jmp_buf scheduler;
static unsigned block;
static void (*kernel)(void *);
static const void *parameters;
static size_t parameter_bytes;
static char message[256], taken[256];

bool in_kernel() { return current; }
bool on_own_stack(const void *address) {
  return (size_t)((const char *)address - current->stack) < sizeof current->stack;
}
uint3 thread_index() { return {(unsigned)(current - fibers), 0, 0}; }
uint3 block_index() { return {block, 0, 0}; }

static void park(State state, size_t argument) {
  current->state = state, current->argument = argument;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fault(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (!*message) vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  if (current) park(DONE, 0);
}

const char *take_fault() {
  strcpy(taken, message);
  *message = 0;
  return *taken ? taken : nullptr;
}

void barrier(int line) { park(AT_BARRIER, line); }

const Offer *exchange(size_t site, Offer own) {
  current->offered = own;
  park(AT_EXCHANGE, site);
  return received + (current - fibers) / 32 * 32;
}

Offer from_lane(const Offer *offers, int lane) { return offers[lane]; }

static void fiber_main() {
  for (alignas(16) char own[4096];; park(DONE, 0)) kernel(memcpy(own, parameters, parameter_bytes));
}

static void run_until_parked(Fiber &fiber) {
  current = &fiber;
  if (!_setjmp(scheduler)) {
    if (current->started) _longjmp(current->resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {current->stack, 0, sizeof current->stack};
    makecontext(&context, fiber_main, 0);
    current->started = true;
    setcontext(&context);
  }
  current = nullptr;
}

static bool all_at(State state, Fiber *first, unsigned count) {
  return std::all_of(first, first + count, [&](Fiber &f) { return f.state == state && f.argument == first->argument; });
}

static bool release_parked(unsigned threads) {
  bool released = false;
  for (Fiber *warp = fibers; warp + 32 <= fibers + threads; warp += 32) {
    if (!all_at(AT_EXCHANGE, warp, 32)) continue;
    for (int lane = 0; lane < 32; ++lane) received[warp - fibers + lane] = warp[lane].offered, warp[lane].state = READY;
    released = true;
  }
  if (released || !all_at(AT_BARRIER, fibers, threads)) return released;
  pass_barrier();
  settle_banks();
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
  return true;
}

void run_grid(unsigned blocks, unsigned threads, void (*call)(void *), const void *closure, size_t size) {
  kernel = call, parameters = closure, parameter_bytes = size;
  for (block = 0; block < blocks && !*message; ++block) {
    begin_block();
    forget_copies();
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
    do {
      for (unsigned thread = 0; thread < threads && !*message; ++thread)
        if (fibers[thread].state == READY) run_until_parked(fibers[thread]);
    } while (!*message && release_parked(threads));
    settle_banks();
    if (!all_at(DONE, fibers, threads))
      fault("the threads of block %u do not all reach the same barrier or shuffle", block);
  }
  if (*message)
    for (Fiber &fiber : fibers) fiber.started = false;  // they were left inside the kernel
}
}  // namespace shim

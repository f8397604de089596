/* Runs tasks [begin, end) of one step. `frame` holds the call's arguments; `scratch` is these tasks' own. */
typedef void step_function(const void *frame, char *scratch, int64_t begin, int64_t end);

typedef struct {
  const void *frame;
  const opkiln_context *context;
  char *scratch;
  size_t scratch_bytes;
} team;

typedef struct {
  const team *team;
  step_function *step;
  int64_t tasks, grain, chunks;
  uintptr_t float_mode; /* the caller's */
} job;

/* The register with a thread's rounding and flush-to-zero modes, without its record of past exceptions. */
static uintptr_t float_mode(void) {
#if defined(__x86_64__)
  uint32_t mode;
  __asm__ volatile("stmxcsr %0" : "=m"(mode));
  return mode & ~0x3fu;
#elif defined(__aarch64__)
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
#elif defined(__ARM_FP)
  uint32_t mode;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
  return mode & 0x07ffff00u;
#else
  return 0;
#endif
}

static void set_float_mode(uintptr_t mode) {
#if defined(__x86_64__)
  const uint32_t word = (uint32_t)mode;
  __asm__ volatile("ldmxcsr %0" : : "m"(word) : "memory");
#elif defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#elif defined(__ARM_FP)
  __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory");
#else
  (void)mode;
#endif
}

/* The multiple of the grain that is nearest to an even share, and leaves a grain for each later chunk. */
static int64_t chunk_start(const job *j, int64_t index) {
  const int64_t nearest = (2 * j->tasks * index / j->chunks + j->grain) / (2 * j->grain);
  const int64_t latest = j->tasks / j->grain - (j->chunks - index);
  return index == j->chunks ? j->tasks : (nearest < latest ? nearest : latest) * j->grain;
}

/* Scratch goes with the chunk, so a pool with more workers than the context has threads stays in the workspace. */
static void run_chunk(void *argument, int32_t index, int32_t worker) {
  const job *j = argument;
  char *scratch = j->team->scratch + index * j->team->scratch_bytes;
  const uintptr_t own_mode = float_mode();
  (void)worker;
  if (own_mode != j->float_mode) set_float_mode(j->float_mode);
  j->step(j->team->frame, scratch, chunk_start(j, index), chunk_start(j, index + 1));
  if (own_mode != j->float_mode) set_float_mode(own_mode);
}

/* Run a step in one chunk for each thread, but in no more than `chunks`. */
static __attribute__((noinline)) void share(const team *t, step_function *step, int64_t tasks, int64_t grain,
                                            int64_t chunks) {
  const opkiln_context *context = t->context;
  if (chunks > 1 && context && context->struct_size >= offsetof(opkiln_context, stream) && context->parallel_for) {
    if (chunks > context->threads) chunks = context->threads;
    if (chunks > tasks / grain) chunks = tasks / grain;
    if (chunks > 1) {
      job j = {t, step, tasks, grain, chunks, float_mode()};
      context->parallel_for(context->pool, run_chunk, &j, (int32_t)chunks);
      return;
    }
  }
  if (tasks > 0) step(t->frame, t->scratch, 0, tasks);
}

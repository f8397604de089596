/* Runs tasks [begin, end) of one step. `frame` holds the call's arguments; `scratch` is the running thread's own. */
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
} job;

/* Chunks are equal to within a grain. The last one also takes what is left of a grain. */
static void run_chunk(void *argument, int32_t index, int32_t worker) {
  const job *j = argument;
  const int64_t grains = j->tasks / j->grain;
  const int64_t begin = grains * index / j->chunks * j->grain;
  const int64_t end = index + 1 == j->chunks ? j->tasks : grains * (index + 1) / j->chunks * j->grain;
  j->step(j->team->frame, j->team->scratch + worker * j->team->scratch_bytes, begin, end);
}

/* Run a step in one chunk for each thread, but in no more than `chunks`. */
static __attribute__((noinline)) void share(const team *t, step_function *step, int64_t tasks, int64_t grain,
                                            int64_t chunks) {
  const opkiln_context *context = t->context;
  if (chunks > 1 && context && context->struct_size >= offsetof(opkiln_context, stream) && context->parallel_for) {
    if (chunks > context->threads) chunks = context->threads;
    if (chunks > tasks / grain) chunks = tasks / grain;
    if (chunks > 1) {
      job j = {t, step, tasks, grain, chunks};
      context->parallel_for(context->pool, run_chunk, &j, (int32_t)chunks);
      return;
    }
  }
  if (tasks > 0) step(t->frame, t->scratch, 0, tasks);
}

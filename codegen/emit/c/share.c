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

/* The multiple of the grain that is nearest to an even share, and leaves a grain for each later chunk. */
static int64_t chunk_start(const job *j, int64_t index) {
  const int64_t nearest = (2 * j->tasks * index / j->chunks + j->grain) / (2 * j->grain);
  const int64_t latest = j->tasks / j->grain - (j->chunks - index);
  return index == j->chunks ? j->tasks : (nearest < latest ? nearest : latest) * j->grain;
}

static void run_chunk(void *argument, int32_t index, int32_t worker) {
  const job *j = argument;
  char *scratch = j->team->scratch + worker * j->team->scratch_bytes;
  j->step(j->team->frame, scratch, chunk_start(j, index), chunk_start(j, index + 1));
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

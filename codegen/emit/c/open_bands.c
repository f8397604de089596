/* A chain of kernels over images whose size only the call knows. */
enum { MOST_STAGES = 6 };

typedef struct {
  step_function *run; /* its frame is the chain */
  int64_t tasks, grain, chunks;     /* to run it whole */
  int64_t first_task, tasks_in_row; /* to run some of its rows */
  int64_t rows, row_bytes;          /* of each image that it makes; the last stage's are not in the scratch */
  int64_t stride, extent, above;    /* its row r reads `extent` rows of the stage before, from r * stride - above on */
} chain_stage;

typedef struct {
  const void *frame;
  const chain_stage *stages;
  int64_t last, images;
  int64_t together, cuts;    /* a band is that many images, or one of that many parts of one */
  char *results[MOST_STAGES]; /* where each stage's first row would lie */
} chain;

static int64_t threads_for(const opkiln_context *context, int64_t chunks) {
  const int has_pool = context && context->struct_size >= offsetof(opkiln_context, stream) && context->parallel_for;
  return !has_pool || chunks < 1 || context->threads < 1 ? 1 : context->threads < chunks ? context->threads : chunks;
}

static int64_t within(int64_t value, int64_t most) { return value < 0 ? 0 : value < most ? value : most; }

/* The scratch that a band takes, and where in it each stage's rows start. */
static int64_t band_bytes(const chain *c, int64_t *starts) {
  int64_t height = (c->stages[c->last].rows + c->cuts - 1) / c->cuts, bytes = 0;
  for (int64_t i = c->last - 1; i >= 0; i--) {
    const chain_stage *maker = &c->stages[i], *reader = maker + 1;
    height = c->cuts == 1 ? maker->rows : within((height - 1) * reader->stride + reader->extent, maker->rows);
    starts[i] = bytes;
    bytes += (c->together * height * maker->row_bytes + 63) / 64 * 64;
  }
  return bytes;
}

/* The row of the stage before that lies this far into what a row reads. Rows are counted through all images. */
static int64_t row_read(const chain_stage *reader, int64_t row, int64_t reach) {
  const int64_t rows = reader[-1].rows;
  return row / reader->rows * rows + within(row % reader->rows * reader->stride - reader->above + reach, rows);
}

/* A thread's first band computes all that it needs, and later ones reuse its last rows. */
static void run_bands(const void *frame, char *scratch, int64_t begin, int64_t end) {
  chain c = *(const chain *)frame;
  const int64_t rows = c.stages[c.last].rows;
  int64_t starts[MOST_STAGES], first[MOST_STAGES], past[MOST_STAGES] = {0};
  band_bytes(&c, starts);
  for (int64_t band = begin; band < end; band++) {
    int64_t i = c.last;
    first[i] = within(band * c.together * rows / c.cuts, c.images * rows);
    past[i] = within((band + 1) * c.together * rows / c.cuts, c.images * rows);
    for (; i > 0 && first[i] < past[i]; i--) {
      const chain_stage *reader = &c.stages[i];
      const int64_t needed = row_read(reader, first[i], 0), held = past[i - 1], size = reader[-1].row_bytes;
      if (needed < held) memmove(scratch + starts[i - 1], c.results[i - 1] + needed * size, (held - needed) * size);
      c.results[i - 1] = (char *)((uintptr_t)(scratch + starts[i - 1]) - (uintptr_t)(needed * size));
      first[i - 1] = needed < held ? held : needed;
      past[i - 1] = row_read(reader, past[i] - 1, reader->extent);
    }
    for (; i <= c.last; i++) {
      const chain_stage *s = &c.stages[i];
      const int64_t from = first[i] * s->tasks_in_row, to = past[i] * s->tasks_in_row;
      if (from < to) s->run(&c, scratch, s->first_task + from, s->first_task + to);
    }
  }
}

/* Whole if that takes no more than `room` bytes of scratch, which a band of one row fits, or else in bands of about
   `budget` bytes. */
static void run_chain(const team *t, const chain_stage *stages, int64_t count, int64_t images, int64_t budget,
                      int64_t room) {
  chain c = {t->frame, stages, count - 1, images, images, 1, {0}};
  const team whole = {&c, t->context, t->scratch, t->scratch_bytes};
  const int64_t rows = stages[c.last].rows;
  int64_t starts[MOST_STAGES], chunks = 0;
  if (images * rows == 0) return;
  if (band_bytes(&c, starts) <= room) {
    for (int64_t i = 0; i < c.last; i++) c.results[i] = t->scratch + starts[i];
    for (int64_t i = 0; i < count; i++) share(&whole, stages[i].run, stages[i].tasks, stages[i].grain, stages[i].chunks);
    return;
  }
  for (int64_t i = 0; i < count; i++) chunks += stages[i].chunks;
  c.together = 1;
  const int64_t image_bytes = band_bytes(&c, starts), threads = threads_for(t->context, chunks);
  c.cuts = (image_bytes + budget - 1) / budget;
  if (c.cuts == 1 && images >= threads) {
    c.together = within(budget / image_bytes, images / threads);
  } else { /* as many bands for each thread */
    c.cuts = within(((images * c.cuts + threads - 1) / threads * threads + images - 1) / images, rows);
    while (band_bytes(&c, starts) > room) c.cuts++;
  }
  share(&whole, run_bands, (images * c.cuts + c.together - 1) / c.together, 1, chunks);
}

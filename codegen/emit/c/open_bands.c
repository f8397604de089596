/* A chain of kernels whose bands the call works out. Rows and lines are counted through all images. */
enum { MOST_STAGES = 24 };

typedef struct {
  int64_t stage, stride, extent, above; /* row r reads `extent` lines of that stage's result, from r * stride - above on */
} chain_read;

typedef struct {
  step_function *run;               /* its frame is the chain */
  int64_t tasks, grain, chunks;     /* to run it whole */
  int64_t first_task, tasks_in_row; /* to run some of its rows */
  int64_t rows, unit;               /* of each image; it is cut into parts of `unit` rows, and the last takes the rest */
  int64_t lines, lines_in_row, line_bytes; /* of each image of its result; the last stage's is not in the scratch */
  int64_t rate, per_rows, slack;    /* a band holds `rate` lines for so many rows of the last stage, and `slack` more */
  int64_t slot;                     /* the first of the stages whose results take turns in one part of the scratch */
  int64_t read_count;
  const chain_read *reads;
} chain_stage;

typedef struct {
  const void *frame;
  const chain_stage *stages;
  int64_t last, images;
  int64_t together, cuts;     /* a band is that many images, or one of that many parts of one */
  char *results[MOST_STAGES]; /* where each stage's first line would lie */
} chain;

static int64_t threads_for(const opkiln_context *context, int64_t chunks) {
  const int has_pool = context && context->struct_size >= offsetof(opkiln_context, stream) && context->parallel_for;
  return !has_pool || chunks < 1 || context->threads < 1 ? 1 : context->threads < chunks ? context->threads : chunks;
}

static int64_t within(int64_t value, int64_t most) { return value < 0 ? 0 : value < most ? value : most; }

static int64_t parts_of(const chain_stage *s) { return s->rows > s->unit ? s->rows / s->unit : 1; }

/* The scratch that a band takes, and where in it each stage's lines start. */
static int64_t band_bytes(const chain *c, int64_t *starts) {
  const chain_stage *last = &c->stages[c->last];
  const int64_t height = (parts_of(last) + c->cuts - 1) / c->cuts * last->unit + last->rows % last->unit;
  int64_t total = 0;
  for (int64_t i = 0; i < c->last; i++) { /* at first the bytes of each slot */
    const chain_stage *s = &c->stages[i];
    const int64_t most = c->cuts == 1 ? s->lines : (height * s->rate + s->per_rows - 1) / s->per_rows + s->slack;
    const int64_t bytes = (c->together * within(most, s->lines) * s->line_bytes + 63) / 64 * 64;
    if (s->slot == i || starts[s->slot] < bytes) starts[s->slot] = bytes;
  }
  for (int64_t i = 0; i < c->last; i++) {
    const int64_t slot = c->stages[i].slot, bytes = slot == i ? starts[i] : 0;
    starts[i] = slot == i ? total : starts[slot];
    total += bytes;
  }
  return total;
}

/* The first row of an image's part, or of the next image after its last part. */
static int64_t part_start(const chain_stage *s, int64_t image, int64_t part) {
  return image * s->rows + (part < parts_of(s) ? part * s->unit : s->rows);
}

/* The first row of the part that holds a line, or with `beyond` the row after that part. */
static int64_t row_of_line(const chain_stage *s, int64_t line, int beyond) {
  const int64_t part = within(line % s->lines / (s->lines_in_row * s->unit), parts_of(s) - 1);
  return part_start(s, line / s->lines, part + beyond);
}

/* The line of a result that lies `reach` lines past where a stage's row starts, within the same image. */
static int64_t line_at(const chain_stage *s, int64_t row, int64_t stride, int64_t reach, int64_t lines) {
  return row / s->rows * lines + within(row % s->rows * stride + reach, lines);
}

/* A thread's first band computes all that it needs, and later ones reuse its last lines. */
static void run_bands(const void *frame, char *scratch, int64_t begin, int64_t end) {
  chain c = *(const chain *)frame;
  const chain_stage *last = &c.stages[c.last];
  const int64_t parts = parts_of(last);
  /* Until a stage's turn comes, `first` and `wanted` are the lines that its readers need. */
  int64_t starts[MOST_STAGES], first[MOST_STAGES], wanted[MOST_STAGES], past[MOST_STAGES] = {0};
  band_bytes(&c, starts);
  for (int64_t band = begin; band < end; band++) {
    const int64_t from = band * c.together * parts / c.cuts;
    const int64_t to = within((band + 1) * c.together * parts / c.cuts, c.images * parts);
    for (int64_t i = 0; i < c.last; i++) first[i] = INT64_MAX, wanted[i] = 0;
    first[c.last] = part_start(last, from / parts, from % parts);
    past[c.last] = part_start(last, to / parts, to % parts);
    for (int64_t i = c.last; i >= 0; i--) {
      const chain_stage *s = &c.stages[i];
      if (i < c.last) {
        const int64_t needed = first[i], held = line_at(s, past[i], s->lines_in_row, 0, s->lines);
        first[i] = needed < held ? past[i] : row_of_line(s, needed, 0);
        past[i] = wanted[i] > held && wanted[i] > needed ? row_of_line(s, wanted[i] - 1, 1) : first[i];
        const int64_t origin = needed < held ? needed : line_at(s, first[i], s->lines_in_row, 0, s->lines);
        if (needed < held)
          memmove(scratch + starts[i], c.results[i] + needed * s->line_bytes, (held - needed) * s->line_bytes);
        c.results[i] = (char *)((uintptr_t)(scratch + starts[i]) - (uintptr_t)(origin * s->line_bytes));
      }
      for (const chain_read *r = s->reads; r < s->reads + s->read_count; r++) {
        const int64_t lines = c.stages[r->stage].lines, low = line_at(s, first[i], r->stride, -r->above, lines);
        const int64_t high = first[i] < past[i] ? line_at(s, past[i] - 1, r->stride, r->extent - r->above, lines) : 0;
        if (first[r->stage] > low) first[r->stage] = low;
        if (wanted[r->stage] < high) wanted[r->stage] = high;
      }
    }
    for (int64_t i = 0; i <= c.last; i++) {
      const chain_stage *s = &c.stages[i];
      const int64_t task = s->first_task + first[i] * s->tasks_in_row, count = (past[i] - first[i]) * s->tasks_in_row;
      if (count > 0) s->run(&c, scratch, task, task + count);
    }
  }
}

/* Whole if that takes no more than `room` bytes of scratch, which a band of one part fits, or else in bands of about
   `budget` bytes. */
static void run_chain(const team *t, const chain_stage *stages, int64_t count, int64_t images, int64_t budget,
                      int64_t room) {
  chain c = {t->frame, stages, count - 1, images, images, 1, {0}};
  const team whole = {&c, t->context, t->scratch, t->scratch_bytes};
  int64_t starts[MOST_STAGES], chunks = 0;
  if (images * stages[c.last].rows == 0) return;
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
    const int64_t even = ((images * c.cuts + threads - 1) / threads * threads + images - 1) / images;
    c.cuts = within(even, parts_of(&stages[c.last]));
    while (band_bytes(&c, starts) > room) c.cuts++;
  }
  share(&whole, run_bands, (images * c.cuts + c.together - 1) / c.together, 1, chunks);
}

/* How harness.c calls a CUDA library. Each buffer has a twin on the device, with the same poison around it. */
#include <cuda_runtime_api.h>

enum { TIMED_PASSES = 8 }; /* a timer's two events take longer than a small kernel, so they enclose several launches */

typedef struct {
  size_t timer;
  cudaEvent_t start, end;
} span;

struct replay {
  cudaGraphExec_t graph; /* NULL for a function that waits for the device, which cannot be captured */
  span *spans;
  size_t used, made;
  unsigned event_flags;
};

static struct {
  uint32_t struct_size;
  int32_t threads;
  void *parallel_for, *pool;
  cudaStream_t stream;
} gpu = {sizeof gpu, 1, NULL, NULL, NULL}; /* an opkiln_context */

static cudaEvent_t round_start, round_end;
static struct replay *noting; /* NULL in the run whose results are checked */

static void need(cudaError_t error) {
  if (error != cudaSuccess) fail("broken", "the GPU reported an error: %s", cudaGetErrorString(error));
}

/* After a fault the context is of no more use, so it ends the process as a signal would. */
static void watch(cudaError_t error) {
  if (error != cudaSuccess) fail("crashed", "faulted on the GPU: %s", cudaGetErrorString(error));
}

static void open_device(void) {
  struct cudaDeviceProp device;
  const cudaError_t error = cudaGetDeviceProperties(&device, 0);
  if (error != cudaSuccess) fail("broken", "CUDA finds no GPU (%s); see what nvidia-smi says", cudaGetErrorString(error));
  fprintf(stderr, "\nopkiln-gpu %s\n", device.name);
  need(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));
  need(cudaEventCreate(&round_start));
  need(cudaEventCreate(&round_end));
}

static void move(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  if (bytes) need(cudaMemcpyAsync(to, from, bytes, kind, gpu.stream));
}

static void attach(call *c) {
  const size_t tensors = c->inputs + c->outputs;
  c->context = &gpu;
  for (size_t i = 0; i <= tensors; i++) {
    const buffer *b = &c->buffers[i];
    void *twin;
    need(cudaMalloc(&twin, b->page_bytes));
    need(cudaMemsetAsync(twin, c->poison, b->page_bytes, gpu.stream));
    c->pointers[i] = (char *)twin + (b->data - b->pages);
    if (i < c->inputs || (c->header_bytes && i == tensors - 1))
      move(c->pointers[i], b->data, b->bytes, cudaMemcpyHostToDevice);
  }
  need(cudaStreamSynchronize(gpu.stream));
}

static int32_t run_to_end(call *c) {
  const size_t tensors = c->inputs + c->outputs;
  int32_t status = c->function->run(c->pointers, c->dims, c->context);
  watch(cudaStreamSynchronize(gpu.stream));
  if (!status) status = c->function->wait(c->pointers[tensors], c->context);
  for (size_t i = c->inputs; i <= tensors; i++) {
    const buffer *b = &c->buffers[i];
    const char *twin = c->pointers[i];
    const size_t before = (size_t)(b->data - b->pages), skipped = i == tensors ? b->bytes : 0;
    move(b->pages, twin - before, before, cudaMemcpyDeviceToHost);
    move(b->data + skipped, twin + skipped, b->page_bytes - before - skipped, cudaMemcpyDeviceToHost);
  }
  need(cudaStreamSynchronize(gpu.stream));
  return status;
}

int harness_is_timing(void) { return noting != NULL; }

int harness_next_pass(size_t timer, int pass) {
  if (!noting) return pass == 0;
  if (pass == 0 && noting->used == noting->made) {
    noting->spans = realloc(noting->spans, ++noting->made * sizeof(span));
    if (!noting->spans) fail("broken", "the machine is out of memory");
    need(cudaEventCreate(&noting->spans[noting->used].start));
    need(cudaEventCreate(&noting->spans[noting->used].end));
  }
  if (pass == 0) noting->spans[noting->used++].timer = timer;
  const span *latest = &noting->spans[noting->used - 1];
  if (pass == 0 || pass == TIMED_PASSES)
    watch(cudaEventRecordWithFlags(pass ? latest->end : latest->start, gpu.stream, noting->event_flags));
  return pass < TIMED_PASSES;
}

static int32_t enqueue_noting(const call *c, unsigned event_flags) {
  noting = c->replay;
  noting->used = 0;
  noting->event_flags = event_flags;
  const int32_t status = c->function->run(c->pointers, c->dims, c->context);
  noting = NULL;
  return status;
}

/* Only external events become nodes of a graph, and have times. */
static void capture(call *c) {
  cudaGraph_t graph = NULL;
  c->replay = allocate(1, sizeof *c->replay);
  need(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal));
  const int32_t status = enqueue_noting(c, cudaEventRecordExternal);
  if (cudaStreamEndCapture(gpu.stream, &graph) == cudaSuccess && !status)
    need(cudaGraphInstantiateWithFlags(&c->replay->graph, graph, 0));
  else
    cudaGetLastError();
}

static void enqueue(const call *c) {
  move(c->pointers[c->inputs + c->outputs - !!c->header_bytes], c->header, c->header_bytes, cudaMemcpyHostToDevice);
  if (c->replay->graph) watch(cudaGraphLaunch(c->replay->graph, gpu.stream));
  else enqueue_noting(c, cudaEventRecordDefault);
}

static double nanoseconds_between(cudaEvent_t start, cudaEvent_t end) {
  float milliseconds;
  need(cudaEventElapsedTime(&milliseconds, start, end));
  return milliseconds * 1e6;
}

/* The timers get the last run's times, since each run records the same events again. */
static uint64_t time_repeats(call *c, uint64_t repeats) {
  if (!c->replay) capture(c);
  enqueue(c); /* the device is busy with this while the host gets ahead of it */
  watch(cudaEventRecord(round_start, gpu.stream));
  for (uint64_t i = 0; i < repeats; i++) enqueue(c);
  watch(cudaEventRecord(round_end, gpu.stream));
  watch(cudaStreamSynchronize(gpu.stream));
  for (size_t i = 0; i < c->replay->used; i++) {
    const span *s = &c->replay->spans[i];
    harness_timers[s->timer] += (int64_t)(nanoseconds_between(s->start, s->end) * (double)repeats / TIMED_PASSES);
  }
  const uint64_t spent = (uint64_t)nanoseconds_between(round_start, round_end), least = 100 * repeats;
  return spent > least ? spent : least; /* or warming up a function without kernels would not end */
}

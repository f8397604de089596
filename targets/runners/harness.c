/* Runs and times a library's functions on a machine that has nothing installed. jobs.py writes the job that it reads
 * from standard input, and reads the answer from standard output. Both are little-endian 64-bit words and raw bytes.
 *
 * Every buffer lies between two inaccessible pages, and the rest of its own pages is poisoned and checked afterwards.
 */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

#ifdef HARNESS_GPU
enum { ALIGNMENT = 256, MARGIN = 4096 }; /* a device has no guard pages, so poison lies on both sides */
#else
enum { ALIGNMENT = 64, MARGIN = 0 };
#endif
enum placement { ALIGNED, AT_START, AT_END, ONE_ELEMENT_IN };

typedef struct {
  unsigned char *pages, *data;
  size_t page_bytes, bytes;
} buffer;

typedef struct {
  const harness_function *function;
  const void *context;
  int64_t *dims;
  size_t inputs, outputs;
  buffer *buffers; /* the inputs, the outputs, and last the workspace */
  void **pointers;
  enum placement placement;
  int poison;
  size_t header_bytes; /* of the state, if the last output is one */
  void *header;
  int32_t status;
  uint64_t repeats;
  struct replay *replay; /* on a GPU */
} call;

static call *calls;
static volatile size_t current;
static size_t page;

static void fail(const char *kind, const char *format, ...);
static void report_if_stray(const unsigned char *address);

#ifdef _WIN32
#include "harness_windows.h"
#else
#include "harness_posix.h"
#endif

/* The last line of standard error tells the host what went wrong, and in which call. */
static void fail(const char *kind, const char *format, ...) {
  char detail[200], line[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(detail, sizeof detail, format, arguments);
  va_end(arguments);
  int length = snprintf(line, sizeof line, "\nopkiln-harness %s %zu %s\n", kind, current, detail);
  _exit(write(2, line, (size_t)length) < 0 ? 4 : 3);
}

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail("broken", "the machine is out of memory");
  return memory;
}

static void receive(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) fail("broken", "the job was cut short");
}

static uint64_t receive_word(void) {
  uint64_t word;
  receive(&word, sizeof word);
  return word;
}

static void send_word(uint64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void report_stray(const call *c, size_t index, const unsigned char *address, const char *verb) {
  const buffer *b = &c->buffers[index];
  char name[40] = "the workspace";
  if (index < c->inputs) snprintf(name, sizeof name, "input %zu", index);
  else if (index < c->inputs + c->outputs) snprintf(name, sizeof name, "output %zu", index - c->inputs);
  fail("crashed", "%s byte %td of %s, which has %zu bytes", verb, address - b->data, name, b->bytes);
}

/* Fails if the address of a fault lies in a buffer's pages or their fences. */
static void report_if_stray(const unsigned char *address) {
  const call *c = calls ? &calls[current] : NULL;
  for (size_t i = 0; c && c->buffers && i <= c->inputs + c->outputs; i++) {
    const buffer *b = &c->buffers[i];
    if (!b->pages || address < b->pages - page || address >= b->pages + b->page_bytes + page) continue;
    int read_only = address >= b->pages && address < b->pages + b->page_bytes;
    report_stray(c, i, address, read_only ? "wrote to" : "touched");
  }
}

static buffer place(const call *c, uint64_t bytes, size_t element) {
  if (bytes > SIZE_MAX / 2) fail("broken", "a buffer does not fit the machine's address space");
  buffer b = {.bytes = bytes, .page_bytes = (bytes + ALIGNMENT + 2 * MARGIN + page - 1) / page * page};
  b.pages = fenced_pages(b.page_bytes);
  if (!b.pages) fail("broken", "the machine has no memory for a buffer of %zu bytes", b.bytes);
  memset(b.pages, c->poison, b.page_bytes);
  size_t slack = b.page_bytes - 2 * MARGIN - b.bytes;
  size_t offsets[] = {
      [ALIGNED] = slack - slack % ALIGNMENT,
      [AT_START] = 0,
      [AT_END] = slack - slack % element,
      [ONE_ELEMENT_IN] = element,
  };
  b.data = b.pages + MARGIN + offsets[c->placement];
  return b;
}

#ifdef HARNESS_GPU
#include "harness_gpu.h"
#else
static void open_device(void) {}

static void attach(call *c) {
  for (size_t i = 0; i <= c->inputs + c->outputs; i++) c->pointers[i] = c->buffers[i].data;
}

static int32_t run_to_end(call *c) { return c->function->run(c->pointers, c->dims, c->context); }

static uint64_t time_repeats(call *c, uint64_t repeats) {
  uint64_t start = nanoseconds();
  for (uint64_t i = 0; i < repeats; i++) {
    /* A cache would otherwise grow until calls are refused. */
    if (c->header_bytes) memcpy(c->pointers[c->inputs + c->outputs - 1], c->header, c->header_bytes);
    c->function->run(c->pointers, c->dims, c->context);
  }
  return nanoseconds() - start;
}
#endif

static void receive_call(call *c) {
  c->function = &harness_functions[receive_word()];
  int32_t threads = (int32_t)receive_word();
  c->placement = (enum placement)receive_word();
  c->poison = (int)receive_word();
  c->header_bytes = receive_word();
  size_t dims = receive_word();
  c->inputs = receive_word();
  c->outputs = receive_word();
  c->dims = allocate(dims, sizeof *c->dims);
  receive(c->dims, dims * sizeof *c->dims);
  if (!c->function->supported()) fail("unsupported", "");
  c->context = threads > 1 ? harness_context(threads) : NULL;
  if (threads > 1 && !c->context) fail("broken", "%d threads could not be started", (int)threads);

  size_t tensors = c->inputs + c->outputs;
  c->buffers = allocate(tensors + 1, sizeof *c->buffers);
  c->pointers = allocate(tensors + 1, sizeof *c->pointers);
  for (size_t i = 0; i < tensors; i++) {
    uint64_t bytes = receive_word();
    size_t element = receive_word();
    int is_state = c->header_bytes && i == tensors - 1;
    buffer b = c->buffers[i] = place(c, bytes, is_state ? ALIGNMENT : element);
    if (is_state) {
      receive(b.data, b.bytes);
      c->header = memcpy(allocate(c->header_bytes, 1), b.data, c->header_bytes);
    }
    if (i < c->inputs) {
      receive(b.data, b.bytes);
      make_read_only(b.pages, b.page_bytes);
    }
  }
  c->buffers[tensors] = place(c, c->function->workspace_bytes(c->dims, threads), ALIGNMENT);
  attach(c);
}

static void check_poison(const call *c, size_t index, const unsigned char *from, const unsigned char *to) {
  for (; from < to; from++)
    if (*from != c->poison) report_stray(c, index, from, "wrote to");
}

static void run_once(call *c) {
  c->status = run_to_end(c);
  send_word((uint64_t)(int64_t)c->status);
  for (size_t i = c->inputs; i <= c->inputs + c->outputs; i++) {
    const buffer *b = &c->buffers[i];
    check_poison(c, i, b->pages, b->data);
    check_poison(c, i, b->data + b->bytes, b->pages + b->page_bytes);
    if (i < c->inputs + c->outputs) fwrite(b->data, 1, b->bytes, stdout);
  }
}

/* Warming up also finds how many repeats fill a round. */
static void warm_up(call *c, uint64_t warm_up_ns, uint64_t round_ns) {
  uint64_t spent = 0, done = 0;
  do {
    uint64_t repeats = done / 4 + 1;
    spent += time_repeats(c, repeats);
    done += repeats;
  } while (spent < warm_up_ns);
  c->repeats = (uint64_t)((double)round_ns * (double)done / (double)(spent + 1)) + 1;
}

/* The one argument, if any, is where the job starts: a device gets this program and its job as a single file. */
int main(int argc, char **argv) {
  page = page_size();
  use_binary_streams();
  if (argc > 1 && fseek(stdin, atol(argv[1]), SEEK_SET)) fail("broken", "the job was not found");
  catch_faults(receive_word());
  uint64_t rounds = receive_word();
  uint64_t round_ns = receive_word();
  uint64_t warm_up_ns = receive_word();
  size_t count = receive_word();
  calls = allocate(count, sizeof *calls);
  open_device();

  for (current = 0; current < count; current++) receive_call(&calls[current]);
  fputs("opkiln-answer\n", stdout);
  for (current = 0; current < count; current++) run_once(&calls[current]);
  for (current = 0; current < count && rounds; current++) warm_up(&calls[current], warm_up_ns, round_ns);
  /* The calls take turns, so that a noisy moment is not charged to one of them. */
  for (uint64_t round = 0; round < rounds; round++) {
    for (current = 0; current < count; current++) {
      for (size_t i = 0; i < harness_timer_count; i++) harness_timers[i] = 0;
      send_word(time_repeats(&calls[current], calls[current].repeats));
      send_word(calls[current].repeats);
      for (size_t i = 0; i < harness_timer_count; i++) send_word((uint64_t)harness_timers[i]);
    }
  }
  return fflush(stdout) ? 4 : 0;
}

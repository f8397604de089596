/* harness.c for a Cortex-M with no system: it starts the core, and takes the same job and gives the same answer as
 * files of the host's, by semihosting. It times nothing, but reports each call's clock ticks and stack.
 *
 * There are no pages to guard. Buffers have poisoned margins instead, which show a stray write but not a stray read.
 */
#include "harness.h"

enum { ALIGNMENT = 64, MARGIN = 256, PAINT = 0x5a };
enum placement { ALIGNED, AT_START, AT_END, ONE_ELEMENT_IN };
enum request { OPEN = 1, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x20 };

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xe000ed88)
#define FAULT_STATUS REGISTER(0xe000ed28)
#define TICK_CONTROL REGISTER(0xe000e010)
#define TICK_RELOAD REGISTER(0xe000e014)
#define TICK_VALUE REGISTER(0xe000e018)
#define TICKS_IN_PERIOD (1u << 24)

typedef struct {
  unsigned char *first, *data, *past;
  size_t bytes;
  uint32_t digest;
} buffer;

extern unsigned char board_stack_bottom[], board_stack_top[], board_free[], board_end[];
static unsigned char *unused;
static uintptr_t job, answer;
static size_t current;
static volatile uint32_t periods;

static uintptr_t ask_host(enum request request, const void *arguments) {
  register uintptr_t result __asm__("r0") = request;
  register const void *block __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
  return result;
}

static void print(const char *text) { ask_host(PRINT, text); }

static void print_number(uint64_t number) {
  char digits[24] = {0}, *first = digits + sizeof digits - 1;
  do *--first = (char)('0' + number % 10);
  while (number /= 10);
  print(first);
}

static void leave(uintptr_t status) {
  for (;;) ask_host(EXIT, (const uintptr_t[]){0x20026 /* the application has ended */, status});
}

/* Standard error tells the host what went wrong, and in which call. */
static void fail(const char *kind, const char *detail, const size_t *number) {
  print("\nopkiln-harness "), print(kind), print(" "), print_number(current), print(" "), print(detail);
  if (number) print_number(*number);
  print("\n");
  leave(3);
}

static void receive(void *data, size_t bytes) {
  if (ask_host(READ, (const uintptr_t[]){job, (uintptr_t)data, bytes})) fail("broken", "the job was cut short", NULL);
}

static void send(const void *data, size_t bytes) { ask_host(WRITE, (const uintptr_t[]){answer, (uintptr_t)data, bytes}); }

static uint64_t receive_word(void) {
  uint64_t word = 0;
  receive(&word, sizeof word);
  return word;
}

static void *allocate(uint64_t bytes) {
  unsigned char *start = unused + -(uintptr_t)unused % ALIGNMENT;
  if (bytes > (size_t)(board_end - start)) fail("broken", "its buffers do not fit the board's memory", NULL);
  unused = start + bytes;
  return start;
}

static uint32_t digest(const buffer *b) {
  uint32_t sum = 0;
  for (size_t i = 0; i < b->bytes; i++) sum = sum * 31 + b->data[i];
  return sum;
}

static buffer place(uint64_t bytes, size_t element, enum placement placement, int poison) {
  buffer b = {.first = allocate(bytes + 2 * MARGIN), .bytes = (size_t)bytes};
  b.past = unused;
  b.data = b.first + MARGIN + (placement == ONE_ELEMENT_IN ? element : 0);
  __builtin_memset(b.first, poison, (size_t)(b.past - b.first));
  return b;
}

static void check_poison(const unsigned char *from, const unsigned char *to, int poison, size_t argument) {
  for (; from < to; from++)
    if (*from != poison) fail("crashed", "wrote outside its argument ", &argument);
}

static uint64_t ticks(void) {
  uint32_t before, value;
  do before = periods, value = TICK_VALUE;
  while (before != periods || value == 0);
  return (uint64_t)before * TICKS_IN_PERIOD + (TICKS_IN_PERIOD - value);
}

static __attribute__((noinline)) int32_t run(const harness_function *function, void **pointers, const int64_t *dims) {
  volatile unsigned char *deepest = board_stack_bottom, *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (volatile unsigned char *byte = deepest; byte < top; byte++) *byte = PAINT;
  const uint64_t start = ticks();
  const int32_t status = function->run(pointers, dims, NULL);
  const uint64_t elapsed = ticks() - start;
  while (deepest < top && *deepest == PAINT) deepest++;
  print("opkiln-board "), print_number(elapsed), print(" "), print_number((size_t)(top - deepest));
  print("\n");
  return status;
}

static void serve_call(void) {
  const harness_function *function = &harness_functions[receive_word()];
  receive_word(); /* the threads */
  const enum placement placement = (enum placement)receive_word();
  const int poison = (int)receive_word(), has_state = receive_word() != 0;
  const size_t dim_count = receive_word(), inputs = receive_word(), tensors = inputs + receive_word();
  unused = board_free;
  int64_t *dims = allocate(dim_count * sizeof *dims);
  receive(dims, dim_count * sizeof *dims);
  buffer *buffers = allocate((tensors + 1) * sizeof *buffers);
  void **pointers = allocate((tensors + 1) * sizeof *pointers);
  for (size_t i = 0; i < tensors; i++) {
    const uint64_t bytes = receive_word(), element = receive_word();
    const int is_state = has_state && i == tensors - 1;
    buffers[i] = place(bytes, is_state ? ALIGNMENT : element, placement, poison);
    if (is_state || i < inputs) receive(buffers[i].data, buffers[i].bytes);
    if (i < inputs) buffers[i].digest = digest(&buffers[i]);
  }
  buffers[tensors] = place(function->workspace_bytes(dims, 1), ALIGNMENT, placement, poison);
  for (size_t i = 0; i <= tensors; i++) pointers[i] = buffers[i].data;

  const int64_t status = run(function, pointers, dims);
  send(&status, sizeof status);
  for (size_t i = 0; i <= tensors; i++) {
    const buffer *b = &buffers[i];
    check_poison(b->first, b->data, poison, i);
    check_poison(b->data + b->bytes, b->past, poison, i);
    if (i < inputs && digest(b) != b->digest) fail("crashed", "wrote to input ", &i);
    if (i >= inputs && i < tensors) send(b->data, b->bytes);
  }
}

static __attribute__((noinline)) void serve(void) {
  static const char greeting[] = "opkiln-answer\n";
  job = ask_host(OPEN, (const uintptr_t[]){(uintptr_t) "job", 1 /* rb */, 3});
  answer = ask_host(OPEN, (const uintptr_t[]){(uintptr_t) "answer", 5 /* wb */, 6});
  for (int i = 0; i < 4; i++) receive_word(); /* the host keeps the time limit, and asks for no timing */
  const size_t count = receive_word();
  send(greeting, sizeof greeting - 1);
  for (current = 0; current < count; current++) serve_call();
  leave(0);
}

extern void (*const board_constructors[])(void), (*const board_constructors_end[])(void);

/* QEMU has loaded the data and cleared the rest. */
void board_start(void) {
  COPROCESSOR_ACCESS |= 0xfu << 20; /* the FPU, and Helium */
  __asm__ volatile("dsb\n\tisb" : : : "memory");
  TICK_RELOAD = TICKS_IN_PERIOD - 1, TICK_VALUE = 0, TICK_CONTROL = 7; /* on the core's clock, with interrupts */
  for (void (*const *each)(void) = board_constructors; each < board_constructors_end; each++) (*each)();
  serve();
}

static void on_fault(void) { fail("crashed", "raised a fault, with a CFSR of ", &(size_t){FAULT_STATUS}); }

static void on_period(void) { periods++; }

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*handlers[15])(void);
} vectors = {board_stack_top, {board_start, on_fault, on_fault, [14] = on_period}};

/* What harness.c needs of Linux or macOS. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static void use_binary_streams(void) {}

static uint64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static void *fenced_pages(size_t bytes) {
  char *mapping = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return mapping == MAP_FAILED || mprotect(mapping + page, bytes, PROT_READ | PROT_WRITE) ? NULL : mapping + page;
}

static void make_read_only(void *pages, size_t bytes) { mprotect(pages, bytes, PROT_READ); }

static void on_signal(int number, siginfo_t *info, void *unused) {
  (void)unused;
  if (number == SIGALRM) fail("timeout", "");
  if (number == SIGSEGV || number == SIGBUS) report_if_stray(info->si_addr);
  fail("crashed", "was ended by signal %d (%s)", number, strsignal(number));
}

static void catch_faults(uint64_t limit_microseconds) {
  static char stack[1 << 17]; /* so that a stack overflow is reported too */
  const stack_t alternate = {.ss_sp = stack, .ss_size = sizeof stack};
  const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGALRM};
  struct sigaction action = {.sa_flags = SA_SIGINFO | SA_ONSTACK};
  action.sa_sigaction = on_signal;
  sigaltstack(&alternate, NULL);
  sigset_t caught;
  sigemptyset(&caught);
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
    sigaction(numbers[i], &action, NULL);
    sigaddset(&caught, numbers[i]);
  }
  sigprocmask(SIG_UNBLOCK, &caught, NULL);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  struct itimerval limit = {.it_value = {limit_microseconds / 1000000, limit_microseconds % 1000000}};
  setitimer(ITIMER_REAL, &limit, NULL);
}

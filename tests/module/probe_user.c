/* Calls Windows' stack probe on a stack that grows as one does there: only by the page below its last. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 64, HEADROOM = 256 };

static char *volatile lowest;

static void grow(int number, siginfo_t *info, void *unused) {
  char *address = info->si_addr;
  if (address >= lowest || address < lowest - PAGE) _Exit(1);
  mprotect(lowest -= PAGE, PAGE, PROT_READ | PROT_WRITE);
}

/* Prints how many pages a frame of the given bytes has opened. */
int main(int argc, char **argv) {
  static char spare[1 << 16];
  sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = grow, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
  char *first = (char *)mmap(NULL, PAGES * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (PAGES - 1) * PAGE;
  mprotect(lowest = first, PAGE, PROT_READ | PROT_WRITE);
  const uint64_t bytes = strtoull(argv[1], NULL, 10);
#ifdef __x86_64__
  __asm__ volatile("mov %%rsp, %%rbx; mov %0, %%rsp; call __chkstk; mov %%rbx, %%rsp"
                   : : "r"(first + HEADROOM), "a"(bytes) : "rbx", "cc", "memory");
#else
  __asm__ volatile("mov x19, sp; mov sp, %0; lsr x15, %1, #4; bl __chkstk; mov sp, x19"
                   : : "r"(first + HEADROOM), "r"(bytes) : "x15", "x16", "x17", "x19", "x30", "cc", "memory");
#endif
  return printf("%d", (int)((first - lowest) / PAGE)) < 0;
}

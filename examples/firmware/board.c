/* What a vendor's start-up code does. The one thing that opkiln asks of it is to switch the FPU on. */
#include "board.h"

#include <stdint.h>
#include <string.h>

extern char data_in_flash[], data_start[], data_end[], bss_end[], stack_top[];
int main(void);

static void ask_debugger(uintptr_t request, const void *argument) {
  register uintptr_t first __asm__("r0") = request;
  register const void *second __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(first) : "r"(second) : "memory");
}

void board_print(const char *text) { ask_debugger(4, text); }

static void leave(int status) { ask_debugger(0x20, (const uintptr_t[]){0x20026, (uintptr_t)status}); }

static void on_fault(void) { leave(2); }

void on_reset(void) {
  *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* CPACR: the FPU, and Helium */
  __asm__ volatile("dsb\n\tisb" : : : "memory");
  memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
  memset(data_end, 0, (size_t)(bss_end - data_end));
  leave(main());
}

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {on_reset, on_fault, on_fault}};

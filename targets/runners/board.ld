/* For board.c. harness.py puts board_boot, board_memory and board_memory_bytes before it. */
ENTRY(board_start)
SECTIONS {
  .vectors board_boot : { KEEP(*(.vectors)) }
  /* The stack comes first, so that it overflows into a fault. */
  .stack board_memory (NOLOAD) : { board_stack_bottom = .; . += 32K; board_stack_top = .; }
  .text : { *(.text .text.*) }
  .rodata : { *(.rodata .rodata.*) }
  .init_array : { board_constructors = .; KEEP(*(.init_array*)) board_constructors_end = .; }
  .data : { *(.data .data.*) }
  .bss : { *(.bss .bss.* COMMON) . = ALIGN(64); board_free = .; }
  board_end = board_memory + board_memory_bytes;
  /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}

/* A small part. Both of QEMU's boards have memory at these addresses. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 64K
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 16K
}
ENTRY(on_reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : { data_start = .; *(.data .data.*) data_end = .; } > RAM AT > FLASH
  .bss : { *(.bss .bss.*) bss_end = .; } > RAM
  data_in_flash = LOADADDR(.data);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}

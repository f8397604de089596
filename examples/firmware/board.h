/* Shows the text on the debugger's console, or on QEMU's. */
void board_print(const char *text);

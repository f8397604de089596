/* Links two CUDA modules into one C program, and prints what they say where no GPU is visible. */
#include <stdio.h>

#include "first.h"
#include "second.h"

int main(void) {
  float x[4], y[4];
  printf("%d %d\n", first_supported(), second_supported());
  const int32_t status = first_relu_run(x, y, 4, NULL, NULL);
  printf("%d %s\n", status == OPKILN_UNSUPPORTED_MACHINE, first_last_error());
  return 0;
}

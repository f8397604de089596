/* A program with no C runtime, as clang-cl has none here. It ends with 42 if the module gives 3 x. */
#include "net.h"

int _fltused;

int start(void) {
  __declspec(align(64)) static char workspace[NET_WORKSPACE_BYTES];
  static float x[64], y[64];
  for (int i = 0; i < 64; i++) x[i] = (float)i;
  if (!net_supported() || net_run(x, y, workspace, NULL) != OPKILN_OK) return 1;
  for (int i = 0; i < 64; i++)
    if (y[i] != 3 * x[i]) return 2;
  return 42;
}

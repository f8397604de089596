/* Calls two modules: a network, and an operator with a run-time batch. Neither needs a heap or a start-up call. */

#include <stdio.h>

#include "ops.h"
#include "stripes.h"

enum { HEIGHT = STRIPES_INPUT0_DIM2, WIDTH = STRIPES_INPUT0_DIM3, DIRECTIONS = 4 };
enum { ROWS = 3, CHANNELS = OPS_RELU6_ROWS_OUTPUT0_DIM1, STRIDE = OPS_RELU6_ROWS_INPUT0_STRIDE0 };

#if STRIPES_OUTPUT0_ELEMENTS != 4
#error "this program names four directions"
#endif

static const char *const direction_names[DIRECTIONS] = {"horizontal", "vertical", "falling", "rising"};
static char workspace[STRIPES_WORKSPACE_BYTES] __attribute__((aligned(64)));

static int failed(int32_t status) {
  if (status != OPKILN_OK) fprintf(stderr, "a call returned %s\n", stripes_status_name(status));
  return status != OPKILN_OK;
}

static int classify(int direction) {
  static float image[STRIPES_INPUT0_ELEMENTS];
  for (int y = 0; y < HEIGHT; y++) {
    for (int x = 0; x < WIDTH; x++) {
      const int across[DIRECTIONS] = {y, x, HEIGHT + x - y, x + y};
      image[y * WIDTH + x] = across[direction] % 3 == 0;
    }
  }
  float scores[STRIPES_OUTPUT0_ELEMENTS];
  if (failed(stripes_run(image, scores, workspace, NULL))) return 0;
  int best = 0;
  for (int i = 1; i < DIRECTIONS; i++) best = scores[i] > scores[best] ? i : best;
  printf("%-10s stripes: the network says %s (%.2f)\n", direction_names[direction], direction_names[best], scores[best]);
  return best == direction;
}

static int clamp_rows(void) {
  float x[ROWS][STRIDE], y[ROWS][CHANNELS];
  for (int row = 0; row < ROWS; row++) {
    for (int column = 0; column < STRIDE; column++) x[row][column] = 5.0f * row - 2.0f;
  }
  if (failed(ops_relu6_rows_run(&x[0][0], &y[0][0], ROWS, NULL, NULL))) return 0;
  printf("relu6 of rows of %g, %g and %g: %g, %g and %g\n", x[0][0], x[1][0], x[2][0], y[0][0], y[1][0], y[2][0]);
  return y[0][0] == 0 && y[1][0] == 3 && y[2][CHANNELS - 1] == 6;
}

int main(void) {
  if (!stripes_supported() || !ops_supported()) {
    fputs("this processor cannot run the modules; build them here, or for x86-64 or arm64\n", stderr);
    return 1;
  }
  int right = clamp_rows();
  for (int direction = 0; direction < DIRECTIONS; direction++) right &= classify(direction);
  puts(right ? "the C program got every answer right" : "the C program got a wrong answer");
  return !right;
}

#include "board.h"
#include "stripes.h"

enum { SIDE = 32 };

static _Alignas(64) unsigned char workspace[STRIPES_WORKSPACE_BYTES];
static int8_t image[SIDE * SIDE], scores[2];

int main(void) {
  for (int turned = 0; turned < 2; turned++) {
    for (int y = 0; y < SIDE; y++)
      for (int x = 0; x < SIDE; x++) image[y * SIDE + x] = (turned ? y : x) / 4 % 2 ? 100 : -100;
    if (stripes_run(image, scores, workspace, NULL) != OPKILN_OK) return 1;
    board_print(scores[0] > scores[1] ? "vertical\n" : "horizontal\n");
  }
  return 0;
}

/* Reads frames of packed RGB bytes from standard input, and prints the objects in each. */
#include <inttypes.h>
#include <stdio.h>

#include "detector.h"

enum { HEIGHT = DETECTOR_INPUT0_DIM1, WIDTH = DETECTOR_INPUT0_DIM2, MOST = DETECTOR_OUTPUT0_DIM0 };

static _Alignas(64) char workspace[DETECTOR_WORKSPACE_BYTES];
static uint8_t frame[DETECTOR_INPUT0_BYTES];

int main(void) {
  size_t bytes;
  for (long number = 0; (bytes = fread(frame, 1, sizeof frame, stdin)) == sizeof frame; number++) {
    float boxes[MOST][4], scores[MOST];
    int64_t classes[MOST], count;
    const int32_t status = detector_run(frame, boxes[0], scores, classes, &count, workspace, NULL);
    if (status != OPKILN_OK) return fprintf(stderr, "detector: %s\n", detector_status_name(status)), 1;

    printf("frame %ld: %" PRId64 " found\n", number, count);
    for (int64_t i = 0; i < count; i++) {
      const float *box = boxes[i];
      printf("  class %" PRId64 ", score %.2f, from (%.0f, %.0f) to (%.0f, %.0f)\n", classes[i], scores[i],
             box[0] * WIDTH, box[1] * HEIGHT, box[2] * WIDTH, box[3] * HEIGHT);
    }
  }
  if (bytes) fprintf(stderr, "detector: the last frame is cut short; give RGB frames of %dx%d\n", WIDTH, HEIGHT);
  return bytes != 0;
}

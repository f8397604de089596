/* The baseline: one int8 convolution as plain loops. Its sizes and zero points are macros, so the compiler knows them. */
#include <stddef.h>
#include <stdint.h>

int32_t plain_supported(void) { return 1; }
size_t plain_workspace_bytes(int32_t threads) { return 0; }

int32_t plain_run(const int8_t *restrict x, const int8_t *restrict w, const int32_t *restrict bias,
                  const float *restrict scale, int8_t *restrict y, void *workspace, const void *context) {
  for (int row = 0; row < ROWS; row++)
    for (int column = 0; column < COLUMNS; column++)
      for (int output = 0; output < OUTPUTS; output++) {
        const int first = output / (OUTPUTS / GROUPS) * DEPTH;
        int32_t sum = bias[output];
        for (int down = 0; down < HEIGHT; down++)
          for (int across = 0; across < WIDTH; across++) {
            const int i = row * DOWN - TOP + down, j = column * ACROSS - LEFT + across;
            if (i < 0 || i >= X_ROWS || j < 0 || j >= X_COLUMNS) continue;
            const int8_t *pixel = x + (i * X_COLUMNS + j) * DEPTH * GROUPS + first;
            const int8_t *weights = w + ((output * HEIGHT + down) * WIDTH + across) * DEPTH;
            for (int k = 0; k < DEPTH; k++) sum += (pixel[k] - X_ZERO) * weights[k];
          }
        /* Adding 1.5 * 2^23 rounds to even, without a call of the C library. */
        const int32_t level = (int32_t)((float)sum * scale[output] + 12582912.0f) - 12582912 + Y_ZERO;
        *y++ = (int8_t)(level < -128 ? -128 : level > 127 ? 127 : level);
      }
  return 0;
}

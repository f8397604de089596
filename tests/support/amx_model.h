/* AMX's instructions as Intel's manual describes them. Where the processor would fault, these trap. */
typedef unsigned char amx_byte;
static __thread struct { int palette, rows[8], bytes[8]; amx_byte data[8][16][64]; } amx;

static void amx_require(int holds) { if (!holds) __builtin_trap(); }
static void amx_require_tile(int t) { amx_require(amx.palette && t >= 0 && t < 8 && amx.rows[t] && amx.bytes[t] % 4 == 0); }

int model_tilerelease(void) { return __builtin_memset(&amx, 0, sizeof amx), 0; }

int model_ldtilecfg(const amx_byte *block) {
  model_tilerelease();
  amx_require((amx.palette = block[0]) == 1);
  for (int i = 1; i < 64; i++) amx_require(!block[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  for (int t = 0; t < 8; t++) {
    amx.bytes[t] = block[16 + 2 * t] | block[17 + 2 * t] << 8, amx.rows[t] = block[48 + t];
    amx_require(amx.bytes[t] <= 64 && amx.rows[t] <= 16 && !amx.bytes[t] == !amx.rows[t]);
  }
  return 0;
}

int model_tilezero(int t) { return amx_require_tile(t), __builtin_memset(amx.data[t], 0, sizeof amx.data[t]), 0; }

int model_tileloadd64(int t, const amx_byte *from, long long stride) {
  model_tilezero(t);
  for (int row = 0; row < amx.rows[t]; row++) __builtin_memcpy(amx.data[t][row], from + row * stride, amx.bytes[t]);
  return 0;
}

int model_tilestored64(int t, amx_byte *to, long long stride) {
  amx_require_tile(t);
  for (int row = 0; row < amx.rows[t]; row++) __builtin_memcpy(to + row * stride, amx.data[t][row], amx.bytes[t]);
  return 0;
}

typedef union { amx_byte bytes[4]; unsigned bits; float real; } amx_word;

static int amx_multiply(int c, int a, int b, void (*add)(amx_word *, amx_word, amx_word)) {
  amx_require_tile(c), amx_require_tile(a), amx_require_tile(b);
  amx_require(c != a && c != b && a != b);
  amx_require(amx.rows[c] == amx.rows[a] && amx.bytes[c] == amx.bytes[b] && amx.bytes[a] == 4 * amx.rows[b]);
  for (int m = 0; m < amx.rows[c]; m++)
    for (int k = 0; k < amx.rows[b]; k++)
      for (int n = 0; n < amx.bytes[c] / 4; n++)
        add((amx_word *)amx.data[c][m] + n, ((amx_word *)amx.data[a][m])[k], ((amx_word *)amx.data[b][k])[n]);
  return 0;
}

static void amx_add_bytes(amx_word *sum, amx_word a, amx_word b) {
  for (int i = 0; i < 4; i++) sum->bits += a.bytes[i] * (signed char)b.bytes[i];
}

static void amx_add_pairs(amx_word *sum, amx_word a, amx_word b) {
  for (int shift = 16; shift >= 0; shift -= 16) {
    const amx_word x = {.bits = a.bits << shift & 0xffff0000}, w = {.bits = b.bits << shift & 0xffff0000};
    sum->real += x.real * w.real;
  }
}

int model_tdpbusd(int c, int a, int b) { return amx_multiply(c, a, b, amx_add_bytes); }
int model_tdpbf16ps(int c, int a, int b) { return amx_multiply(c, a, b, amx_add_pairs); }

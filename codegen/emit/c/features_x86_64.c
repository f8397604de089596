#include <cpuid.h>

typedef struct {
  int sse2, avx2, fma, bmi2, avx512f, avx512bw, avx512dq, avx512vl, avx512vnni;
} features;

static features read_features(void) {
  features has = {0};
  unsigned a, b, c, d, basic = 0, saved = 0;
  has.sse2 = 1;
  __get_cpuid(1, &a, &b, &basic, &d);
  /* Wide registers are usable only if the system saves them, which XCR0 tells. */
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!(basic & bit_AVX) || (saved & 0x06) != 0x06 || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return has;
  has.avx2 = (b & bit_AVX2) != 0;
  has.fma = (basic & bit_FMA) != 0;
  has.bmi2 = (b & bit_BMI) && (b & bit_BMI2);
  if ((saved & 0xe0) != 0xe0) return has;
  has.avx512f = (b & bit_AVX512F) != 0;
  has.avx512bw = (b & bit_AVX512BW) != 0;
  has.avx512dq = (b & bit_AVX512DQ) != 0;
  has.avx512vl = (b & bit_AVX512VL) != 0;
  has.avx512vnni = (c & bit_AVX512VNNI) != 0;
  return has;
}

#include <cpuid.h>

typedef struct {
  int sse2, avx2, fma, bmi, bmi2, f16c, lzcnt, movbe, avx512f, avx512bw, avx512dq, avx512vl, avx512vnni;
  int avxvnni, avx512bf16, amx_tile, amx_int8, amx_bf16;
} features;

/* Linux saves AMX's 8 KiB of registers only for a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA). */
static __attribute__((unused)) int may_use_tiles(void) {
  long status = -1;
#ifdef __linux__
  __asm__ volatile("syscall" : "=a"(status) : "0"(158L), "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
#endif
  return status == 0;
}

static features read_features(void) {
  features has = {0};
  unsigned a, b, c, d, basic = 0, extended = 0, saved = 0;
  has.sse2 = 1;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  /* Every variant above SSE2 builds on x86-64-v2. A virtual machine can hide any one of its parts. */
  const unsigned v2 = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
  if ((basic & v2) != v2 || !(extended & bit_LAHF_LM)) return has;
  /* Wide registers are usable only if the system saves them, which XCR0 tells. */
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!(basic & bit_AVX) || (saved & 0x06) != 0x06 || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return has;
  has.avx2 = (b & bit_AVX2) != 0;
  has.fma = (basic & bit_FMA) != 0;
  has.bmi = (b & bit_BMI) != 0;
  has.bmi2 = (b & bit_BMI2) != 0;
  has.f16c = (basic & bit_F16C) != 0;
  has.lzcnt = (extended & bit_LZCNT) != 0;
  has.movbe = (basic & bit_MOVBE) != 0;
  /* Older compilers name none of the bits below. */
  unsigned later = 0, unused[3];
  if (a >= 1) __get_cpuid_count(7, 1, &later, &unused[0], &unused[1], &unused[2]);
  has.avxvnni = later >> 4 & 1;
#ifdef __APPLE__
  /* macOS starts to save AVX-512's registers when a thread first uses them. */
  int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes);
  int will_save = 0;
  size_t bytes = sizeof will_save;
  if (!sysctlbyname("hw.optional.avx512f", &will_save, &bytes, NULL, 0) && will_save) saved |= 0xe0;
#endif
  if ((saved & 0xe0) != 0xe0) return has;
  has.avx512f = (b & bit_AVX512F) != 0;
  has.avx512bw = (b & bit_AVX512BW) != 0;
  has.avx512dq = (b & bit_AVX512DQ) != 0;
  has.avx512vl = (b & bit_AVX512VL) != 0;
  has.avx512vnni = (c & bit_AVX512VNNI) != 0;
  has.avx512bf16 = later >> 5 & 1;
  if ((saved & 0x60000) != 0x60000) return has;
  has.amx_bf16 = d >> 22 & 1;
  has.amx_tile = d >> 24 & 1;
  has.amx_int8 = d >> 25 & 1;
  return has;
}

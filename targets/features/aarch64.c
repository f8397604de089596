typedef struct {
  int neon, dotprod, i8mm, fullfp16, bf16;
} features;

#if defined(__APPLE__)
int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes);

static int is_set(const char *name) {
  int value = 0;
  size_t bytes = sizeof value;
  return !sysctlbyname(name, &value, &bytes, NULL, 0) && value;
}

static features read_features(void) {
  const features has = {1, is_set("hw.optional.arm.FEAT_DotProd"), is_set("hw.optional.arm.FEAT_I8MM"),
                        is_set("hw.optional.arm.FEAT_FP16"), is_set("hw.optional.arm.FEAT_BF16")};
  return has;
}
#elif defined(_WIN32)
int IsProcessorFeaturePresent(unsigned long feature);

/* The numbers are PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE and its kin. A Windows that lacks one says no. */
static features read_features(void) {
  const features has = {1, IsProcessorFeaturePresent(43), IsProcessorFeaturePresent(66),
                        IsProcessorFeaturePresent(67), IsProcessorFeaturePresent(68)};
  return has;
}
#else
#include <sys/auxv.h>

/* Older C libraries do not name HWCAP_ASIMD, HWCAP_ASIMDDP, HWCAP2_I8MM, HWCAP_ASIMDHP and HWCAP2_BF16. */
static features read_features(void) {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const features has = {first >> 1 & 1, first >> 20 & 1, second >> 13 & 1, first >> 10 & 1, second >> 14 & 1};
  return has;
}
#endif

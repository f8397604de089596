typedef struct {
  int neon, dotprod, i8mm;
} features;

#if defined(__APPLE__)
int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes);

static int is_set(const char *name) {
  int value = 0;
  size_t bytes = sizeof value;
  return !sysctlbyname(name, &value, &bytes, NULL, 0) && value;
}

static features read_features(void) {
  const features has = {1, is_set("hw.optional.arm.FEAT_DotProd"), is_set("hw.optional.arm.FEAT_I8MM")};
  return has;
}
#elif defined(_WIN32)
int IsProcessorFeaturePresent(unsigned long feature);

/* The numbers are PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE. A Windows that lacks one says no. */
static features read_features(void) {
  const features has = {1, IsProcessorFeaturePresent(43), IsProcessorFeaturePresent(66)};
  return has;
}
#else
#include <sys/auxv.h>

/* The bits are Linux's HWCAP_ASIMD, HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name. */
static features read_features(void) {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const features has = {first >> 1 & 1, first >> 20 & 1, second >> 13 & 1};
  return has;
}
#endif

#include <sys/auxv.h>

typedef struct {
  int neon;
} features;

/* The bit is Linux's HWCAP_NEON, which C libraries name differently. */
static features read_features(void) {
  const features has = {getauxval(AT_HWCAP) >> 12 & 1};
  return has;
}

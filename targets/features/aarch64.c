#include <sys/auxv.h>

typedef struct {
  int neon, dotprod, i8mm;
} features;

/* The bits are Linux's HWCAP_ASIMD, HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name. */
static features read_features(void) {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const features has = {first >> 1 & 1, first >> 20 & 1, second >> 13 & 1};
  return has;
}

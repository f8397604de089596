/* The driver of net. It is compiled for the baseline processor, without FMA contraction. */

#define _POSIX_C_SOURCE 200809L

#include "net.h"

#include <float.h>
#include <math.h>
#include <string.h>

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

static int best_variant(void) {
  const features has = read_features();
  if (has.neon) return 0; /* arm64-neon */
  return -1;
}

/* Asking the processor can take microseconds, so the answer is kept. Threads that race store the same value. */
static int variant(void) {
  static int known; /* the answer plus 2 */
  int answer = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (!answer) __atomic_store_n(&known, answer = best_variant() + 2, __ATOMIC_RELAXED);
  return answer - 2;
}

int32_t net_supported(void) { return variant() >= 0; }

/* Runs tasks [begin, end) of one step. `frame` holds the call's arguments; `scratch` is these tasks' own. */
typedef void step_function(const void *frame, char *scratch, int64_t begin, int64_t end);

typedef struct {
  const void *frame;
  const opkiln_context *context;
  char *scratch;
  size_t scratch_bytes;
} team;

typedef struct {
  const team *team;
  step_function *step;
  int64_t tasks, grain, chunks;
  uintptr_t float_mode; /* the caller's */
} job;

/* The register with a thread's rounding and flush-to-zero modes, without its record of past exceptions. */
static uintptr_t float_mode(void) {
#if defined(__x86_64__)
  uint32_t mode;
  __asm__ volatile("stmxcsr %0" : "=m"(mode));
  return mode & ~0x3fu;
#elif defined(__aarch64__)
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
#elif defined(__ARM_FP)
  uint32_t mode;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
  return mode & 0x07ffff00u;
#else
  return 0;
#endif
}

static void set_float_mode(uintptr_t mode) {
#if defined(__x86_64__)
  const uint32_t word = (uint32_t)mode;
  __asm__ volatile("ldmxcsr %0" : : "m"(word) : "memory");
#elif defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#elif defined(__ARM_FP)
  __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory");
#else
  (void)mode;
#endif
}

/* The multiple of the grain that is nearest to an even share, and leaves a grain for each later chunk. */
static int64_t chunk_start(const job *j, int64_t index) {
  const int64_t nearest = (2 * j->tasks * index / j->chunks + j->grain) / (2 * j->grain);
  const int64_t latest = j->tasks / j->grain - (j->chunks - index);
  return index == j->chunks ? j->tasks : (nearest < latest ? nearest : latest) * j->grain;
}

/* Scratch goes with the chunk, so a pool with more workers than the context has threads stays in the workspace. */
static void run_chunk(void *argument, int32_t index, int32_t worker) {
  const job *j = argument;
  char *scratch = j->team->scratch + index * j->team->scratch_bytes;
  const uintptr_t own_mode = float_mode();
  (void)worker;
  if (own_mode != j->float_mode) set_float_mode(j->float_mode);
  j->step(j->team->frame, scratch, chunk_start(j, index), chunk_start(j, index + 1));
  if (own_mode != j->float_mode) set_float_mode(own_mode);
}

/* Run a step in one chunk for each thread, but in no more than `chunks`. */
static __attribute__((noinline)) void share(const team *t, step_function *step, int64_t tasks, int64_t grain,
                                            int64_t chunks) {
  const opkiln_context *context = t->context;
  if (chunks > 1 && context && context->struct_size >= offsetof(opkiln_context, stream) && context->parallel_for) {
    if (chunks > context->threads) chunks = context->threads;
    if (chunks > tasks / grain) chunks = tasks / grain;
    if (chunks > 1) {
      job j = {t, step, tasks, grain, chunks, float_mode()};
      context->parallel_for(context->pool, run_chunk, &j, (int32_t)chunks);
      return;
    }
  }
  if (tasks > 0) step(t->frame, t->scratch, 0, tasks);
}

extern const char net_constants[] __attribute__((visibility("hidden")));
#define KERNEL __attribute__((visibility("hidden"))) void
KERNEL net_kernel0(const void *, const void *, const void *, int64_t begin, int64_t end);
KERNEL net_kernel1(const void *, const void *, const void *, int64_t begin, int64_t end);
KERNEL net_kernel2(const void *, const void *, const void *, int64_t begin, int64_t end);
KERNEL net_kernel3(const void *, const void *, const void *, int64_t begin, int64_t end);

/* net_bands_run on arm64-neon */

typedef struct {
  const float *input0;
  float *output0;
  void *workspace;
} function0_variant0_frame;

static void function0_variant0_step0(const void *frame, char *scratch, int64_t begin, int64_t end) {
  const function0_variant0_frame *f = frame;
  static const struct { int32_t begin, resume, end, to, from, bytes, shift2; } stage0[] = {
    {0, 1, 5, 0, 256, 64, 0},
    {4, 5, 9, 0, 256, 64, -256},
    {8, 9, 13, 0, 256, 64, -512},
  };
  static const struct { int32_t begin, resume, end, shift0, shift1; } stage1[] = {
    {0, 0, 4, 0, 0},
    {4, 4, 8, -256, -256},
    {8, 8, 12, -512, -512},
  };
  for (int64_t band = begin, first; band < end; band++) {
    if (band > begin) {
      memmove(scratch + stage0[band].to, scratch + stage0[band].from, stage0[band].bytes);
    }
    /* vectors[13, 16]: double */
    first = band == begin ? stage0[band].begin : stage0[band].resume;
    if (first < stage0[band].end) net_kernel0((char *)f->input0, (char *)f->input0, scratch + stage0[band].shift2, first, stage0[band].end);
    /* vectors[12, 16]: add rows */
    first = band == begin ? stage1[band].begin : stage1[band].resume;
    if (first < stage1[band].end) net_kernel1(scratch + stage1[band].shift0, scratch + 64 + stage1[band].shift1, (char *)f->output0, first, stage1[band].end);
  }
}

static int32_t function0_variant0(const float *input0, float *output0, void *workspace, const opkiln_context *context) {
  function0_variant0_frame frame = {.input0 = input0, .output0 = output0, .workspace = workspace};
  const team threads = {&frame, context, (char *)workspace + 64, 320};

  /* in 3 bands of rows: double, add rows */
  share(&threads, function0_variant0_step0, 3, 1, 16384);

  return OPKILN_OK;
}

size_t net_bands_workspace_bytes(int32_t threads) {
  return (size_t)64 + (size_t)320 * (threads > 1 ? threads : 1);
}

int32_t net_bands_run(const float *input0, float *output0, void *workspace, const opkiln_context *context) {
  if (!input0) return OPKILN_NULL_POINTER;
  if (!output0) return OPKILN_NULL_POINTER;
  if (!workspace) return OPKILN_NULL_POINTER;
  if ((uintptr_t)workspace % 64) return OPKILN_MISALIGNED_WORKSPACE;
  switch (variant()) {
    case 0: return function0_variant0(input0, output0, workspace, context);
    default: return OPKILN_UNSUPPORTED_MACHINE;
  }
}

/* net_rows_run on arm64-neon */

typedef struct {
  const uint8_t *input0;
  float *output0;
  int64_t dim0;
  void *workspace;
} function1_variant0_frame;

static void function1_variant0_step0(const void *frame, char *scratch, int64_t begin, int64_t end) {
  const function1_variant0_frame *f = frame;
  net_kernel2((char *)f->input0, (char *)f->input0, (char *)f->output0, begin, end);
}

static int32_t function1_variant0(const uint8_t *input0, float *output0, int64_t dim0, void *workspace, const opkiln_context *context) {
  if (!(dim0 >= 0 && dim0 <= 1000)) return OPKILN_BAD_DIMENSION;

  function1_variant0_frame frame = {.input0 = input0, .output0 = output0, .dim0 = dim0, .workspace = workspace};
  const team threads = {&frame, context, 0, 0};

  /* vectors[1000, 16]: add */
  share(&threads, function1_variant0_step0, dim0, 1, dim0*625/4096);

  return OPKILN_OK;
}

size_t net_rows_workspace_bytes(int64_t dim0, int32_t threads) {
  return (size_t)0 + (size_t)0 * (threads > 1 ? threads : 1);
}

int32_t net_rows_run(const uint8_t *input0, float *output0, int64_t dim0, void *workspace, const opkiln_context *context) {
  if (dim0 < 0) return OPKILN_BAD_DIMENSION;
  if (!input0 && dim0 > 0) return OPKILN_NULL_POINTER;
  if (!output0 && dim0 > 0) return OPKILN_NULL_POINTER;
  switch (variant()) {
    case 0: return function1_variant0(input0, output0, dim0, workspace, context);
    default: return OPKILN_UNSUPPORTED_MACHINE;
  }
}

/* net_setup_run on arm64-neon */

static int32_t function2_variant0_step0(const float *s, float *term) {
  if (*s < 0) return OPKILN_BAD_ARGUMENT;
  for (int i = 0; i < 16; i++) term[i] = *s * *s - 1;
  return 0;
}

static int32_t function2_variant0(const float *input0, const float *input1, float *output0, void *workspace, const opkiln_context *context) {
  {
    int32_t status = OPKILN_OK;
    /* square: set-up */
    if (status == OPKILN_OK) status = function2_variant0_step0((void *)((char *)input1), (void *)((char *)workspace));
    if (status) return status;
  }
  /* vectors[16]: add */
  net_kernel3((char *)input0, (char *)workspace, (char *)output0, 0, 16);

  return OPKILN_OK;
}

size_t net_setup_workspace_bytes(int32_t threads) {
  return (size_t)64 + (size_t)0 * (threads > 1 ? threads : 1);
}

int32_t net_setup_run(const float *input0, const float *input1, float *output0, void *workspace, const opkiln_context *context) {
  if (!input0) return OPKILN_NULL_POINTER;
  if (!input1) return OPKILN_NULL_POINTER;
  if (!output0) return OPKILN_NULL_POINTER;
  if (!workspace) return OPKILN_NULL_POINTER;
  if ((uintptr_t)workspace % 64) return OPKILN_MISALIGNED_WORKSPACE;
  switch (variant()) {
    case 0: return function2_variant0(input0, input1, output0, workspace, context);
    default: return OPKILN_UNSUPPORTED_MACHINE;
  }
}

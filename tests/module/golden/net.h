/* net, compiled by opkiln for arm64-neon. Link libnet.a or libnet.so. Do not edit. */

#ifndef OPKILN_MODULE_net_H
#define OPKILN_MODULE_net_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef OPKILN_CONTEXT_DEFINED
#define OPKILN_CONTEXT_DEFINED
/* How a call may use the machine. NULL stands for the calling thread, and on a GPU for the default stream. */
typedef struct opkiln_context {
  uint32_t struct_size; /* sizeof(opkiln_context); members past this size are not read */
  int32_t threads;
  /* Calls task(arg, index, worker) for each index below count, and returns when all have returned.
     count is at most threads. The pool may have any number of workers, and number them as it likes. */
  void (*parallel_for)(void *pool, void (*task)(void *arg, int32_t index, int32_t worker), void *arg, int32_t count);
  void *pool;
  void *stream; /* a cudaStream_t */
} opkiln_context;
#endif

#define OPKILN_OK 0 /* success */
#define OPKILN_NULL_POINTER 1 /* a tensor or workspace that is not empty is NULL */
#define OPKILN_MISALIGNED_WORKSPACE 2 /* the workspace is not 64-byte aligned */
#define OPKILN_BAD_DIMENSION 3 /* a run-time dimension is out of range */
#define OPKILN_BAD_ARGUMENT 4 /* a run-time value, such as a range, bound or scale, is invalid */
#define OPKILN_UNSUPPORTED_MACHINE 5 /* this machine lacks the instructions or the device that the module needs */
#define OPKILN_DEVICE_ERROR 6 /* the GPU reported an error */
#define OPKILN_BAD_INDEX 7 /* an index is outside its axis */
#define OPKILN_DIVISION_BY_ZERO 8 /* an integer is divided by zero */
#define OPKILN_OVER_LIMIT 9 /* a size that depends on the data is above its limit */
#define OPKILN_NO_WEIGHTS 10 /* the module's external weights have not been set */
#define OPKILN_WRONG_WEIGHTS 11 /* the weights are cut short, or are not those that the library was built with */

static inline const char *net_status_name(int32_t status) {
  switch (status) {
    case OPKILN_OK: return "OPKILN_OK";
    case OPKILN_NULL_POINTER: return "OPKILN_NULL_POINTER";
    case OPKILN_MISALIGNED_WORKSPACE: return "OPKILN_MISALIGNED_WORKSPACE";
    case OPKILN_BAD_DIMENSION: return "OPKILN_BAD_DIMENSION";
    case OPKILN_BAD_ARGUMENT: return "OPKILN_BAD_ARGUMENT";
    case OPKILN_UNSUPPORTED_MACHINE: return "OPKILN_UNSUPPORTED_MACHINE";
    case OPKILN_DEVICE_ERROR: return "OPKILN_DEVICE_ERROR";
    case OPKILN_BAD_INDEX: return "OPKILN_BAD_INDEX";
    case OPKILN_DIVISION_BY_ZERO: return "OPKILN_DIVISION_BY_ZERO";
    case OPKILN_OVER_LIMIT: return "OPKILN_OVER_LIMIT";
    case OPKILN_NO_WEIGHTS: return "OPKILN_NO_WEIGHTS";
    case OPKILN_WRONG_WEIGHTS: return "OPKILN_WRONG_WEIGHTS";
    default: return "unknown status";
  }
}

#define OPKILN_MAX(a, b) ((a) > (b) ? (a) : (b))

/* A run function returns OPKILN_OK, or another status before it writes any output.
   Tensors are row-major, need only their element's alignment, and must not overlap. Strides count elements.
   The workspace is 64-byte aligned, is sized for the context's threads, and may hold anything.
   Calls with different workspaces may run at the same time. */

/* The most stack that a call takes on any thread, besides what the context's parallel_for takes. */
#define NET_STACK_BYTES 4096

/* 1 if this machine can run the module, else 0. */
int32_t net_supported(void);

/* x */
#define NET_BANDS_INPUT0_TYPE float
#define NET_BANDS_INPUT0_ELEMENTS 208
#define NET_BANDS_INPUT0_BYTES 832
#define NET_BANDS_INPUT0_RANK 2
#define NET_BANDS_INPUT0_DIM0 13
#define NET_BANDS_INPUT0_DIM1 16

/* y */
#define NET_BANDS_OUTPUT0_TYPE float
#define NET_BANDS_OUTPUT0_ELEMENTS 192
#define NET_BANDS_OUTPUT0_BYTES 768
#define NET_BANDS_OUTPUT0_RANK 2
#define NET_BANDS_OUTPUT0_DIM0 12
#define NET_BANDS_OUTPUT0_DIM1 16

#define NET_BANDS_WORKSPACE_BYTES 384 /* for one thread */
size_t net_bands_workspace_bytes(int32_t threads);
int32_t net_bands_run(
  const float *in_x, /* x: float32[13, 16] */
  float *out_y, /* y: float32[12, 16] */
  void *workspace,
  const opkiln_context *context);

/* input:0 */
#define NET_ROWS_INPUT0_TYPE uint8_t
#define NET_ROWS_INPUT0_ELEMENTS(dim0) ((int64_t)(dim0) > 0 ? (int64_t)(dim0)*80 - 64 : 0)
#define NET_ROWS_INPUT0_BYTES(dim0) ((int64_t)(dim0) > 0 ? (int64_t)(dim0)*80 - 64 : 0)
#define NET_ROWS_INPUT0_RANK 2
#define NET_ROWS_INPUT0_DIM0(dim0) ((int64_t)(dim0))
#define NET_ROWS_INPUT0_DIM1 16
#define NET_ROWS_INPUT0_STRIDE0 80
#define NET_ROWS_INPUT0_STRIDE1 1
#define NET_ROWS_INPUT0_SCALE 0.5f
#define NET_ROWS_INPUT0_ZERO_POINT (128)

/* y */
#define NET_ROWS_OUTPUT0_TYPE float
#define NET_ROWS_OUTPUT0_ELEMENTS(dim0) ((int64_t)(dim0)*16)
#define NET_ROWS_OUTPUT0_BYTES(dim0) ((int64_t)(dim0)*64)
#define NET_ROWS_OUTPUT0_RANK 2
#define NET_ROWS_OUTPUT0_DIM0(dim0) ((int64_t)(dim0))
#define NET_ROWS_OUTPUT0_DIM1 16

#define NET_ROWS_WORKSPACE_BYTES 0 /* for one thread */
size_t net_rows_workspace_bytes(int64_t dim_rows, int32_t threads);
int32_t net_rows_run(
  const uint8_t *in_input_0, /* input:0: uint8[rows, 16], strides [80, 1], scale 0.5, zero point 128 */
  float *out_y, /* y: float32[rows, 16] */
  int64_t dim_rows, /* rows */
  void *workspace,
  const opkiln_context *context);

/* x */
#define NET_SETUP_INPUT0_TYPE float
#define NET_SETUP_INPUT0_ELEMENTS 16
#define NET_SETUP_INPUT0_BYTES 64
#define NET_SETUP_INPUT0_RANK 1
#define NET_SETUP_INPUT0_DIM0 16

/* s */
#define NET_SETUP_INPUT1_TYPE float
#define NET_SETUP_INPUT1_ELEMENTS 1
#define NET_SETUP_INPUT1_BYTES 4
#define NET_SETUP_INPUT1_RANK 0

/* y */
#define NET_SETUP_OUTPUT0_TYPE float
#define NET_SETUP_OUTPUT0_ELEMENTS 16
#define NET_SETUP_OUTPUT0_BYTES 64
#define NET_SETUP_OUTPUT0_RANK 1
#define NET_SETUP_OUTPUT0_DIM0 16

#define NET_SETUP_WORKSPACE_BYTES 64 /* for one thread */
size_t net_setup_workspace_bytes(int32_t threads);
int32_t net_setup_run(
  const float *in_x, /* x: float32[16] */
  const float *in_s, /* s: float32[] */
  float *out_y, /* y: float32[16] */
  void *workspace,
  const opkiln_context *context);

#ifdef __cplusplus
}
#endif

#endif

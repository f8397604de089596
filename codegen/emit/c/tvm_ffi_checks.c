#define _POSIX_C_SOURCE 200809L
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

/* A size or a stride is a number, or stands for a run-time dimension. */
#define DIM(index) (-1 - (index))
#define UNKNOWN (-1)

typedef struct {
  const char *description;
  DLDataType dtype;
  int32_t rank;
  const int64_t *shape, *strides; /* no strides: contiguous */
} port;

typedef struct {
  const char *usage;
  int32_t inputs, tensors, dims;
  int32_t scalars; /* dimensions that no tensor shows, which are passed after the tensors */
  const port *ports;
  const int32_t *scalar_dims;
} signature;

static int raise_error(const char *kind, const char *format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static const DLTensor *tensor_in(const TVMFFIAny *argument) {
  if (argument->type_index == kTVMFFIDLTensorPtr) return argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) return (const DLTensor *)(argument->v_obj + 1);
  return NULL;
}

/* A run-time dimension takes the first value that it meets. */
static int agrees(int64_t wanted, int64_t found, int64_t *dims) {
  if (wanted >= 0) return wanted == found;
  int64_t *dim = &dims[-1 - wanted];
  if (*dim == UNKNOWN) *dim = found;
  return found >= 0 && *dim == found;
}

static int is_empty(const DLTensor *tensor) {
  for (int32_t axis = 0; axis < tensor->ndim; axis++)
    if (!tensor->shape[axis]) return 1;
  return 0;
}

/* Checks one tensor, and finds the bytes that it spans. */
static int check_tensor(const port *p, const DLTensor *tensor, int64_t *dims, char **begin, char **end) {
  if (!tensor) return raise_error("TypeError", "%s must be a DLPack tensor", p->description);
  if (tensor->device.device_type != kDLCPU) return raise_error("ValueError", "%s must be on the CPU", p->description);
  if (tensor->dtype.code != p->dtype.code || tensor->dtype.bits != p->dtype.bits || tensor->dtype.lanes != 1)
    return raise_error("TypeError", "%s was given another element type", p->description);
  if (tensor->ndim != p->rank) return raise_error("ValueError", "%s was given %d axes", p->description, tensor->ndim);
  int64_t contiguous = 1, last = 0, element = p->dtype.bits / 8;
  for (int32_t axis = p->rank - 1; axis >= 0; axis--) {
    int64_t size = tensor->shape[axis], stride = tensor->strides ? tensor->strides[axis] : contiguous;
    if (!agrees(p->shape[axis], size, dims))
      return raise_error("ValueError", "%s was given the size %lld on axis %d", p->description, (long long)size, axis);
    /* A stride that is never stepped over says nothing. */
    if (size > 1 && !is_empty(tensor) && !agrees(p->strides ? p->strides[axis] : contiguous, stride, dims))
      return raise_error("ValueError", "%s must be %s, but has the stride %lld on axis %d", p->description,
                         p->strides ? "strided so" : "contiguous", (long long)stride, axis);
    contiguous *= size;
    last += (size - 1) * stride;
  }
  *begin = (char *)tensor->data + tensor->byte_offset;
  *end = is_empty(tensor) ? *begin : *begin + (last + 1) * element;
  if ((uintptr_t)*begin % element) return raise_error("ValueError", "%s is not aligned to its type", p->description);
  return 0;
}

/* Fills `data` with each tensor's address, and `dims` with each run-time dimension. */
static int check_arguments(const signature *s, const TVMFFIAny *arguments, int32_t count, char **data, int64_t *dims) {
  char *ends[s->tensors + 1];
  if (count != s->tensors + s->scalars) return raise_error("TypeError", "got %d arguments for %s", count, s->usage);
  for (int32_t i = 0; i < s->dims; i++) dims[i] = UNKNOWN;
  for (int32_t i = 0; i < s->scalars; i++) {
    const TVMFFIAny *scalar = &arguments[s->tensors + i];
    if (scalar->type_index != kTVMFFIInt || !agrees(DIM(s->scalar_dims[i]), scalar->v_int64, dims))
      return raise_error("TypeError", "argument %d of %s must be an integer of at least 0", s->tensors + i, s->usage);
  }
  for (int32_t i = 0; i < s->tensors; i++) {
    const port *p = &s->ports[i];
    if (check_tensor(p, tensor_in(&arguments[i]), dims, &data[i], &ends[i])) return -1;
    /* Strided tensors may interleave without sharing an element. */
    for (int32_t j = 0; i >= s->inputs && j < i && !p->strides; j++)
      if (!s->ports[j].strides && data[i] < ends[j] && data[j] < ends[i])
        return raise_error("ValueError", "%s overlaps %s", p->description, s->ports[j].description);
  }
  return 0;
}

/* One workspace is kept between calls, because fresh pages cost a fault each. Calls that overlap allocate more. */
static void *spare_workspace;

static void *take_workspace(size_t bytes) {
  void *workspace = __atomic_exchange_n(&spare_workspace, NULL, __ATOMIC_ACQ_REL);
  return workspace || !posix_memalign(&workspace, 64, bytes + 64) ? workspace : NULL;
}

static void return_workspace(void *workspace) {
  free(__atomic_exchange_n(&spare_workspace, workspace, __ATOMIC_ACQ_REL));
}

__attribute__((destructor)) static void release_workspace(void) { return_workspace(NULL); }

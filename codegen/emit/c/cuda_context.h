/* The first call in each CUDA context loads every kernel, and fills the `device_constants` that the driver reserves.
   Contexts are told apart by their ids, which are never reused, not even after cudaDeviceReset. */
__device__ __align__(256) char device_constants[CONSTANT_BYTES + 1]; /* if static, its name would hash the path */

static int32_t load_kernels();

typedef int (*ContextId)(void *context, unsigned long long *id); /* cuCtxGetId */

enum { REMEMBERED_CONTEXTS = 64 }; /* one that is forgotten just gets the same bytes again */
static struct {
  unsigned long long id;
  void *constants;
} filled[REMEMBERED_CONTEXTS];
static unsigned fill_count;
static ContextId context_id;
static pthread_mutex_t filling = PTHREAD_MUTEX_INITIALIZER;

static void *filled_constants() {
  unsigned long long id;
  if (!context_id || context_id(NULL, &id) != 0) return NULL;
  for (const auto &context : filled)
    if (context.constants && context.id == id) return context.constants;
  return NULL;
}

static int32_t find_context_id() {
  void *function = NULL;
#if CUDART_VERSION >= 12050
  TRY(status_of(cudaGetDriverEntryPointByVersion("cuCtxGetId", &function, 12000, cudaEnableDefault, NULL)));
#else
  TRY(status_of(cudaGetDriverEntryPoint("cuCtxGetId", &function, cudaEnableDefault, NULL)));
#endif
  context_id = (ContextId)function;
  return status_of(function ? cudaSuccess : cudaErrorInsufficientDriver);
}

/* The copy has a stream of its own, so it neither joins the caller's graph nor waits for the caller's work. */
static int32_t prepare_context(void **constants) {
  TRY(status_of(cudaGetSymbolAddress(constants, device_constants))); /* this also makes a context current */
  TRY(find_context_id());
  if (filled_constants()) return OPKILN_OK; /* by another thread, while this one had no context */
  unsigned long long id;
  TRY(status_of(context_id(NULL, &id) == 0 ? cudaSuccess : cudaErrorDeviceUninitialized));
  TRY(load_kernels());
  cudaStream_t stream;
  TRY(status_of(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)));
  cudaError_t error = cudaMemcpyAsync(*constants, HOST_CONSTANTS, CONSTANT_BYTES, cudaMemcpyHostToDevice, stream);
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  if (error == cudaSuccess) filled[fill_count++ % REMEMBERED_CONTEXTS] = {id, *constants};
  return status_of(error);
}

static int32_t find_constants(void **constants) {
  int32_t status = OPKILN_OK;
  pthread_mutex_lock(&filling);
  if (!(*constants = filled_constants())) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed; /* the caller may be capturing */
    cudaThreadExchangeStreamCaptureMode(&mode);
    status = prepare_context(constants);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
  pthread_mutex_unlock(&filling);
  return status;
}

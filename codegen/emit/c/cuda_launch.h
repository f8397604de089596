/* What the generated launcher calls. */
#define TRY(call)                             \
  do {                                        \
    const int32_t failure = call;             \
    if (failure != OPKILN_OK) return failure; \
  } while (0)

static __thread const char *last_error = "";

static int32_t status_of(cudaError_t error) {
  if (error == cudaSuccess) return OPKILN_OK;
  cudaGetLastError(); /* it is reported here, so a caller that shares this runtime should not meet it again */
  int driver = 0;
  switch (error) {
    case cudaErrorStubLibrary:
    case cudaErrorInsufficientDriver:
      cudaDriverGetVersion(&driver);
      last_error = driver ? "the NVIDIA driver is older than the CUDA toolkit that built this module"
                          : "no NVIDIA driver is installed";
      return OPKILN_UNSUPPORTED_MACHINE;
    case cudaErrorNoDevice:
      last_error = "the NVIDIA driver finds no GPU";
      return OPKILN_UNSUPPORTED_MACHINE;
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      last_error = "this module has no code for this GPU; build it with the GPU's architecture in --arch";
      return OPKILN_UNSUPPORTED_MACHINE;
    default:
      last_error = cudaGetErrorString(error);
      return OPKILN_DEVICE_ERROR;
  }
}

static __global__ void probe() {}

static inline bool is_supported() {
  cudaFuncAttributes attributes;
  return status_of(cudaFuncGetAttributes(&attributes, (const void *)probe)) == OPKILN_OK;
}

static inline cudaStream_t stream_of(const opkiln_context *context) {
  const bool has_stream = context && context->struct_size >= offsetof(opkiln_context, stream) + sizeof(void *);
  return has_stream ? (cudaStream_t)context->stream : (cudaStream_t)0;
}

static inline bool is_aligned(Address address, uintptr_t bytes) { return (uintptr_t)address.bytes % bytes == 0; }

template <typename Kernel, typename... Arguments>
static inline int32_t launch(Kernel kernel, int64_t blocks, int threads, int shared_bytes, cudaStream_t stream,
                             Arguments... arguments) {
  if (blocks == 0) return OPKILN_OK;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3((unsigned)blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return status_of(cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* The driver would otherwise load a kernel at its first launch, and may then wait for the whole device. */
template <typename Kernel>
static inline int32_t load(Kernel kernel, int shared_bytes) {
  cudaFuncAttributes attributes;
  TRY(status_of(cudaFuncGetAttributes(&attributes, (const void *)kernel)));
  const cudaFuncAttribute most = cudaFuncAttributeMaxDynamicSharedMemorySize;
  return shared_bytes ? status_of(cudaFuncSetAttribute((const void *)kernel, most, shared_bytes)) : OPKILN_OK;
}

/* It waits, since a stream of the caller's need not wait for the default one. */
static inline int32_t zeroed(void *memory, size_t bytes) {
  TRY(status_of(cudaMemsetAsync(memory, 0, bytes, (cudaStream_t)0)));
  return status_of(cudaStreamSynchronize((cudaStream_t)0));
}

/* `verdict` is where the set-up kernel left its status, or NULL for a function that has none. */
static inline int32_t wait_for(cudaStream_t stream, const void *verdict) {
  int32_t status = OPKILN_OK;
  if (verdict) TRY(status_of(cudaMemcpyAsync(&status, verdict, sizeof status, cudaMemcpyDeviceToHost, stream)));
  TRY(status_of(cudaStreamSynchronize(stream)));
  return status;
}

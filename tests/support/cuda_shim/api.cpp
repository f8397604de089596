// The calls of the CUDA runtime and driver that opkiln makes, defined against NVIDIA's own headers.
// Work waits in its stream until someone synchronises, so a result that is read too early is wrong.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "shim.h"

using Work = std::vector<std::function<void()>>;
struct CUgraphNode_st {};
struct CUgraph_st {
  Work work;
  std::vector<CUgraphNode> latest, leaves;  // what the next node depends on, and what no node depends on yet
};
struct CUgraphExec_st {
  Work work;
};
struct CUstream_st {
  Work work;
  CUgraph capture = nullptr;
};
struct CUevent_st {
  CUstream stream;
  bool reached;
  std::chrono::steady_clock::time_point time;
};
struct CUctx_st {
  unsigned long long id = 1;
  std::map<const void *, char *> symbols;
  std::map<const void *, size_t> loaded;  // kernels, with the shared memory that a launch may provide
};

static CUctx_st primary;
static CUstream_st default_stream;
static thread_local int contexts_pushed, captures;
static thread_local bool runtime_has_context, capture_is_void;
static thread_local cudaStreamCaptureMode capture_mode;
static std::string problem, lasting_fault;
static unsigned long long blocking_calls, overlaps;

static int fail(const char *why) { return problem = why, 999; }
static bool has_context() { return contexts_pushed || runtime_has_context; }
static bool has_device() { return !getenv("CUDA_VISIBLE_DEVICES") || *getenv("CUDA_VISIBLE_DEVICES"); }
static CUstream_st &queue(CUstream stream) { return stream ? *stream : default_stream; }

// Anything that allocates or waits. That voids a capture, unless this thread has relaxed the rule.
static int blocking() {
  ++blocking_calls;
  if (!has_context()) return fail("no context is current");
  if (!lasting_fault.empty()) return fail(lasting_fault.c_str());
  if (!captures || capture_mode == cudaStreamCaptureModeRelaxed) return 0;
  return capture_is_void = true, fail("a blocking call during a capture");
}

// Whether the next node would wait for all that has been captured.
static bool is_joined(const CUgraph_st &graph) {
  const auto is_awaited = [&](CUgraphNode leaf) { return std::count(graph.latest.begin(), graph.latest.end(), leaf); };
  return std::all_of(graph.leaves.begin(), graph.leaves.end(), is_awaited);
}

// A node that does not wait for those before it is checked as a part of the same grid, so any conflict is a race.
static void capture(CUgraph_st &graph, std::function<void()> task) {
  if (is_joined(graph))
    graph.leaves.clear();
  else
    graph.work.push_back(shim::overlap_next_grid), ++overlaps;
  graph.work.push_back(task);
  graph.latest = {graph.leaves.emplace_back(new CUgraphNode_st)};
}

static int capture_info(CUstream stream, cudaStreamCaptureStatus *status, const CUgraphNode **nodes, size_t *count) {
  const CUgraph graph = queue(stream).capture;
  *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (graph) *nodes = graph->latest.data(), *count = graph->latest.size();
  return 0;
}

static int follow(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags) {
  if (!queue(stream).capture || flags != cudaStreamSetCaptureDependencies) return fail("no capture to update");
  if (std::set<CUgraphNode>(nodes, nodes + count).size() < count) return fail("a dependency is named twice");
  return queue(stream).capture->latest.assign(nodes, nodes + count), 0;
}

static int push(CUstream stream, std::function<void()> task) {
  if (!has_context()) return fail("no context is current");
  if (CUgraph graph = queue(stream).capture) return capture(*graph, task), 0;
  return queue(stream).work.push_back(task), 0;
}

static int drain(CUstream stream) {
  if (int error = queue(stream).capture ? fail("waiting for a stream that is being captured") : blocking())
    return error;
  for (auto &task : std::exchange(queue(stream).work, {})) task();
  const char *fault = shim::take_fault();
  if (fault && getenv("SHIM_FAULTS_LAST")) lasting_fault = fault;  // as on a GPU; other tests share their process
  return fault ? fail(fault) : 0;
}

static int copy(void *to, const void *from, size_t size, bool to_device, bool from_device, CUstream stream) {
  if (shim::is_device_range(to, size) != to_device || shim::is_device_range(from, size) != from_device)
    return fail("a copy's range is not in the memory that it names");
  return push(stream, [=] {
    memcpy(to, from, size);
    if (to_device) shim::mark_written(to, size);
  });
}

#define DRIVER(call, ...) \
  CUresult call { return (CUresult)(__VA_ARGS__); }
#define RUNTIME(call, ...)                                                                              \
  cudaError_t call {                                                                                    \
    return has_device() ? (runtime_has_context = true, (cudaError_t)(__VA_ARGS__)) : cudaErrorNoDevice; \
  }

// A kernel is loaded when it is first named, which may wait for the device.
static size_t &loaded(const void *kernel) {
  blocking_calls += !primary.loaded.count(kernel);
  return primary.loaded.emplace(kernel, 48 << 10).first->second;
}

static int launch(const cudaLaunchConfig_t &config, const void *kernel, void (*call)(void *), std::string closure,
                  char *shared, char *end) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x - 1 >= 0x7FFFFFFF || block.x - 1 >= 1024 || grid.y * grid.z * block.y * block.z != 1 ||
      closure.size() > 4096 || config.dynamicSmemBytes > loaded(kernel))
    return fail("a launch is outside the device's limits");
  return push(config.stream, [=] {
    shim::begin_grid(shared, end, config.dynamicSmemBytes);
    shim::run_grid(grid.x, block.x, call, closure.data(), closure.size());
  });
}

static char *symbol_copy(const void *symbol, size_t size) {
  char *&address = primary.symbols[symbol];
  return address ? address : address = shim::allocate(size);
}

RUNTIME(shim::enqueue(const cudaLaunchConfig_t &config, const void *kernel, void (*call)(void *), const void *closure,
                      size_t size, char *shared, char *end),
        launch(config, kernel, call, {(const char *)closure, size}, shared, end))
RUNTIME(shim::symbol_address(void **address, const void *symbol, size_t size), *address = symbol_copy(symbol, size),
        blocking())

#undef cuEventElapsedTime  // opkiln calls the version that every driver has
extern "C" {
CUresult cuEventElapsedTime(float *, CUevent, CUevent);
RUNTIME(cudaFuncGetAttributes(cudaFuncAttributes *, const void *kernel), loaded(kernel), 0)
RUNTIME(cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int bytes),
        attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && (size_t)bytes <= shim::MOST_SHARED_BYTES
        ? loaded(kernel) = bytes,
        0 : fail("an attribute is outside the device's limits"))
RUNTIME(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned), *stream = new CUstream_st, blocking())
RUNTIME(cudaStreamDestroy(cudaStream_t stream), delete stream, 0)
RUNTIME(cudaStreamSynchronize(cudaStream_t stream), drain(stream))
RUNTIME(cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t stream),
        copy(to, from, size, kind == cudaMemcpyHostToDevice, kind == cudaMemcpyDeviceToHost, stream))
RUNTIME(cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream),
        cuMemsetD8Async((CUdeviceptr)to, (unsigned char)byte, size, stream))
#if CUDART_VERSION >= 13000
#define EDGES(type) type,
#else
#define EDGES(type)
#endif
RUNTIME(cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *,
                                 cudaGraph_t *, const cudaGraphNode_t **nodes,
                                 EDGES(const cudaGraphEdgeData **) size_t *count),
        capture_info(stream, status, nodes, count))
RUNTIME(cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t *nodes,
                                            EDGES(const cudaGraphEdgeData *) size_t count, unsigned flags),
        follow(stream, nodes, count, flags))
RUNTIME(cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode), std::swap(*mode, capture_mode), 0)
RUNTIME(cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                         cudaDriverEntryPointQueryResult *),
        *function = strcmp(name, "cuCtxGetId") ? nullptr : (void *)cuCtxGetId, 0)
RUNTIME(cudaDriverGetVersion(int *version), *version = CUDA_VERSION, 0)
RUNTIME(cudaGetLastError(), 0)
RUNTIME(cudaGetDeviceProperties(cudaDeviceProp *device, int), cuDeviceGetName(device->name, sizeof device->name, 0))
RUNTIME(cudaMalloc(void **address, size_t size), cuMemAlloc((CUdeviceptr *)address, size))
RUNTIME(cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode),
        cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode))
RUNTIME(cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph), cuStreamEndCapture(stream, graph))
RUNTIME(cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
RUNTIME(cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream), cuGraphLaunch(executable, stream))
RUNTIME(cudaEventCreate(cudaEvent_t *event), cuEventCreate(event, 0))
RUNTIME(cudaEventRecord(cudaEvent_t event, cudaStream_t stream), cudaEventRecordWithFlags(event, stream, 0))
RUNTIME(cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags),
        (flags == cudaEventRecordExternal) == !!queue(stream).capture
            ? (int)cuEventRecord(event, stream)
            : fail("an event with a time must be external in a capture, and only there"))
RUNTIME(cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end),
        cuEventElapsedTime(milliseconds, start, end))
const char *cudaGetErrorString(cudaError_t) { return problem.c_str(); }

DRIVER(cuInit(unsigned), has_device() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE)
DRIVER(cuGetErrorString(CUresult, const char **text), *text = problem.c_str(), 0)
DRIVER(cuDeviceGetCount(int *count), *count = 1, 0)
DRIVER(cuDeviceGet(CUdevice *device, int ordinal), *device = ordinal, 0)
DRIVER(cuDeviceGetName(char *name, int size, CUdevice), strncpy(name, "fibers on the CPU", size), 0)
DRIVER(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice), *context = &primary, 0)
DRIVER(cuCtxPushCurrent(CUcontext context), context == &primary ? ++contexts_pushed, 0 : fail("no such context"))
DRIVER(cuCtxPopCurrent(CUcontext *context), *context = &primary, runtime_has_context = false, --contexts_pushed, 0)
DRIVER(cuCtxGetId(CUcontext, unsigned long long *id), *id = primary.id, has_context() ? 0 : CUDA_ERROR_INVALID_CONTEXT)
DRIVER(cuMemAlloc(CUdeviceptr *address, size_t size), size ? *address = (CUdeviceptr)shim::allocate(size),
       blocking() : fail("no bytes"))
DRIVER(cuMemFree(CUdeviceptr address), shim::release((char *)address) ? blocking() : fail("no such allocation"))
DRIVER(cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream),
       copy((void *)to, from, size, true, false, stream))
DRIVER(cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream),
       copy(to, (void *)from, size, false, true, stream))
DRIVER(cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
       copy((void *)to, (void *)from, size, true, true, stream))
DRIVER(cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream),
       shim::is_device_range((void *)to, size)
           ? push(stream, [=] { shim::mark_written(memset((void *)to, byte, size), size); })
           : fail("a fill outside device memory"))
DRIVER(cuStreamCreate(CUstream *stream, unsigned), *stream = new CUstream_st, blocking())
DRIVER(cuStreamSynchronize(CUstream stream), drain(stream))
DRIVER(cuStreamDestroy(CUstream stream), delete stream, 0)
DRIVER(cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode), stream->capture = new CUgraph_st, ++captures, 0)
DRIVER(cuStreamEndCapture(CUstream stream, CUgraph *graph), *graph = std::exchange(stream->capture, nullptr),
       --captures,
       std::exchange(capture_is_void, false) ? fail("a blocking call has voided the capture")
       : is_joined(**graph)                  ? 0
                                             : fail("a capture ends with work that has not been joined"))
DRIVER(cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long),
       *executable = new CUgraphExec_st{graph->work}, 0)
DRIVER(cuGraphLaunch(CUgraphExec executable, CUstream stream), push(stream, [work = executable->work] {
         for (auto &task : work) task();
       }))
DRIVER(cuGraphExecDestroy(CUgraphExec executable), delete executable, 0)
DRIVER(cuGraphDestroy(CUgraph graph), delete graph, 0)
DRIVER(cuEventCreate(CUevent *event, unsigned), *event = new CUevent_st{}, 0)
DRIVER(cuEventRecord(CUevent event, CUstream stream), event->stream = stream,
       push(stream, [=] { event->reached = true, event->time = std::chrono::steady_clock::now(); }))
DRIVER(cuEventSynchronize(CUevent event), drain(event->stream))
DRIVER(cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end),
       *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(),
       start->reached && end->reached ? 0 : fail("an event has not been reached"))
DRIVER(cuEventDestroy(CUevent event), delete event, 0)

// For tests.
unsigned long long shim_blocking_calls() { return blocking_calls; }
unsigned long long shim_wide_accesses() { return shim::wide_accesses; }
unsigned long long shim_overlaps() { return overlaps; }
void shim_reset_device() { ++primary.id, primary.symbols.clear(), primary.loaded.clear(); }
}

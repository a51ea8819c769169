// CUDA's runtime and driver, for a host with eight H100s that run no kernel.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "log.h"

namespace {

constexpr size_t MEMORY_BYTES = size_t{80} << 30;
// Larger copies move nothing, so that a large model never touches its memory.
constexpr size_t LARGEST_REAL_COPY = 1 << 20;

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
};

// Never destroyed, because torch still calls CUDA while the process exits.
auto& kernel_names = *new std::unordered_map<const void*, const char*>;
auto& allocations = *new std::map<const char*, Allocation>;
std::mutex allocations_lock;
std::atomic<unsigned long long> captures{0};
std::atomic<bool> capturing{false};
thread_local int device = 0;
thread_local cudaStream_t configured_stream;

template <class Value, class Given>
cudaError_t give(Value* place, Given value) {
  if (place) *place = (Value)value;
  return cudaSuccess;
}

cudaError_t noted(const char* kind, const char* name, const void* stream = nullptr, const void* on = nullptr) {
  note(kind, name, stream, on ? text_of(on) : "");
  return cudaSuccess;
}

cudaError_t synchronize(const char* what, const void* stream = nullptr, const void* event = nullptr) {
  noted("sync", what, stream, event);
  return capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t launch(const void* kernel, const void* stream) {
  auto found = kernel_names.find(kernel);
  const char* symbol = found == kernel_names.end() ? "unknown" : found->second;
  char* readable = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  noted("kernel", readable ? readable : symbol, stream);
  free(readable);
  return cudaSuccess;
}

cudaError_t allocate(void** memory, size_t bytes, cudaMemoryType type) {
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard guard(allocations_lock);
  allocations[(char*)*memory] = {bytes, type};
  return cudaSuccess;
}

cudaMemoryType type_of(const void* address) {
  std::lock_guard guard(allocations_lock);
  auto after = allocations.upper_bound((const char*)address);
  if (after == allocations.begin()) return cudaMemoryTypeUnregistered;
  auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? allocation.type : cudaMemoryTypeUnregistered;
}

std::string place_of(const void* address) {
  cudaMemoryType type = type_of(address);
  return type == cudaMemoryTypeDevice ? "device" : type == cudaMemoryTypeHost ? "pinned" : "pageable";
}

// The runtime and the driver number these alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    default: return 1024;
  }
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return give(count, 8); }
cudaError_t cudaGetDevice(int* index) { return give(index, device); }
cudaError_t cudaSetDevice(int index) { return give(&device, index); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return (CUresult)give(value, attribute(which)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return (CUresult)give(context, 16ul); }
CUresult cuCtxGetDevice(CUdevice* index) { return (CUresult)give(index, device); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return (CUresult)give(active, 1); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorNullDevice"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "operation not permitted when stream is capturing";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int index) {
  *gpu = {.name = "NVIDIA H100 (null device)", .totalGlobalMem = MEMORY_BYTES, .sharedMemPerBlock = 48 << 10,
          .regsPerBlock = 1 << 16, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64},
          .maxGridSize = {INT32_MAX, 65535, 65535}, .major = 9};
  gpu->uuid.bytes[15] = index + 1;
  gpu->l2CacheSize = 50 << 20;
  gpu->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  gpu->maxThreadsPerMultiProcessor = 2048;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->regsPerMultiprocessor = 1 << 16;
  gpu->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return give(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Memory

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return allocate(memory, bytes, cudaMemoryTypeHost); }
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) { return give(unused, *total = MEMORY_BYTES); }
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr at) { return (CUresult)give((CUdeviceptr*)value, at); }

cudaError_t cudaFree(void* memory) {
  std::lock_guard guard(allocations_lock);
  if (auto freed = allocations.extract((char*)memory)) munmap(memory, freed.mapped().bytes);
  return noted("sync", "free");
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  std::lock_guard guard(allocations_lock);
  allocations[(char*)memory] = {bytes, cudaMemoryTypeHost};
  return noted("sync", "pin");
}

cudaError_t cudaHostUnregister(void* memory) {
  std::lock_guard guard(allocations_lock);
  allocations.erase((char*)memory);
  return noted("sync", "unpin");
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {.type = type_of(address), .device = device};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (bytes <= LARGEST_REAL_COPY) memmove(to, from, bytes);
  note("copy", place_of(from) + " to " + place_of(to), stream, "", bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return synchronize("stream");
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= LARGEST_REAL_COPY) memset(memory, value, bytes);
  return noted("kernel", "memset", stream);
}

// Kernels: torch's own come through the runtime, and Triton's through the driver. The jiterator's, like erfinv, crash.

void** __cudaRegisterFatBinary(void*) { return (void**)new_handle(); }
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) { kernel_names[stub] = name; }
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return give(&configured_stream, stream); }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) { return give(stream, configured_stream); }
cudaError_t __cudaLaunchKernel(void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(kernel, stream); }
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(kernel, stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) { return launch(kernel, how->stream); }
CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void**, void**) { return (CUresult)launch(kernel, how->hStream); }
CUresult cuModuleLoad(CUmodule* module, const char*) { return (CUresult)give_handle(module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return (CUresult)give_handle(module); }

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return (CUresult)launch(kernel, stream);
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  give_handle(kernel);
  kernel_names[*kernel] = strdup(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return (CUresult)give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 2);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0), give(greatest, -5); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return give(stream, new_handle()); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return give(stream, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new_handle()); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return noted("event", "record", stream, event); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) { return noted("event", "wait", stream, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize("event", nullptr, event); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize("stream", stream); }
cudaError_t cudaDeviceSynchronize() { return synchronize("device"); }
// Long, so that Inductor's autotuner repeats each kernel only a few times.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 50); }

// Graphs. While one is captured, every stream but the default one counts as part of it.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing = true, ++captures;
  return noted("graph", "begin capture", stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  capturing = false, give_handle(graph);
  return noted("graph", "end capture", stream);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, capturing && stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* capture,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  give(capture, captures.load()), give(graph, 16ul), give(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  give_handle(graph);
  return noted("graph", "instantiate", nullptr, *graph);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return noted("graph", "launch", stream, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return noted("graph", "destroy", nullptr, graph); }
}

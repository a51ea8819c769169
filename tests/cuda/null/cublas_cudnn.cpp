// cuBLAS and cuDNN, which find one algorithm for every problem and log its launch.
// A function that needs only its first arguments declares only those.
#include <cudnn_graph.h>

#include "log.h"

static thread_local const void *cublas_stream, *cudnn_stream;

static int launch(const char* name, const void* stream) { return note("kernel", name, stream), 0; }

extern "C" {

int cublasCreate_v2(void** handle) { return give_handle(handle); }
int cublasSetStream_v2(void*, void* stream) { return cublas_stream = stream, 0; }
int cublasSgemm_v2() { return launch("cublas gemm float", cublas_stream); }
int cublasSgemmStridedBatched() { return launch("cublas gemm float batched", cublas_stream); }
int cublasGemmEx() { return launch("cublas gemm", cublas_stream); }
int cublasGemmStridedBatchedEx() { return launch("cublas gemm batched", cublas_stream); }
int cublasLtMatmul() { return launch("cublas gemm with epilogue", cublas_stream); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "null cuDNN"; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return (cudnnStatus_t)give_handle(handle); }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t stream) { return cudnn_stream = stream, CUDNN_STATUS_SUCCESS; }
int cudnnBatchNormalizationForwardTrainingEx() { return launch("cudnn batch norm", cudnn_stream); }
int cudnnBatchNormalizationBackwardEx() { return launch("cudnn batch norm backward", cudnn_stream); }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* value) {
  *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  return (cudnnStatus_t)give_handle(descriptor);
}

// Heuristics find one engine. It has no knobs and no notes, and every number about it is 0.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t* count, void* values) {
  if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || type == CUDNN_TYPE_INT64;
  if (type == CUDNN_TYPE_INT64 && wanted && values) *(int64_t*)values = 0;
  if (type == CUDNN_TYPE_INT32 && wanted && values) *(int32_t*)values = 0;
  return CUDNN_STATUS_SUCCESS;
}

// Attention and convolutions.
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return (cudnnStatus_t)launch("cudnn graph", cudnn_stream);
}
}

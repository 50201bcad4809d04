// Matrix products. The trace has each one's sizes, and whether tensor cores can read it at speed.
#include <cublasLt.h>
#include <cublas_api.h>

#include "device.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace simulated {
namespace {

constexpr long ALIGNMENT = 16;  // bytes

struct Matrix {
  const void* data;
  long leading_dimension;
};

struct Layout {  // what a cublasLtMatrixLayout_t points at
  cudaDataType type;
  long rows, columns, leading_dimension;
};

const Layout& layout(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Layout*>(handle); }

cublasStatus_t product(
    cudaStream_t stream, cudaDataType type, long m, long n, long k, long batch,
    std::initializer_list<Matrix> matrices) {
  const long element_bytes = type == CUDA_R_32F ? 4 : 2;
  bool is_aligned = true;
  for (const auto& [data, leading_dimension] : matrices) {
    if (owner_of(data) != current_device()) {
      fault(cudaErrorInvalidValue, "a matrix product is given memory that is not on its GPU");
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    is_aligned &= long(data) % ALIGNMENT == 0 && leading_dimension * element_bytes % ALIGNMENT == 0;
  }
  const auto error = enqueue(
      stream, "product", "",
      {{"m", m}, {"n", n}, {"k", k}, {"batch", batch}, {"aligned", is_aligned}});
  return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace simulated

using namespace simulated;

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (capture_forbids_unsafe_calls()) {  // it allocates
    break_capture(cudaErrorStreamCaptureUnsupported, "cuBLAS starts in a capture");
    return CUBLAS_STATUS_NOT_INITIALIZED;
  }
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  *mode = CUBLAS_DEFAULT_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm_v2(
    cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float*,
    const float* a, int lda, const float* b, int ldb, const float*, float* c, int ldc) {
  return product(handle->stream, CUDA_R_32F, m, n, k, 1, {{a, lda}, {b, ldb}, {c, ldc}});
}

cublasStatus_t cublasSgemmStridedBatched(
    cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float*,
    const float* a, int lda, long long, const float* b, int ldb, long long, const float*, float* c,
    int ldc, long long, int batch) {
  return product(handle->stream, CUDA_R_32F, m, n, k, batch, {{a, lda}, {b, ldb}, {c, ldc}});
}

cublasStatus_t cublasGemmEx(
    cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*,
    const void* a, cudaDataType type, int lda, const void* b, cudaDataType, int ldb, const void*,
    void* c, cudaDataType, int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle->stream, type, m, n, k, 1, {{a, lda}, {b, ldb}, {c, ldc}});
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*,
    const void* a, cudaDataType type, int lda, long long, const void* b, cudaDataType, int ldb,
    long long, const void*, void* c, cudaDataType, int ldc, long long, int batch,
    cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle->stream, type, m, n, k, batch, {{a, lda}, {b, ldb}, {c, ldc}});
}

// cuBLASLt, which torch uses for a product with a bias

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatrixLayoutCreate(
    cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows, uint64_t columns,
    int64_t ld) {
  auto* layout = new Layout{type, long(rows), long(columns), ld};
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete &layout(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
    cublasLtMatmulHeuristicResult_t* results, int* found) {
  results[0] = {};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a, cublasLtMatrixLayout_t of_a,
    const void* b, cublasLtMatrixLayout_t of_b, const void*, const void*, cublasLtMatrixLayout_t,
    void* out, cublasLtMatrixLayout_t of_out, const cublasLtMatmulAlgo_t*, void*, size_t,
    cudaStream_t stream) {
  const auto [type, m, n, ldc] = layout(of_out);
  const long k = layout(of_a).rows * layout(of_a).columns / m;
  return product(
      stream, type, m, n, k, 1,
      {{a, layout(of_a).leading_dimension}, {b, layout(of_b).leading_dimension}, {out, ldc}});
}

}  // extern "C"

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

// Kernel launches: torch's own through the runtime, and Triton's through the driver.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "device.h"

struct CUfunc_st {
  std::string name;
};

namespace simulated {
namespace {

using Names = std::unordered_map<const void*, const char*>;  // of torch's kernels, mangled

constexpr unsigned MOST_THREADS = 1024;
constexpr unsigned LONGEST_Y_OR_Z = 65535;

// What `kernel<<<...>>>` puts aside for the launch that follows.
thread_local cudaLaunchConfig_t pending;

cudaError_t launch(const std::string& name, dim3 grid, dim3 block, cudaStream_t stream) {
  const long blocks = long(grid.x) * grid.y * grid.z;
  const long threads = long(block.x) * block.y * block.z;
  const bool grid_fits = blocks && grid.y <= LONGEST_Y_OR_Z && grid.z <= LONGEST_Y_OR_Z;
  if (!grid_fits || !threads || threads > MOST_THREADS) {
    return fault(cudaErrorInvalidConfiguration, "an impossible grid for " + name);
  }
  const auto error = enqueue(stream, "kernel", name, {{"threads", blocks * threads}});
  // A test can name a kernel that makes an illegal memory access.
  const char* faulty = getenv("SIMULATED_CRASH");
  if (faulty && name == faulty) crash();
  return error;
}

}  // namespace
}  // namespace simulated

using namespace simulated;

extern "C" {

// The runtime. Code that nvcc generates calls the functions whose names start with underscores.

void* __cudaRegisterFatBinary(void* binary) { return binary; }

void __cudaRegisterFunction(void*, const void* function, void*, const char* name) {
  Lock lock;
  state<Names>()[function] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pending = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return 0;
}

cudaError_t cudaLaunchKernel(
    const void* function, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  Lock lock;
  return launch(state<Names>().at(function), grid, block, stream);
}

cudaError_t __cudaLaunchKernel(
    const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
    cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function, void**) {
  return cudaLaunchKernel(function, how->gridDim, how->blockDim, nullptr, 0, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = MOST_THREADS;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

// The driver

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = new CUfunc_st{name};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**, void**) {
  const dim3 grid(grid_x, grid_y, grid_z);
  return CUresult(launch(function->name, grid, dim3(block_x, block_y, block_z), stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void**, void**) {
  return cuLaunchKernel(
      function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX, how->blockDimY,
      how->blockDimZ, how->sharedMemBytes, how->hStream, nullptr, nullptr);
}

}  // extern "C"

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleLoad)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)

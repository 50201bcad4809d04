// The cards' properties, errors, and the trace.
#include "device.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

namespace simulated {
namespace {

constexpr int CUDA_13_0 = 13000;

thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;
cudaError_t crash_error = cudaSuccess;

int device_count() {
  const char* count = getenv("SIMULATED_GPUS");
  return count ? atoi(count) : 1;
}

// Each process writes its own file in the folder SIMULATED_TRACES. Without one there is no trace.
int trace_file() {
  static int file = -1;
  static pid_t opened_by = 0;
  const char* folder = getenv("SIMULATED_TRACES");
  if (folder && opened_by != getpid()) {
    opened_by = getpid();
    const auto path = std::string(folder) + "/" + std::to_string(opened_by);
    file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  }
  return file;
}

// An H100 SXM. Any other attribute is 0.
int attribute(int which) {
  static const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrClockRate, 1'980'000},
      {cudaDevAttrMemoryClockRate, 2'619'000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, 2'147'483'647},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
  };
  const auto found = values.find(which);
  return found == values.end() ? 0 : found->second;
}

}  // namespace

int current_device() { return device_of_thread; }

// One line for each event, with tabs between its kind, its name, and each `key=number`.
void trace(const char* kind, const std::string& name, Details details) {
  Lock lock;
  const int file = trace_file();
  if (file < 0) return;
  auto line = std::string(kind) + "\t" + name;
  for (const auto& [key, value] : details) {
    line += std::string("\t") + key + "=" + std::to_string(value);
  }
  line += "\n";
  if (write(file, line.data(), line.size()) < 0) abort();
}

cudaError_t set_error(cudaError_t error) { return last_error = error; }

cudaError_t fault(cudaError_t error, const std::string& what) {
  trace("fault", what);
  fprintf(stderr, "simulated device: %s\n", what.c_str());
  return set_error(error);
}

void crash() { crash_error = cudaErrorIllegalAddress; }

cudaError_t sticky_error() { return crash_error; }

}  // namespace simulated

using namespace simulated;

extern "C" {

// For tests, which mark where a step begins.
void simulated_mark(const char* text) { trace("mark", text); }

// Every call that this library lacks comes here, so that none can pass unnoticed.
int simulated_missing(const char* name) {
  return fault(cudaErrorNotSupported, std::string(name) + " is not simulated");
}

cudaError_t cudaPeekAtLastError() { return crash_error ? crash_error : last_error; }

cudaError_t cudaGetLastError() {
  const auto error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= device_count()) return set_error(cudaErrorInvalidDevice);
  device_of_thread = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_13_0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = {};
  strcpy(card->name, "NVIDIA H100 80GB HBM3 (simulated)");
  card->uuid.bytes[0] = device + 1;
  card->totalGlobalMem = MEMORY_BYTES;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// The driver's view of the same. Triton uses it. A context is its device's index plus one.

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = CUcontext(long(device) + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return cuDevicePrimaryCtxRetain(context, device_of_thread);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = true;
  return CUDA_SUCCESS;
}

// NVIDIA's own libraries, which torch still loads, look for a driver in this way and find none.
CUresult cuGetProcAddress(const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

}  // extern "C"

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)

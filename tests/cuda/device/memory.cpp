// Allocations and copies. Device memory is address space that cannot be read, so a model of any
// size costs nothing, and host code that touches a device pointer crashes as it should.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "device.h"

extern "C" {
// Since nothing is computed, a copy to the host gives zeros. A copy of a single byte gives this
// instead: it answers a question such as "is the norm finite?". Tests can change it.
bool simulated_answer = true;
}

namespace simulated {
namespace {

constexpr int PINNED = -1;
constexpr size_t CONTEXT_BYTES = size_t(1) << 30;  // what the driver and the libraries would take

struct Allocation {
  size_t bytes;
  int device;  // or PINNED
};

struct Allocations {
  std::map<const char*, Allocation> by_start;
  std::map<int, size_t> bytes_on;
};

const Allocation* find(const void* pointer) {
  Lock lock;
  const auto& by_start = state<Allocations>().by_start;
  auto next = by_start.upper_bound(static_cast<const char*>(pointer));
  if (next == by_start.begin()) return nullptr;
  const auto& [start, allocation] = *--next;
  return pointer <= start + allocation.bytes ? &allocation : nullptr;
}

size_t free_bytes() {
  return MEMORY_BYTES - CONTEXT_BYTES - state<Allocations>().bytes_on[current_device()];
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  Lock lock;
  if (capture_forbids_unsafe_calls()) {
    return break_capture(cudaErrorStreamCaptureUnsupported, "an allocation in a capture");
  }
  if (device != PINNED && bytes > free_bytes()) return set_error(cudaErrorMemoryAllocation);
  // One byte more, since an empty tensor may point just past the end.
  const int access = device == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(nullptr, bytes + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state<Allocations>().by_start[static_cast<char*>(*pointer)] = {bytes, device};
  const size_t total = state<Allocations>().bytes_on[device] += bytes;
  if (device != PINNED) trace("allocate", "", {{"device", device}, {"total", total}});
  return cudaSuccess;
}

}  // namespace

int owner_of(const void* pointer) {
  const auto* allocation = find(pointer);
  return allocation ? allocation->device : -1;
}

}  // namespace simulated

using namespace simulated;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, current_device());
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, PINNED);
}

cudaError_t cudaFree(void* pointer) {
  Lock lock;
  if (!pointer) return cudaSuccess;
  if (capture_forbids_unsafe_calls()) {
    return break_capture(cudaErrorStreamCaptureUnsupported, "memory is freed in a capture");
  }
  auto& allocations = state<Allocations>();
  const auto [bytes, device] = allocations.by_start.extract(static_cast<char*>(pointer)).mapped();
  allocations.bytes_on[device] -= bytes;
  munmap(pointer, bytes + 1);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  Lock lock;
  state<Allocations>().by_start[static_cast<char*>(pointer)] = {bytes, PINNED};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock;
  state<Allocations>().by_start.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  *free = free_bytes();
  *total = MEMORY_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const auto* allocation = find(pointer)) {
    const bool is_pinned = allocation->device == PINNED;
    attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = is_pinned ? current_device() : allocation->device;
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

// Triton asks this about each tensor that it gives to a kernel.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  const auto* allocation = find(reinterpret_cast<void*>(address));
  if (!allocation || which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_INVALID_VALUE;
  if (allocation->device != PINNED && allocation->device != current_device()) {
    return CUresult(fault(cudaErrorInvalidValue, "a kernel is given another GPU's memory"));
  }
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(
    void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  const bool to_device = owner_of(to) >= 0;
  const bool from_device = owner_of(from) >= 0;
  if (to_device && from_device) return enqueue(stream, "copy", "on device", {{"bytes", bytes}});

  // CUDA would allow it, but each replay would use host memory that has long been freed.
  if (is_capturing(stream)) {
    return break_capture(cudaErrorStreamCaptureUnsupported, "a copy with the host in a capture");
  }
  if (!to_device) memset(to, bytes == 1 && simulated_answer, bytes);
  const bool is_pinned = find(to_device ? from : to);
  const auto* name = to_device ? "to device" : "to host";
  return enqueue(stream, "copy", name, {{"bytes", bytes}, {"pinned", is_pinned}});
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, "memset", "", {{"bytes", bytes}});
}

}  // extern "C"

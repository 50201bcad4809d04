// A simulated H100, for LD_PRELOAD. It takes the place of the CUDA runtime, the driver, cuBLAS and
// NCCL under an unchanged CUDA build of torch. It computes nothing: it checks that each call is
// allowed, and writes it to a trace.
//
//   device.cpp    the cards' properties, errors, and the trace
//   memory.cpp    allocations and copies
//   streams.cpp   streams, events, and the rules of graph capture
//   kernels.cpp   kernel launches
//   cublas.cpp    matrix products
//   nccl.cpp      collectives
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <initializer_list>
#include <mutex>
#include <string>
#include <utility>

// Defines a call that has no effect worth simulating. The label spares us its parameter list.
#define SUCCEEDS(name)                          \
  extern "C" int succeeds_##name() asm(#name);  \
  int succeeds_##name() { return 0; }

namespace simulated {

constexpr size_t MEMORY_BYTES = 85'017'493'504;

// Global state is allocated once and never destroyed, since torch calls CUDA before this library's
// constructors have run, and again after its destructors.
template <class State>
State& state() {
  static auto* only = new State;
  return *only;
}

// Every function that touches global state holds one.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(state<std::recursive_mutex>()) {}
};

using Details = std::initializer_list<std::pair<const char*, long>>;

// device.cpp
int current_device();
void trace(const char* kind, const std::string& name, Details details = {});
cudaError_t set_error(cudaError_t error);
cudaError_t fault(cudaError_t error, const std::string& what);  // an error that is the caller's bug
void crash();                // after this, as on a real GPU, the process cannot use CUDA again
cudaError_t sticky_error();  // the error that a crash has left, if any

// memory.cpp
int owner_of(const void* pointer);  // the device's index, or -1 for host memory

// streams.cpp
bool is_capturing(cudaStream_t stream);
bool capture_forbids_unsafe_calls();  // such as cudaMalloc, in this thread
cudaError_t break_capture(cudaError_t error, const std::string& what);
cudaError_t enqueue(cudaStream_t stream, const char* kind, const std::string& name, Details = {});

}  // namespace simulated

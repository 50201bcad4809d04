// Collectives. No rank waits for another, so a test must compare the ranks' traces.
#include <nccl.h>

#include "device.h"

struct ncclComm {
  long number;  // in the order in which this process made them
  int size;
  int rank;
};

using namespace simulated;

namespace {

constexpr int NO_ROOT = -1;

ncclResult_t collective(
    const char* name, const void* buffer, size_t count, ncclDataType_t type, int root,
    ncclComm_t comm, cudaStream_t stream) {
  if (count && owner_of(buffer) != current_device()) {
    fault(cudaErrorInvalidValue, std::string(name) + " is given memory that is not on its GPU");
    return ncclInvalidArgument;
  }
  const auto error = enqueue(
      stream, "collective", name,
      {{"communicator", comm->number}, {"count", count}, {"type", type}, {"root", root}});
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

// Each pair of ranks has sizes of its own, so these are not collectives to the trace.
ncclResult_t with_peer(const char* name, size_t count, int peer, cudaStream_t stream) {
  const auto error = enqueue(stream, name, "", {{"count", count}, {"peer", peer}});
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(
    ncclComm_t* comm, int size, ncclUniqueId, int rank, ncclConfig_t*) {
  Lock lock;
  if (capture_forbids_unsafe_calls()) {
    break_capture(cudaErrorStreamCaptureUnsupported, "NCCL connects in a capture");
    return ncclUnhandledCudaError;
  }
  static long made = 0;
  *comm = new ncclComm{made++, size, rank};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(
    const void* from, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
    cudaStream_t stream) {
  return collective("all-reduce", from, count, type, NO_ROOT, comm, stream);
}

ncclResult_t ncclReduceScatter(
    const void* from, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
    cudaStream_t stream) {
  return collective("reduce-scatter", from, count, type, NO_ROOT, comm, stream);
}

ncclResult_t ncclAllGather(
    const void* from, void*, size_t count, ncclDataType_t type, ncclComm_t comm,
    cudaStream_t stream) {
  return collective("all-gather", from, count, type, NO_ROOT, comm, stream);
}

ncclResult_t ncclAlltoAll(
    const void* from, void*, size_t count, ncclDataType_t type, ncclComm_t comm,
    cudaStream_t stream) {
  return collective("all-to-all", from, count, type, NO_ROOT, comm, stream);
}

ncclResult_t ncclReduce(
    const void* from, void*, size_t count, ncclDataType_t type, ncclRedOp_t, int root,
    ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce", from, count, type, root, comm, stream);
}

ncclResult_t ncclBcast(
    void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
    cudaStream_t stream) {
  return collective("broadcast", buffer, count, type, root, comm, stream);
}

ncclResult_t ncclBroadcast(
    const void*, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
    cudaStream_t stream) {
  return ncclBcast(to, count, type, root, comm, stream);
}

ncclResult_t ncclSend(
    const void*, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t stream) {
  return with_peer("send", count, peer, stream);
}

ncclResult_t ncclRecv(
    void*, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t stream) {
  return with_peer("receive", count, peer, stream);
}

}  // extern "C"

SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommAbort)

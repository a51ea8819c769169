// NCCL, which moves nothing. A communicator has the same name on all its ranks, so that their logs can be matched.
// The headers of the small float types need parts of the toolkit that no wheel has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "log.h"

struct ncclComm {
  std::string name;
  int size, rank;
  int splits = 0;
  bool finalized = false;
};

namespace {

// The calls between `ncclGroupStart` and `ncclGroupEnd` make one launch for each communicator.
thread_local int open_groups = 0;
thread_local std::map<ncclComm_t, cudaStream_t> unlaunched;

// The communicators that have launched a kernel, and that nobody has begun to close or abort.
auto& busy = *new std::set<ncclComm_t>;
auto& busy_changed = *new std::condition_variable;
std::mutex busy_lock;

void set_busy(ncclComm_t comm, bool is_busy) {
  std::lock_guard guard(busy_lock);
  is_busy ? (void)busy.insert(comm) : (void)busy.erase(comm);
  busy_changed.notify_all();
}

ncclResult_t launch_unless_grouped() {
  if (open_groups) return ncclSuccess;
  for (auto [comm, stream] : unlaunched) note("nccl launch", "", stream, comm->name);
  unlaunched.clear();
  return ncclSuccess;
}

size_t bytes_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: return 1;
  }
}

ncclResult_t enqueue(const char* name, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                     const std::string& direction = "") {
  note("nccl", name, stream, comm->name + direction, count * bytes_of(type));
  unlaunched[comm] = stream;
  set_busy(comm, true);
  return launch_unless_grouped();
}

std::string between(int sender, int receiver) { return " " + std::to_string(sender) + ">" + std::to_string(receiver); }

ncclResult_t noted(const char* what, ncclComm_t comm) {
  note("communicator", what, nullptr, comm->name);
  return ncclSuccess;
}

ncclResult_t give(int* place, int value) { return *place = value, ncclSuccess; }

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return give(version, NCCL_VERSION_CODE); }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return give(size, comm->size); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return give(rank, comm->rank); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclGroupStart() { return ++open_groups, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return --open_groups, launch_unless_grouped(); }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->finalized = true;
  set_busy(comm, false);
  return noted("finalize", comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm->finalized ? ncclSuccess : ncclCommFinalize(comm); }

// A real abort waits for the device, so for ever if a kernel is stuck there whose communicator is not aborted too.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  set_busy(comm, false);
  std::unique_lock guard(busy_lock);
  bool together = busy_changed.wait_for(guard, std::chrono::seconds(2), [] { return busy.empty(); });
  return noted(together ? "abort together" : "abort alone", comm);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  strcpy(id->internal, (std::to_string(getpid()) + "." + text_of(new_handle())).c_str());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return noted("init", *comm = new ncclComm{id.internal, size, rank});
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}

// torch passes the new rank as the key. The new size is known only to NCCL, so the parent's stands in.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  std::string name = parent->name + "/" + std::to_string(parent->splits++) + "." + std::to_string(color);
  return noted("split", *comm = new ncclComm{name, parent->size, key});
}

ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("all_gather", count, type, comm, stream);
}

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("all_reduce", count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("reduce_scatter", count, type, comm, stream);
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("all_to_all", count, type, comm, stream);
}

ncclResult_t ncclBcast(void*, size_t count, ncclDataType_t type, int, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("broadcast", count, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void*, void*, size_t count, ncclDataType_t type, int, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("broadcast", count, type, comm, stream);
}

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("send", count, type, comm, stream, between(comm->rank, peer));
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue("recv", count, type, comm, stream, between(peer, comm->rank));
}
}

// CUDA graphs. All but a graph's destructor need the GPU's context to be current, and fail with a ToolchainError.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <mutex>

#include "runtime/cuda/gpu.h"

namespace flyback {

// Whether someone else is capturing the stream's work.
bool is_being_captured(const CudaDriver& driver, void* stream);

// It serves one thread at a time. Launches that are queued outlive it, and are not changed by a later patch.
class CudaGraph {
 public:
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph();

  // `node` is a launch of `kernel`, and keeps its launch attributes.
  void patch(CudaDriver::Node node, const GpuKernel& kernel, const Grid& grid, void** arguments);
  void launch(void* stream);

 private:
  friend class GraphRecorder;
  explicit CudaGraph(std::shared_ptr<Gpu> gpu);

  std::shared_ptr<Gpu> gpu_;
  pid_t process_;
  CudaDriver::Graph graph_ = nullptr;  // kept for its nodes
  CudaDriver::GraphExec executable_ = nullptr;
};

// Has a GPU's capture stream for a scope. That stream blocks no other, and its captures are relaxed, so they neither
// limit what other threads may call nor are limited by those threads' captures.
class GraphRecorder {
 public:
  explicit GraphRecorder(std::shared_ptr<Gpu> gpu);

  // False if another thread has the stream. Nothing else may be called then.
  [[nodiscard]] bool has_stream() const { return turn_.owns_lock(); }
  [[nodiscard]] void* stream() const { return stream_; }

  // A graph of what `queue_work` puts on stream(), none of which runs.
  std::unique_ptr<CudaGraph> capture(const std::function<void()>& queue_work);
  // Within `queue_work`: the node of the kernel that was just launched.
  [[nodiscard]] CudaDriver::Node latest_node() const;

 private:
  std::shared_ptr<Gpu> gpu_;
  std::unique_lock<std::mutex> turn_;
  SetUpScope set_up_;
  void* stream_ = nullptr;
};

}  // namespace flyback

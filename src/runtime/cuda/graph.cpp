#include "runtime/cuda/graph.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

std::atomic<bool> is_exiting;

// The driver was loaded earlier, so its own handlers run after this one.
void watch_for_exit() {
  [[maybe_unused]] static const int kResult = std::atexit([] { is_exiting = true; });
}

}  // namespace

bool is_being_captured(const CudaDriver& driver, void* stream) {
  int status = 0;
  // The query fails for the legacy stream while a stream that it waits for is captured.
  return driver.get_capture_status(stream, &status) != CudaDriver::kSuccess || status != 0;
}

CudaGraph::CudaGraph(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)), process_(getpid()) { watch_for_exit(); }

CudaGraph::~CudaGraph() {
  if (is_exiting || getpid() != process_) return;  // a forked child must not enter the driver
  try {
    const CudaDriver& driver = gpu_->driver();
    const ContextScope context(*gpu_);
    const SetUpScope set_up(driver);
    if (executable_ != nullptr) driver.destroy_executable(executable_);
    if (graph_ != nullptr) driver.destroy_graph(graph_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and the graph went with it
  }
}

void CudaGraph::patch(CudaDriver::Node node, const GpuKernel& kernel, const Grid& grid, void** arguments) {
  const auto side = [&](int axis) { return static_cast<unsigned>(grid[axis]); };
  const CudaDriver::KernelNode launch{kernel.function,
                                      {side(0), side(1), side(2)},
                                      {kernel.block_threads, 1, 1},
                                      static_cast<unsigned>(kernel.code->needs.shared_bytes),
                                      arguments};
  gpu_->driver().check(gpu_->driver().set_kernel_node(executable_, node, &launch), "patch a CUDA graph");
}

void CudaGraph::launch(void* stream) {
  gpu_->driver().check(gpu_->driver().launch_graph(executable_, stream), "launch a CUDA graph");
}

GraphRecorder::GraphRecorder(std::shared_ptr<Gpu> gpu)
    : gpu_(std::move(gpu)), turn_(gpu_->capture_mutex_, std::try_to_lock), set_up_(gpu_->driver()) {
  if (!has_stream()) return;
  if (gpu_->capture_stream_ == nullptr) {
    const CudaDriver& driver = gpu_->driver();
    driver.check(driver.create_stream(&stream_, CudaDriver::kNonBlockingStream), "make a stream to capture");
    gpu_->capture_stream_ = stream_;
  }
  stream_ = gpu_->capture_stream_;
}

std::unique_ptr<CudaGraph> GraphRecorder::capture(const std::function<void()>& queue_work) {
  const CudaDriver& driver = gpu_->driver();
  std::unique_ptr<CudaGraph> made(new CudaGraph(gpu_));
  driver.check(driver.begin_capture(stream_, CudaDriver::kCaptureModeRelaxed), "begin to capture a CUDA graph");
  try {
    queue_work();
  } catch (...) {
    driver.end_capture(stream_, &made->graph_);
    throw;
  }
  driver.check(driver.end_capture(stream_, &made->graph_), "capture a CUDA graph");
  CudaDriver::GraphExec executable = nullptr;
  driver.check(driver.instantiate_graph(&executable, made->graph_, 0), "instantiate a CUDA graph");
  made->executable_ = executable;
  return made;
}

CudaDriver::Node GraphRecorder::latest_node() const {
  const CudaDriver& driver = gpu_->driver();
  int status = 0;
  const CudaDriver::Node* nodes = nullptr;
  const void* edges = nullptr;
  std::size_t count = 0;
  driver.check(driver.get_capture_edges != nullptr
                   ? driver.get_capture_edges(stream_, &status, nullptr, nullptr, &nodes, &edges, &count)
                   : driver.get_capture_nodes(stream_, &status, nullptr, nullptr, &nodes, &count),
               "find a kernel in a CUDA graph");
  if (status != CudaDriver::kCaptureIsActive || count != 1) {
    throw ToolchainError("cannot capture a CUDA graph: it was interrupted, as by a wait for the whole GPU");
  }
  return nodes[0];
}

}  // namespace flyback

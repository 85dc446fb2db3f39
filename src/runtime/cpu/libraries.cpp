#include "runtime/cpu/libraries.h"

#include <algorithm>
#include <atomic>
#include <tuple>

#include "runtime/cpu/convolution.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/openmp.h"
#include "runtime/cpu/product.h"
#include "support/error.h"

namespace flyback {
namespace {

struct ParallelLoop {
  std::int64_t count;
  std::int64_t most_parts;
  Host::RangeFunction* body;
  void* context;
  // OpenMP orders the start and the end of a region, but ThreadSanitizer cannot see into it. These say so again.
  std::atomic<bool> has_started = false;
  std::atomic<int> finished = 0;
};

void run_share(void* context) {
  ParallelLoop& loop = *static_cast<ParallelLoop*>(context);
  std::ignore = loop.has_started.load(std::memory_order_acquire);
  const std::int64_t parts = std::min<std::int64_t>(openmp().get_num_threads(), loop.most_parts);
  const std::int64_t part = openmp().get_thread_num();
  const auto start = [&](std::int64_t at) { return loop.count / parts * at + std::min(at, loop.count % parts); };
  if (part < parts) loop.body(start(part), start(part + 1), loop.context);
  loop.finished.fetch_add(1, std::memory_order_release);
}

}  // namespace

void openmp_parallel_for(std::int64_t count, std::int64_t grain, Host::RangeFunction* body, void* context) {
  if (count <= 0) return;
  const std::int64_t most_parts = (count - 1) / std::max<std::int64_t>(grain, 1) + 1;
  if (most_parts == 1 || openmp().threads() == 1) return body(0, count, context);
  ParallelLoop loop{count, most_parts, body, context};
  loop.has_started.store(true, std::memory_order_release);
  // Always the whole team: for a smaller one, libgomp ends the spare threads and must start them again later.
  openmp().parallel(run_share, &loop, 0, 0);
  std::ignore = loop.finished.load(std::memory_order_acquire);
}

ThreadLimit::ThreadLimit(int threads) {
  if (threads < 0) throw InputError(concat("expected a number of threads of at least 0, but got ", threads));
  if (threads == 0) return;
  previous_ = openmp().get_max_threads();
  openmp().set_num_threads(threads);
}

ThreadLimit::~ThreadLimit() {
  if (previous_ != 0) openmp().set_num_threads(previous_);
}

class CpuLibrary::State : public CpuConvolutions {};

CpuLibrary::CpuLibrary() : state_(std::make_unique<State>()) { onednn(); }

CpuLibrary::~CpuLibrary() = default;

void CpuLibrary::multiply(Host& host, const TensorInfo& out, const TensorInfo& a, const TensorInfo& b,
                          const TensorInfo* bias, bool /*is_constant*/) {
  multiply_on_cpu(host, out, a, b, bias);
}

void CpuLibrary::convolve(Host& host, const Convolution& convolution, const TensorInfo& out, const TensorInfo& input,
                          const TensorInfo& filters, const TensorInfo* bias, bool is_constant) {
  state_->convolve(host, ConvolutionShape(convolution, out, input, filters), out, input, filters, bias, is_constant);
}

}  // namespace flyback

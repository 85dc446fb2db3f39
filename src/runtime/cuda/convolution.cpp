#include "runtime/cuda/convolution.h"

#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/bounded_cache.h"
#include "runtime/cuda/convolution_plan.h"
#include "runtime/cuda/cudnn.h"

namespace flyback {
namespace {

constexpr std::uintptr_t kFullAlignment = 32;  // the most that an engine asks for
constexpr std::size_t kMostPlans = 1024;

std::int64_t alignment_of(const std::byte* data) {
  return std::int64_t{1} << std::countr_zero(reinterpret_cast<std::uintptr_t>(data) | kFullAlignment);
}

// Neither a handle nor a plan may be used by two threads at once.
struct Workshop {
  Cudnn::Handle handle = nullptr;
  BoundedCache<ConvolutionProblem, ConvolutionPlan> plans{kMostPlans};
};

// As many workshops as there have been threads that convolved on one GPU at once.
struct WorkshopPool {
  std::mutex mutex;
  std::list<Workshop> idle;
};

// Every model shares it, and it is never destroyed: destroying a handle waits for the GPU, and destroying a plan while
// the process exits can crash cuDNN.
WorkshopPool& pool_of(const std::shared_ptr<Gpu>& gpu) {
  static std::mutex mutex;
  static auto* const kPools = new std::map<std::shared_ptr<Gpu>, WorkshopPool>;
  const std::scoped_lock lock(mutex);
  return (*kPools)[gpu];
}

// Takes the workshop that was used last, whose plans are the likeliest to fit, for a scope.
class WorkshopLease {
 public:
  explicit WorkshopLease(WorkshopPool& pool) : pool_(pool) {
    const std::scoped_lock lock(pool.mutex);
    if (pool.idle.empty()) pool.idle.emplace_front();
    held_.splice(held_.begin(), pool.idle, pool.idle.begin());
  }
  WorkshopLease(const WorkshopLease&) = delete;
  WorkshopLease& operator=(const WorkshopLease&) = delete;
  ~WorkshopLease() {
    const std::scoped_lock lock(pool_.mutex);
    pool_.idle.splice(pool_.idle.begin(), held_);
  }

  Workshop& workshop() { return held_.front(); }

 private:
  WorkshopPool& pool_;
  std::list<Workshop> held_;
};

}  // namespace

class GpuConvolutions::State {
 public:
  explicit State(std::shared_ptr<Gpu> gpu) : dnn_(cudnn()), gpu_(std::move(gpu)), pool_(pool_of(gpu_)) {}

  void convolve(GpuQueue& queue, const ConvolutionProblem& problem, const ConvolutionPointers& pointers) {
    WorkshopLease lease(pool_);
    Workshop& workshop = lease.workshop();
    if (workshop.handle == nullptr) workshop.handle = create_handle();
    dnn_.check(dnn_.set_stream(workshop.handle, queue.stream), "use the stream");
    bool has_run = false;
    const std::shared_ptr<ConvolutionPlan> plan = workshop.plans.find(problem, [&] {
      const SetUpScope set_up(gpu_->driver());
      has_run = true;
      return std::make_shared<ConvolutionPlan>(workshop.handle, problem, queue, pointers);
    });
    if (!has_run) plan->run(queue, pointers);
  }

 private:
  [[nodiscard]] Cudnn::Handle create_handle() const {
    const SetUpScope set_up(gpu_->driver());
    Cudnn::Handle handle = nullptr;
    dnn_.check(dnn_.create(&handle), "start");
    return handle;
  }

  const Cudnn& dnn_;
  std::shared_ptr<Gpu> gpu_;
  WorkshopPool& pool_;
};

GpuConvolutions::GpuConvolutions(std::shared_ptr<Gpu> gpu) : state_(std::make_unique<State>(std::move(gpu))) {}

GpuConvolutions::~GpuConvolutions() = default;

void GpuConvolutions::convolve(GpuQueue& queue, const Convolution& convolution, const TensorInfo& out,
                               const TensorInfo& input, const TensorInfo& filters) {
  const ConvolutionProblem problem{ConvolutionShape(convolution, out, input, filters),
                                   {alignment_of(input.data), alignment_of(filters.data), alignment_of(out.data)},
                                   convolution.allow_tf32};
  state_->convolve(queue, problem, {input.data, filters.data, out.data});
}

}  // namespace flyback

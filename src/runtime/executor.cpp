#include "runtime/executor.h"

#include <algorithm>
#include <array>
#include <list>
#include <optional>
#include <utility>

#include "runtime/counters.h"
#include "runtime/cpu/launch.h"
#include "runtime/gpu_steps.h"
#include "runtime/kernel_set.h"
#include "runtime/overlap.h"
#include "runtime/prepared_plan.h"
#include "runtime/replay/replayer.h"
#include "runtime/run_values.h"
#include "runtime/scratch_memory.h"
#include "support/error.h"
#include "support/log.h"

namespace flyback {
namespace {

bool is_empty(Dims sizes) { return std::ranges::find(sizes, 0) != sizes.end(); }

class ProfiledSpan {
 public:
  ProfiledSpan(Host& host, const char* name) : host_(host), span_(host.begin_span(name)) {}
  ProfiledSpan(const ProfiledSpan&) = delete;
  ProfiledSpan& operator=(const ProfiledSpan&) = delete;
  ~ProfiledSpan() {
    if (span_ != nullptr) host_.end_span(span_);
  }

 private:
  Host& host_;
  void* span_;
};

}  // namespace

// All the memory that one run needs. It is kept for the next, so a steady loop allocates none.
struct Executor::Frame : RunValues {
  Frame(const PreparedPlan& program, ReplayState& replay)
      : RunValues(program),
        readings(std::max(program.plan->inputs.size(), program.most_results)),
        operands(program.most_operands),
        results(program.most_results),
        gpu_steps(program, *this) {
    for (const Span& span : replay.spans()) replayers.emplace_back(program, replay, span);
    if (const int symbol = program.plan->multiprocessors_symbol; symbol >= 0) {
      sizes.set_symbol(symbol, program.gpu->multiprocessors());
    }
    temporaries.reserve(program.most_operands + 4);
  }

  std::vector<Reading> readings;
  std::vector<HostValue> operands;
  std::vector<HostValue> results;
  std::vector<HostValue> temporaries;  // owned until the end of the step
  GpuSteps gpu_steps;
  std::list<Replayer> replayers;
  OverlapFinder overlaps;
  bool has_warned = false;
};

class Executor::Run {
 public:
  Run(const Executor& executor, Host& host, std::size_t& steps_begun)
      : executor_(executor),
        program_(*executor.program_),
        host_(host),
        steps_begun_(steps_begun),
        frame_(executor.take_frame()) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  ~Run() {
    add_run_counts(counts_);
    executor_.return_frame(std::move(frame_));
  }

  bool execute(std::span<HostValue> inputs, std::span<HostValue> outputs, Facts* observed) {
    if (inputs.size() != program_.plan->inputs.size()) {
      throw InputError(concat("expected ", program_.plan->inputs.size(), " inputs, but got ", inputs.size()));
    }
    program_.inputs->read(host_, inputs, frame_->readings, frame_->sizes);
    if (program_.writes_inputs) separate_inputs();
    if (!guards_hold()) {
      if (observed != nullptr) *observed = observe();
      return false;
    }
    for (const std::size_t input : program_.reused_inputs) {
      Reading& reading = frame_->readings[input];
      reading.needs_copy |= !is_aligned(reading.tensor.data) || !host_.is_sole_owner(inputs[input]);
    }
    admit(*program_.inputs, inputs);
    perform_steps(outputs);
    return true;
  }

  void execute_checked(std::span<const KernelArgument> arguments, Dims symbols, std::span<HostValue> outputs) {
    for (int symbol = 0; symbol < program_.plan->symbol_count; ++symbol) {
      frame_->sizes.set_symbol(symbol, symbols[symbol]);
    }
    frame_->sizes.evaluate(0);
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      if (arguments[index].kind != Binding::Kind::Tensor) continue;
      frame_->buffers[program_.plan->inputs[index].buffer] = {nullptr, arguments[index].tensor.data};
    }
    perform_steps(outputs);
  }

  void abandon(std::span<HostValue> inputs, std::span<HostValue> outputs) noexcept {
    release_temporaries();
    for (const std::span<HostValue> values : {inputs, outputs, std::span(frame_->results)}) {
      for (HostValue& value : values) release(value);
    }
    for (HeldBuffer& buffer : frame_->buffers) release(buffer.owner);
  }

 private:
  [[nodiscard]] std::int64_t size(SizeSlot slot) const { return frame_->sizes[slot]; }
  [[nodiscard]] Dims sizes(const LayoutSlots& layout) const { return frame_->sizes.sizes(layout); }
  [[nodiscard]] Dims strides(const LayoutSlots& layout) const { return frame_->sizes.strides(layout); }

  void perform_steps(std::span<HostValue> outputs) {
    FLYBACK_ASSERT(outputs.size() == program_.outputs.size(), "the plan has ", program_.outputs.size(), " outputs");
    for (Replayer& replayer : frame_->replayers) {
      perform_until(replayer.span().begin);
      const std::span<StretchGraphs> stretches = replayer.stretches_at(frame_->sizes);
      // Within the caller's own capture, the steps go into that graph.
      if (stretches.empty() || is_being_captured(program_.gpu->driver(), enter_gpu())) continue;
      for (StretchGraphs& graphs : stretches) {
        perform_until(graphs.stretch().begin);
        perform_stretch(replayer, graphs);
      }
    }
    perform_until(program_.steps.size());
    make_outputs(outputs);
    for (const int buffer : program_.unreleased) release(frame_->buffers[buffer].owner);
  }

  void perform_until(std::size_t end) {
    while (steps_begun_ < end) perform(program_.steps[steps_begun_++]);
  }

  void perform(const ReadyStep& step) {
    std::visit([this](const auto& kind) { perform(kind); }, step);
  }

  void perform_stretch(Replayer& replayer, StretchGraphs& graphs) {
    const Stretch& stretch = graphs.stretch();
    // It comes first, so that it finds the place that it had last time.
    const ScratchMemory arena(host_, Device::Cuda, graphs.arena_bytes());
    for (const auto& [buffer, offset] : stretch.placed) frame_->buffers[buffer] = {nullptr, arena.data() + offset};
    for (const std::size_t index : stretch.before) {
      const ReadyStep& step = program_.steps[index];
      const auto* convolution = std::get_if<std::unique_ptr<const GpuConvolution>>(&step);
      convolution != nullptr ? allocate_result(**convolution) : perform(step);
    }
    steps_begun_ = stretch.end;
    replayer.launch(graphs, {frame_->gpu_steps, *frame_, host_, enter_gpu(), arena.data(), counts_});
    for (const int buffer : stretch.released) release(frame_->buffers[buffer].owner);
  }

  // Values that enter the plan.

  void separate_inputs() {
    const auto overlapping = frame_->overlaps.find(program_.inputs->entries(), frame_->readings);
    for (const std::size_t input : overlapping) frame_->readings[input].needs_copy = true;
    if (overlapping.empty() || std::exchange(frame_->has_warned, true)) return;
    warn(concat("input ", overlapping.front(),
                " may share memory with one that the graph writes, which it did not when "
                "the graph was traced. The graph reads its values from before the call."));
  }

  [[nodiscard]] bool guards_hold() const {
    const std::span<const Intake::Entry> entries = program_.inputs->entries();
    for (std::size_t index = 0; index < entries.size(); ++index) {
      const Reading& reading = frame_->readings[index];
      if (entries[index].demands.aligned && !reading.needs_copy && !is_aligned(reading.tensor.data)) return false;
    }
    return std::ranges::all_of(program_.size_guards,
                               [this](const SizeGuard& guard) { return guard.assumed.hold_for(size(guard.value)); });
  }

  [[nodiscard]] Facts observe() const {
    Facts facts = program_.inputs->facts(frame_->readings, frame_->sizes);
    facts.small_indices = std::ranges::none_of(program_.size_guards, [this](const SizeGuard& guard) {
      return guard.assumed.fits_32_bits && !Assumptions::of(size(guard.value)).fits_32_bits;
    });
    return facts;
  }

  // Moves values that have been read into their buffers.
  void admit(const Intake& intake, std::span<HostValue> values) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      const Intake::Entry& entry = intake.entries()[index];
      const Reading& reading = frame_->readings[index];
      if (entry.kind == Binding::Kind::Object) {
        frame_->buffers[entry.buffer] = {std::exchange(values[index], nullptr)};
      } else if (entry.kind == Binding::Kind::Tensor) {
        HeldBuffer& buffer = frame_->buffers[entry.buffer];
        buffer = {std::exchange(values[index], nullptr), reading.tensor.data};
        if (reading.needs_copy || (entry.demands.aligned && !is_aligned(buffer.data))) {
          replace_with_copy(buffer, reading.tensor, strides(entry.layout));
        }
      } else {
        release(values[index]);
      }
    }
  }

  void replace_with_copy(HeldBuffer& buffer, const TensorInfo& tensor, Dims new_strides) {
    // Along a stride of 0 there is room for one element, and the others are equal to it.
    std::vector<std::int64_t> stored(tensor.sizes.begin(), tensor.sizes.end());
    for (std::size_t dim = 0; dim < stored.size(); ++dim) {
      if (new_strides[dim] == 0) stored[dim] = std::min<std::int64_t>(stored[dim], 1);
    }
    HostValue copy = nullptr;
    if (std::ranges::equal(stored, tensor.sizes)) {
      copy = host_.copy(buffer.owner, new_strides);
    } else {
      HostValue part = temporary(host_.view(buffer.owner, stored, tensor.strides, 0));
      copy = host_.view(temporary(host_.copy(part, new_strides)), tensor.sizes, new_strides, 0);
    }
    host_.release(std::exchange(buffer.owner, copy));
    release_temporaries();
    TensorInfo copied;
    const bool is_readable = host_.read_tensor(copy, copied);
    FLYBACK_ASSERT(is_readable, "the host's copy of a tensor is a ", host_.type_name(copy));
    buffer.data = copied.data;
  }

  // Memory.

  void perform(const AllocateTensor& step) {
    const Allocation made = host_.allocate(step.dtype, step.device, sizes(step.layout), strides(step.layout));
    frame_->buffers[step.buffer] = {made.owner, made.data};
  }

  void perform(const AllocateBytes& step) {
    const Allocation made =
        size(step.elements) == 0 ? Allocation() : host_.allocate_bytes(step.device, size(step.bytes));
    frame_->buffers[step.buffer] = {made.owner, made.data};
  }

  void perform(const TakeFromPool& step) {
    const std::size_t pool = step.device == Device::Cuda ? 1 : 0;
    std::optional<ScratchMemory>& memory = pools_[pool];
    if (!memory) memory.emplace(host_, step.device, program_.pool_bytes[pool]);
    frame_->buffers[step.buffer] = {nullptr, memory->data() + step.offset};
  }

  void perform(const ReuseMemory& step) {
    HeldBuffer& from = frame_->buffers[step.from];
    frame_->buffers[step.buffer] = {std::exchange(from.owner, nullptr), from.data, !step.keeps_tensor};
  }

  void perform(const Release& step) { release(frame_->buffers[step.buffer].owner); }

  void release(HostValue& value) noexcept {
    if (value != nullptr) host_.release(std::exchange(value, nullptr));
  }

  HostValue temporary(HostValue value) {
    frame_->temporaries.push_back(value);
    return value;
  }

  void release_temporaries() noexcept {
    for (HostValue& value : frame_->temporaries) release(value);
    frame_->temporaries.clear();
  }

  // Kernels.

  void perform(const CpuLaunch& step) {
    const CpuWork work{size(step.work), size(step.grain), size(step.scratch_bytes)};
    if (work.items <= 0) return;
    if (step.is_long || work.is_parallel()) host_.expect_long_work();
    ++counts_.kernel_launches;
    const ProfiledSpan span(host_, step.name);
    launch_on_cpu(host_, step.entry, frame_->pack(step.arguments, host_), work);
  }

  void perform(const GpuLaunch& step) { issue(step); }

  template <class GpuStep>
  void issue(const GpuStep& step) {
    GpuQueue queue{host_, enter_gpu()};
    frame_->gpu_steps.issue(step, queue, counts_);
  }

  // Returns the stream.
  void* enter_gpu() {
    if (!stream_) {
      if (context_) {
        context_->renew();
      } else {
        context_.emplace(*program_.gpu);
      }
      stream_ = host_.stream();
    }
    if (program_.gpu_work_is_long) host_.expect_long_work();
    return *stream_;
  }

  // Libraries.

  template <class LargeStep>
  void perform(const std::unique_ptr<const LargeStep>& step) {
    perform(*step);
  }

  void perform(const CpuMatMul& step) {
    const auto& [out, a, b, bias] = step.tensors;
    if (is_empty(sizes(out.layout))) return;
    if (step.is_long) host_.expect_long_work();
    const ProfiledSpan span(host_, "flyback_matmul");
    host_.cpu_matmul(borrow(out), borrow(a), borrow(b), bias ? borrow(*bias) : nullptr);
    ++counts_.library_calls;
    release_temporaries();
  }

  void perform(const GpuMatMul& step) { issue(step); }

  void perform(const GpuConvolution& step) {
    allocate_result(step);
    issue(step);
  }

  void allocate_result(const GpuConvolution& step) {
    if (std::ranges::any_of(sizes(step.out.layout), [](std::int64_t length) { return length < 1; })) {
      throw InputError(concat("a convolution of [", join(sizes(step.input.layout)), "] with filters of [",
                              join(sizes(step.filters.layout)), "] has no result: the input is too small"));
    }
    std::visit([this](const auto& kind) { perform(kind); }, step.allocation);
  }

  // Values that leave the plan.

  void perform(const ReadyCall& step) {
    const std::span operands(frame_->operands.data(), step.operands.size());
    const std::span results(frame_->results.data(), step.results.entries().size());
    for (std::size_t index = 0; index < operands.size(); ++index) operands[index] = borrow(step.operands[index]);
    if (!std::holds_alternative<ReserveRandom>(step.call->routine)) {
      ++(step.is_fallback ? counts_.fallback_calls : counts_.library_calls);
    }
    host_.call(*step.call, operands, results);
    stream_.reset();  // the call may have changed the stream or the device
    release_temporaries();
    step.results.read(host_, results, frame_->readings, frame_->sizes);
    admit(step.results, results);
  }

  void make_outputs(std::span<HostValue> outputs) {
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      const ReadyOutput& output = program_.outputs[index];
      if (output.shared_base) {
        const LayoutSlots& layout = std::get<TensorSlots>(output.operand).layout;
        outputs[index] =
            host_.tracked_view(borrow(*output.shared_base), sizes(layout), strides(layout), size(layout.offset));
        continue;
      }
      HostValue value = output.same_as ? outputs[*output.same_as] : borrow(output.operand);
      if (value != nullptr) outputs[index] = host_.share(value);
      release_temporaries();
    }
  }

  // The value is good until the temporaries are released.
  HostValue borrow(const ReadyOperand& operand) {
    if (const auto* tensor = std::get_if<TensorSlots>(&operand)) return borrow(*tensor);
    if (const auto* slot = std::get_if<SizeSlot>(&operand)) return temporary(host_.make_integer(size(*slot)));
    if (const auto* object = std::get_if<ObjectRef>(&operand)) return frame_->buffers[object->buffer].owner;
    return nullptr;
  }

  HostValue borrow(const TensorSlots& tensor) {
    HeldBuffer& buffer = frame_->buffers[tensor.buffer];
    if (tensor.is_whole && !buffer.needs_view) return buffer.owner;
    HostValue view = host_.view(buffer.owner, sizes(tensor.layout), strides(tensor.layout), size(tensor.layout.offset));
    if (!tensor.is_whole) return temporary(view);
    host_.release(std::exchange(buffer.owner, view));
    buffer.needs_view = false;
    return view;
  }

  const Executor& executor_;
  const PreparedPlan& program_;
  Host& host_;
  std::size_t& steps_begun_;
  std::unique_ptr<Frame> frame_;
  RunCounts counts_;
  std::optional<ContextScope> context_;
  std::array<std::optional<ScratchMemory>, 2> pools_;
  std::optional<void*> stream_;  // set while the GPU's context is known to be current
};

Executor::Executor(std::shared_ptr<const Plan> plan, int cuda_device, ReplayMode replay)
    : program_(std::make_unique<const PreparedPlan>(std::move(plan), cuda_device)),
      replay_(std::make_unique<ReplayState>(*program_, replay)) {}

Executor::~Executor() = default;

const Plan& Executor::plan() const { return *program_->plan; }

std::string Executor::replay_failure() const { return replay_->failure(); }

bool Executor::run(Host& host, std::span<HostValue> inputs, std::span<HostValue> outputs, Facts* observed,
                   std::size_t* steps_begun) const {
  std::size_t unwanted = 0;
  if (steps_begun == nullptr) steps_begun = &unwanted;
  *steps_begun = 0;
  Run run(*this, host, *steps_begun);
  try {
    return run.execute(inputs, outputs, observed);
  } catch (...) {
    run.abandon(inputs, outputs);
    throw;
  }
}

void Executor::run_checked(Host& host, std::span<const KernelArgument> arguments, std::span<const std::int64_t> symbols,
                           std::span<HostValue> outputs) const {
  std::size_t steps_begun = 0;
  Run run(*this, host, steps_begun);
  try {
    run.execute_checked(arguments, symbols, outputs);
  } catch (...) {
    run.abandon({}, outputs);
    throw;
  }
}

std::unique_ptr<Executor::Frame> Executor::take_frame() const {
  const std::scoped_lock lock(mutex_);
  if (idle_frames_.empty()) {
    // Makes room for the frame's return, which must not throw.
    idle_frames_.reserve(idle_frames_.capacity() + 1);
    return std::make_unique<Frame>(*program_, *replay_);
  }
  std::unique_ptr<Frame> frame = std::move(idle_frames_.back());
  idle_frames_.pop_back();
  return frame;
}

void Executor::return_frame(std::unique_ptr<Frame> frame) const {
  const std::scoped_lock lock(mutex_);
  idle_frames_.push_back(std::move(frame));
}

}  // namespace flyback

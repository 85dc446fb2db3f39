#include "runtime/replay/stretches.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <variant>

#include "runtime/replay/arena.h"
#include "support/text.h"

namespace flyback {
namespace {

// Round figures for an H100. They only tell small work from large.
constexpr double kBytesPerMicrosecond = 2.5e6;
constexpr double kHalfProductsPerMicrosecond = 2e8;
constexpr double kFloatProductsPerMicrosecond = 2e7;
constexpr double kMostBytesPerThread = 4096;  // a kernel that gathers from a large table reads little of it
// Where the mean step takes longer, the host keeps well ahead of the GPU with plain launches.
constexpr double kLongStepMicroseconds = 20;

constexpr std::size_t kMostStretchSteps = 1024;
// A stretch may raise the peak by the larger of these.
constexpr std::int64_t kSpareBytes = 1 << 20;
constexpr std::int64_t kSparePercent = 3;

constexpr std::int64_t kAlignment = 256;
constexpr double kMostBlockBytes = 1e12;  // beyond any GPU, and safe to add up
constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

// Some memory, through all the buffers that it passes to.
struct Block {
  std::int64_t bytes = 0;
  std::size_t born = kNever;  // the steps of the span that allocate and release it
  std::size_t died = kNever;
  bool is_input = false;
};

struct StepFacts {
  int block = -1;  // that it allocates, reuses or releases
  bool is_work = false;
  double microseconds = 0;
  // The memory in use before it, counted from the span's start, if the caller keeps the inputs and if it does not.
  std::int64_t live_with_inputs = 0;
  std::int64_t live_without_inputs = 0;
};

class Cutter {
 public:
  Cutter(const Plan& plan, const Span& span, const SizeOf& size_of)
      : plan_(plan),
        span_(span),
        size_of_(size_of),
        steps_(span.end - span.begin + 1),
        blocks_of_(plan.buffers.size(), -1) {
    for (std::size_t index = span.begin; index < span.end; ++index) read_step(index);
    for (const Binding& input : plan.inputs) {
      if (input.buffer >= 0 && blocks_of_[input.buffer] >= 0) blocks_[blocks_of_[input.buffer]].is_input = true;
    }
    follow_memory();
  }

  [[nodiscard]] bool waits_on_launches(std::size_t begin, std::size_t end) const {
    double spare = 0;
    for (std::size_t index = begin; index < end; ++index) {
      if (at(index).is_work) spare += kLongStepMicroseconds - at(index).microseconds;
    }
    return spare >= 0;
  }

  // The inputs count towards the peak only if much would otherwise go unreplayed.
  [[nodiscard]] std::vector<Stretch> cut() const {
    if (has_impossible_size_ || !waits_on_launches(span_.begin, span_.end)) return {};
    std::vector<Stretch> stretches = cut_with(spare_over(peak_with_inputs_));
    std::size_t covered = 0;
    for (const Stretch& stretch : stretches) covered += stretch.work.size();
    return 4 * covered >= 3 * span_.gpu_steps ? std::move(stretches)
                                              : cut_with(spare_over(peak_with_inputs_ + input_bytes_));
  }

 private:
  static std::int64_t spare_over(std::int64_t peak) { return std::max(kSpareBytes, peak / 100 * kSparePercent); }

  [[nodiscard]] std::vector<Stretch> cut_with(std::int64_t spare) const {
    // What the span leaves behind earns no spare, since a backward pass has its peak at the end.
    const std::int64_t results = std::max<std::int64_t>(at(span_.end).live_with_inputs, 0);
    const std::int64_t limit_without_inputs =
        peak_without_inputs_ + spare_over(peak_without_inputs_ + input_bytes_ - results);
    std::vector<Stretch> stretches;
    for (std::size_t begin = span_.begin; begin < span_.end;) {
      const std::int64_t room = std::min(peak_with_inputs_ + spare - at(begin).live_with_inputs,
                                         limit_without_inputs - at(begin).live_without_inputs);
      std::optional<Stretch> stretch = longest_from(begin, room);
      begin = stretch ? stretch->end : begin + 1;
      while (!is_boundary(begin)) ++begin;
      if (stretch && waits_on_launches(stretch->begin, stretch->end)) stretches.push_back(std::move(*stretch));
    }
    return stretches;
  }

  StepFacts& at(std::size_t step) { return steps_[step - span_.begin]; }
  [[nodiscard]] const StepFacts& at(std::size_t step) const { return steps_[step - span_.begin]; }
  [[nodiscard]] double real(const Expr& size) const { return static_cast<double>(size_of_(size)); }

  [[nodiscard]] double elements(const Layout& layout) const {
    double count = 1;
    for (const Expr& size : layout.sizes) count *= real(size);
    return count;
  }

  [[nodiscard]] double bytes_spanned(int id) const {
    const auto& [dtype, device, layout] = plan_.buffers[id];
    if (device != Device::Cuda || dtype == DType::Other || elements(layout) == 0) return 0;
    double span = 1;
    for (std::size_t dim = 0; dim < layout.sizes.size(); ++dim) {
      span += (real(layout.sizes[dim]) - 1) * real(layout.strides[dim]);
    }
    return span * bytes_of(dtype);
  }

  int block_of(int buffer) {
    if (blocks_of_[buffer] < 0) {
      const double bytes = bytes_spanned(buffer);
      has_impossible_size_ |= bytes < 0 || bytes > kMostBlockBytes;
      const auto whole = static_cast<std::int64_t>(std::clamp(bytes, 0.0, kMostBlockBytes));
      blocks_of_[buffer] = static_cast<int>(blocks_.size());
      blocks_.push_back({(whole + kAlignment - 1) / kAlignment * kAlignment});
    }
    return blocks_of_[buffer];
  }

  void read_step(std::size_t index) {
    const Step& step = plan_.steps[index];
    StepFacts& facts = at(index);
    if (const int buffer = allocated_buffer(plan_, step); buffer >= 0) {
      facts.block = block_of(buffer);
      blocks_[facts.block].born = index;
    } else if (const auto* reuse = std::get_if<Reuse>(&step)) {
      facts.block = block_of(reuse->from);
      blocks_of_[reuse->buffer] = facts.block;
    } else if (const auto* release = std::get_if<Release>(&step)) {
      facts.block = block_of(release->buffer);
      blocks_[facts.block].died = index;
    }
    if (const auto* launch = std::get_if<Launch>(&step)) {
      estimate_launch(*launch, facts);
    } else if (is_gpu_step(plan_, step)) {
      estimate_library_call(step, facts);
    }
  }

  void estimate_launch(const Launch& launch, StepFacts& facts) const {
    const auto grid = {real(launch.work), real(launch.grid_y), real(launch.grid_z)};
    facts.is_work = std::min(grid) > 0;
    double most_bytes = kMostBytesPerThread * plan_.kernels[launch.kernel].block_threads;
    for (const double side : grid) most_bytes *= side;
    if (!launch.maps.empty()) most_bytes = std::numeric_limits<double>::infinity();  // few threads move all of it
    double bytes = 0;
    for (const LaunchArgument& argument : launch.arguments) {
      if (argument.buffer >= 0) bytes += std::min(bytes_spanned(argument.buffer), most_bytes);
    }
    facts.microseconds = bytes / kBytesPerMicrosecond;
  }

  void estimate_library_call(const Step& step, StepFacts& facts) {
    const std::vector<TensorRef> tensors = library_tensors(plan_, step);
    const DType dtype = plan_.buffers[tensors[0].buffer].dtype;
    const double results = elements(tensors[0].layout);
    const auto* matmul = std::get_if<MatMul>(&step);
    double products = 0;
    bool has_tensor_cores = is_half(dtype);
    if (matmul != nullptr) {
      products = results * real(matmul->a.layout.sizes.back());
      has_tensor_cores |= matmul->allow_tf32;
    } else {
      const auto& settings = std::get<Convolution>(std::get<HostCall>(step).routine);
      const Layout& filters = tensors[2].layout;
      products = (settings.transposed ? elements(tensors[1].layout) : results) * elements(filters) /
                 std::max(real(filters.sizes.at(0)), 1.0);
      has_tensor_cores |= settings.allow_tf32;
      has_impossible_size_ |= std::ranges::any_of(tensors[0].layout.sizes, [&](const Expr& n) { return real(n) < 1; });
    }
    double bytes = 0;
    for (const TensorRef& tensor : tensors) bytes += elements(tensor.layout) * bytes_of(dtype);
    facts.is_work = results != 0;
    facts.microseconds =
        std::max(bytes / kBytesPerMicrosecond,
                 products / (has_tensor_cores ? kHalfProductsPerMicrosecond : kFloatProductsPerMicrosecond));
  }

  // Only the caller knows whether an input is a weight, which stays, or an activation that its release frees. So the
  // peak is bounded for both cases.
  void follow_memory() {
    for (std::size_t index = span_.begin; index < span_.end; ++index) {
      StepFacts& next = at(index + 1);
      next.live_with_inputs = at(index).live_with_inputs;
      if (at(index).block >= 0) {
        const Block& block = blocks_[at(index).block];
        if (block.born == index) next.live_with_inputs += block.bytes;
        if (block.died == index && block.is_input) input_bytes_ += block.bytes;
        if (block.died == index && !block.is_input) next.live_with_inputs -= block.bytes;
      }
      next.live_without_inputs = next.live_with_inputs - input_bytes_;
      peak_with_inputs_ = std::max(peak_with_inputs_, next.live_with_inputs);
      peak_without_inputs_ = std::max(peak_without_inputs_, next.live_without_inputs);
    }
  }

  // Whether a stretch may begin or end before this step: after some work and the releases that follow it.
  [[nodiscard]] bool is_boundary(std::size_t step) const {
    if (step == span_.end) return true;
    const auto releases = [&](std::size_t index) { return std::holds_alternative<Release>(plan_.steps[index]); };
    return !releases(step) && (at(step - 1).is_work || releases(step - 1));
  }

  // What a stretch holds can fall as it grows, since a buffer that dies within it moves into the arena.
  [[nodiscard]] std::optional<Stretch> longest_from(std::size_t begin, std::int64_t room) const {
    std::vector<std::pair<std::size_t, std::int64_t>> ends;  // each with the room that it leaves for the arena
    std::vector<std::int64_t> in_arena;                      // at each step
    std::int64_t least_arena = 0;
    std::int64_t outliving = 0;
    std::size_t work = 0;
    for (std::size_t index = begin; index < span_.end && least_arena <= room && work <= kMostStretchSteps; ++index) {
      in_arena.push_back(0);
      if (at(index).is_work) ++work;
      if (at(index).block >= 0) {
        const Block& block = blocks_[at(index).block];
        if (block.born == index) outliving += block.bytes;
        if (block.died == index && lies_within(block, begin, index + 1)) {
          outliving -= block.bytes;
          for (std::size_t step = block.born; step <= index; ++step) {
            least_arena = std::max(least_arena, in_arena[step - begin] += block.bytes);
          }
        }
      }
      if (work >= kFewestReplayedSteps && least_arena + outliving <= room && is_boundary(index + 1)) {
        ends.emplace_back(index + 1, room - outliving);
      }
    }
    // Gaps can make an arena larger than the most that is in use at once.
    for (std::size_t count = ends.size(); count > 0; count = count * 7 / 8) {
      const auto [end, arena_room] = ends[count - 1];
      Stretch stretch = make_stretch(begin, end);
      if (stretch.arena_bytes <= arena_room) return stretch;
    }
    return std::nullopt;
  }

  static bool lies_within(const Block& block, std::size_t begin, std::size_t end) {
    return block.born != kNever && block.born >= begin && block.died < end;
  }

  [[nodiscard]] Stretch make_stretch(std::size_t begin, std::size_t end) const {
    Stretch stretch;
    stretch.begin = begin;
    stretch.end = end;
    std::vector<ArenaBlock> arena;
    std::vector<std::size_t> places(blocks_.size());  // in `arena`
    for (std::size_t index = begin; index < end; ++index) {
      const Step& step = plan_.steps[index];
      const int id = at(index).block;
      const auto* reuse = std::get_if<Reuse>(&step);
      const auto* release = std::get_if<Release>(&step);
      if (at(index).is_work) stretch.work.push_back(index);
      if (id < 0) {
        if (std::holds_alternative<HostCall>(step)) stretch.before.push_back(index);
      } else if (const Block& block = blocks_[id]; !lies_within(block, begin, end)) {
        release != nullptr ? stretch.released.push_back(release->buffer) : stretch.before.push_back(index);
      } else if (release == nullptr) {
        if (reuse == nullptr) {
          places[id] = arena.size();
          arena.push_back({block.bytes, block.born, block.died});
        }
        stretch.placed.push_back({reuse != nullptr ? reuse->buffer : allocated_buffer(plan_, step), 0});
      }
    }
    stretch.arena_bytes = pack_arena(arena);
    for (auto& [buffer, offset] : stretch.placed) offset = arena[places[blocks_of_[buffer]]].offset;
    return stretch;
  }

  const Plan& plan_;
  const Span& span_;
  const SizeOf& size_of_;
  std::vector<StepFacts> steps_;  // and one for the end
  std::vector<Block> blocks_;
  std::vector<int> blocks_of_;  // by buffer
  std::int64_t peak_with_inputs_ = 0;
  std::int64_t peak_without_inputs_ = 0;
  std::int64_t input_bytes_ = 0;      // of those that the span releases
  bool has_impossible_size_ = false;  // plain steps report it
};

}  // namespace

std::vector<Stretch> find_stretches(const Plan& plan, const Span& span, const SizeOf& size_of) {
  return Cutter(plan, span, size_of).cut();
}

std::vector<std::string> describe_stretches(const Plan& plan) {
  const auto gpu_steps_before = [&](std::size_t end) {
    return std::count_if(plan.steps.begin(), plan.steps.begin() + static_cast<std::ptrdiff_t>(end),
                         [&](const Step& step) { return is_gpu_step(plan, step); });
  };
  const auto total = gpu_steps_before(plan.steps.size());
  if (total == 0) return {};
  const SizeOf hint = [](const Expr& size) { return size.hint(); };
  std::vector<std::string> lines;
  std::string refusal = concat("it has fewer than ", kFewestReplayedSteps, " GPU steps in a row");
  for (const Span& span : find_spans(plan)) {
    const Cutter cutter(plan, span, hint);
    refusal = cutter.waits_on_launches(span.begin, span.end)
                  ? "holding several steps' memory at once would raise the peak"
                  : "its steps are large, so the GPU does not wait for launches";
    for (const Stretch& stretch : cutter.cut()) {
      lines.push_back(concat("GPU steps ", gpu_steps_before(stretch.begin) + 1, " to ", gpu_steps_before(stretch.end),
                             " of ", total, ", with an arena of ", stretch.arena_bytes, " bytes"));
    }
  }
  if (lines.empty()) lines.push_back("none: " + refusal);
  return lines;
}

}  // namespace flyback

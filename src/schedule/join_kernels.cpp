#include "schedule/join_kernels.h"

#include <algorithm>
#include <deque>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "schedule/program.h"

namespace flyback {
namespace {

// Larger kernels build slowly and spill registers.
constexpr std::size_t kMostInstructions = 320;
constexpr std::size_t kMostAccesses = 48;
constexpr std::size_t kMostAxes = 24;

// What is still to be matched of one axis.
struct Run {
  int axis;
  Expr extent;
  Expr stride;    // in the shared buffer
  Expr step = 1;  // in the axis
};
using Runs = std::deque<Run>;  // innermost first

struct Side {
  const Kernel& kernel;
  Runs accessed;
  Runs others;
  std::vector<Expr> at;  // its axes, in the joint ones
};

// Nothing unless the index is a sum of axes times strides.
std::optional<Side> side_of(const Kernel& kernel, const Expr& index) {
  Side side{kernel, {}, {}, std::vector<Expr>(kernel.axes.size())};
  for (int axis = static_cast<int>(kernel.axes.size()); axis-- > 0;) {
    const auto stride = stride_along(index, axis);
    if (!stride) return std::nullopt;
    (*stride == 0 ? side.others : side.accessed).push_back({axis, kernel.axes[axis].extent, *stride});
  }
  std::ranges::stable_sort(side.accessed, {}, [](const Run& run) { return std::abs(run.stride.hint()); });
  return side;
}

// Axes that both kernels' axes are made of.
class JointAxes {
 public:
  JointAxes(Side first, Side second) : first_(std::move(first)), second_(std::move(second)) {}

  bool line_up() {
    if (!pair_off(first_.accessed, second_.accessed) || !first_.accessed.empty() || !second_.accessed.empty())
      return false;
    if (first_.others.empty() == second_.others.empty()) {
      if (!pair_off(first_.others, second_.others) || !first_.others.empty() || !second_.others.empty()) return false;
    } else if (!add_reduced_axes(first_.others.empty() ? second_ : first_)) {
      return false;
    }
    // Axes were found innermost first, and a kernel lists them outermost first.
    std::ranges::reverse(axes_);
    for (const Part& part : parts_) {
      const int id = static_cast<int>(axes_.size()) - 1 - part.joint;
      *part.coordinate += Expr::axis(id, axes_[id].extent) * part.step;
    }
    return axes_.size() <= kMostAxes;
  }

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  [[nodiscard]] Expr::Substitution first() const { return replace_axes(first_.at); }
  [[nodiscard]] Expr::Substitution second() const { return replace_axes(second_.at); }

 private:
  struct Part {
    Expr* coordinate;
    int joint;
    Expr step;
  };

  void take(Side& side, Runs& runs, const Expr& extent) {
    Run& run = runs.front();
    parts_.push_back({&side.at[run.axis], static_cast<int>(axes_.size()) - 1, run.step});
    run = {run.axis, exact_div(run.extent, extent).value(), run.stride * extent, run.step * extent};
    if (run.extent == 1) runs.pop_front();
  }

  bool pair_off(Runs& a, Runs& b) {
    const bool both_reduce = first_.kernel.has_reduced_axes() && second_.kernel.has_reduced_axes();
    while (!a.empty() && !b.empty()) {
      const Run& x = a.front();
      const Run& y = b.front();
      const bool x_reduced = first_.kernel.axes[x.axis].reduced;
      const bool y_reduced = second_.kernel.axes[y.axis].reduced;
      const Expr extent = is_multiple(x.extent, y.extent) ? y.extent : x.extent;
      if (x.stride != y.stride || !is_multiple(y.extent, extent) || (both_reduce && x_reduced != y_reduced))
        return false;
      axes_.push_back({extent, x_reduced || y_reduced});
      take(first_, a, extent);
      take(second_, b, extent);
    }
    return true;
  }

  // The other kernel runs once for each result of this one's reductions.
  bool add_reduced_axes(Side& side) {
    if (std::ranges::any_of(axes_, &Axis::reduced)) return false;
    while (!side.others.empty()) {
      const Axis axis = side.kernel.axes[side.others.front().axis];
      if (!axis.reduced) return false;
      axes_.push_back(axis);
      take(side, side.others, axis.extent);
    }
    return true;
  }

  Side first_;
  Side second_;
  std::vector<Axis> axes_;
  std::vector<Part> parts_;
};

bool stands_alone(const Kernel& kernel) {
  return kernel.has_scan() ||
         std::ranges::any_of(kernel.writes, [](const Write& w) { return w.accumulates || inputs_of(w).size() > 1; });
}

// The bytes that a kernel would access neither along its lanes nor by tiles.
double scattered_bytes(Kernel kernel) {
  arrange_axes(kernel);
  const AccessPattern pattern = access_pattern(kernel);
  double bytes = 0;
  for (const Access& access : accesses_of(kernel)) {
    const auto step = [&](int axis) {
      return axis < 0 ? 0 : std::abs(stride_along(access.index, axis).value_or(1).hint());
    };
    if (step(pattern.vector_axis) > 1 && step(pattern.transposed_axis) != 1) bytes += access.bytes;
  }
  return bytes;
}

bool scatters_more(const Kernel& joint, const Kernel& first, const Kernel& second) {
  constexpr double kWorthALaunch = 256 * 1024;
  if (!joint.has_reduced_axes()) return false;
  const double bytes = scattered_bytes(joint);
  return bytes > kWorthALaunch && bytes > kWorthALaunch + scattered_bytes(first) + scattered_bytes(second);
}

std::variant<Kernel, Refusal> join_over(const JointAxes& axes, const Kernel& first, const Kernel& second) {
  KernelBuilder builder(first.device, axes.axes());
  builder.append(first, axes.first());
  const std::vector<Write> handed_over = builder.kernel().writes;
  bool reads_elsewhere = false;
  builder.append(second, axes.second(), [&](Instr& instr) -> std::optional<int> {
    const auto write = std::ranges::find(handed_over, instr.buffer, &Write::buffer);
    if (instr.kind != InstrKind::Load || write == handed_over.end()) return std::nullopt;
    reads_elsewhere |= write->index != instr.index;
    // Rounded, so that this kernel and any that read the buffer agree on the value.
    return builder.round(write->value, write->storage);
  });
  if (reads_elsewhere) return Refusal{"it reads elements that other threads of that kernel write"};
  Kernel joint = std::move(builder).finish();
  if (!updates_in_place_safely(joint)) return Refusal{"one would overwrite what the other has yet to read"};
  if (scatters_more(joint, first, second)) return Refusal{"the two walk memory in different orders"};
  return joint;
}

}  // namespace

std::variant<Kernel, Refusal> join_kernels(const Kernel& first, const Kernel& second) {
  if (first.device != second.device) return Refusal{"they run on different devices"};
  if (stands_alone(first) || stands_alone(second)) return Refusal{"a scan or scatter keeps a kernel to itself"};
  const std::vector<Access> firsts = accesses_of(first);
  const std::vector<Access> seconds = accesses_of(second);
  if (first.body.size() + second.body.size() > kMostInstructions || firsts.size() + seconds.size() > kMostAccesses) {
    return Refusal{"the kernel would be too large"};
  }

  std::vector<std::pair<const Access*, const Access*>> shared;
  for (const Access& a : firsts) {
    for (const Access& b : seconds) {
      if (a.buffer != b.buffer) continue;
      if (a.is_write && b.is_write) return Refusal{"both write one buffer"};
      shared.emplace_back(&a, &b);
    }
  }
  // The widest access pins down the most axes, and one that hands a value over has to match in any case.
  std::ranges::stable_sort(shared, std::greater(), [](const auto& pair) {
    return std::pair(pair.first->is_write || pair.second->is_write, std::min(pair.first->bytes, pair.second->bytes));
  });
  constexpr std::size_t kMostTries = 4;
  shared.resize(std::min(shared.size(), kMostTries));

  std::optional<Refusal> refusal;
  for (const auto& [a, b] : shared) {
    auto first_side = side_of(first, a->index);
    auto second_side = side_of(second, b->index);
    if (!first_side || !second_side) continue;
    JointAxes axes(std::move(*first_side), std::move(*second_side));
    if (!axes.line_up()) continue;
    auto joint = join_over(axes, first, second);
    if (std::holds_alternative<Kernel>(joint)) return joint;
    if (!refusal) refusal = std::get<Refusal>(joint);
  }
  return refusal.value_or(Refusal{"their loops do not line up"});
}

}  // namespace flyback

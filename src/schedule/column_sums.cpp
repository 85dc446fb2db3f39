#include "schedule/column_sums.h"

#include <algorithm>
#include <utility>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "schedule/cuda_schedule.h"
#include "schedule/join_kernels.h"
#include "schedule/split_reductions.h"
#include "schedule/vector_access.h"

namespace flyback {
namespace {

constexpr std::int64_t kFewestColumns = 64;
constexpr std::int64_t kMostColumns = 8192;
// Each takes a register for every element that a thread holds.
constexpr std::ptrdiff_t kMostSums = 4;
constexpr int kFurthestHost = 16;  // tasks

// How many partial sums each column gets; 0 if the rows are so few that the cache serves a second pass.
int pieces_for(Device device, const Expr& rows, std::int64_t columns, const Target& target) {
  if (device == Device::Cuda) {
    const int pieces = target.multiprocessors * row_sweep_for(columns).resident_blocks;
    return rows.hint() >= 2 * std::int64_t{pieces} ? pieces : 0;
  }
  // These are the CPU's work items, and must be equal.
  for (int pieces = 64; pieces >= 16; --pieces) {
    if (rows.hint() >= 4 * std::int64_t{pieces} && is_multiple(rows, pieces)) return pieces;
  }
  return 0;
}

// With its axes arranged.
std::optional<Kernel> as_reduction(const Task& task, bool by_columns) {
  if (task.kernel() == nullptr || !task.kernel()->has_reduced_axes() || task.kernel()->has_scan()) return std::nullopt;
  Kernel kernel = *task.kernel();
  arrange_axes(kernel);
  if (kernel.axes[access_pattern(kernel).vector_axis].reduced == by_columns) return std::nullopt;
  return kernel;
}

// Of a kernel whose axes are its columns and then its rows.
bool is_foldable_sum(const Kernel& kernel, const Target& target) {
  const Instr& last = kernel.body.back();
  const Expr columns = kernel.points(false);
  return last.kind == InstrKind::Reduce && last.reduction == Reduction::Sum && last.type == DType::Float32 &&
         kernel.axes[1].reduced && columns.is_constant() && is_multiple(columns, kMostLanes) &&
         columns.constant() >= kFewestColumns && columns.constant() <= kMostColumns &&
         pieces_for(kernel.device, kernel.points(true), columns.constant(), target) > 0;
}

// Over the same points, none of them reduced.
Kernel adding_to_pieces(Kernel sum, int partial_sums, int pieces) {
  Write& write = sum.writes[0];
  write = {partial_sums, DType::Float32, sum.axis(0), sum.body.back().operands[0]};
  write.pieces = pieces;
  sum.body.pop_back();
  for (Axis& axis : sum.axes) axis.reduced = false;
  return sum;
}

Kernel adding_up_pieces(const Kernel& sum, int partial_sums, int pieces) {
  KernelBuilder builder(sum.device, {sum.axes[0], {pieces, true}});
  const Expr place = builder.kernel().axis(1) * sum.axes[0].extent + sum.axis(0);
  Write write = sum.writes[0];
  write.value = builder.reduce(Reduction::Sum, builder.load(partial_sums, DType::Float32, place));
  builder.write(std::move(write));
  return std::move(builder).finish();
}

bool sums_every_column_of_its_rows(const Kernel& joint, const Kernel& sum) {
  const int last = static_cast<int>(joint.axes.size()) - 1;
  const auto is_by_column = [&](const Write& write) { return write.pieces == 0 || write.index == joint.axis(last); };
  const std::ptrdiff_t sums = std::ranges::count_if(joint.writes, &Write::pieces);
  return last > 0 && joint.axes[last].reduced && !joint.axes[last - 1].reduced &&
         joint.points(true) == sum.points(false) && joint.points(false) == sum.points(true) &&
         std::ranges::all_of(joint.writes, is_by_column) &&
         sums * row_sweep_for(sum.points(false).constant()).unroll <= kMostSums;
}

class Folder {
 public:
  Folder(Program& program, const Target& target) : program_(program), tasks_(program.tasks), target_(target) {}

  void run() {
    for (int t = 0; t < std::ssize(tasks_); ++t) {
      if (!tasks_[t].stays_apart || keeps_partial_sums(*tasks_[t].kernel())) continue;
      tasks_[t].stays_apart = false;
      if (fold(t)) {
        --t;  // another task may now stand here
      } else if (std::optional<Task> first = split_off_first_stage(program_, tasks_[t], target_)) {
        tasks_.insert(tasks_.begin() + t, *std::move(first));
      }
    }
    for (int t = 0; t < std::ssize(tasks_); ++t) {
      const Kernel* kernel = tasks_[t].kernel();
      if (kernel != nullptr && kernel->device == Device::Cpu && keeps_partial_sums(*kernel)) accumulate_in_memory(t);
    }
  }

 private:
  bool fold(int task) {
    Kernel sum = *tasks_[task].kernel();
    arrange_axes(sum);
    const int pieces = pieces_for(sum.device, sum.points(true), sum.points(false).constant(), target_);
    const int partial_sums = static_cast<int>(program_.buffers.size());
    const Kernel adding = adding_to_pieces(sum, partial_sums, pieces);
    for (int distance = 1; distance <= kFurthestHost; ++distance) {
      for (const int host : {task - distance, task + distance}) {
        if (host < 0 || host >= std::ssize(tasks_) || !as_reduction(tasks_[host], false)) continue;
        const Kernel& rows = *tasks_[host].kernel();
        auto joined = host < task ? join_kernels(rows, adding) : join_kernels(adding, rows);
        Kernel* joint = std::get_if<Kernel>(&joined);
        if (joint == nullptr) continue;
        arrange_axes(*joint);
        const int place = sums_every_column_of_its_rows(*joint, sum) ? bring_together(task, host) : -1;
        if (place < 0) continue;
        const auto pair = tasks_.begin() + place;
        ProgramBuffer& buffer = program_.buffers.emplace_back();
        static_cast<Buffer&>(buffer) = {DType::Float32, sum.device, {{sum.points(false) * pieces}, {1}, 0}};
        pair[0].work = std::move(*joint);
        pair[0].stays_apart = true;
        pair[0].origins.insert(pair[0].origins.end(), pair[1].origins.begin(), pair[1].origins.end());
        sort_distinct(pair[0].origins);
        pair[1].work = adding_up_pieces(sum, partial_sums, pieces);
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool can_pass_all(Task& moved, int begin, int end) {
    return std::all_of(tasks_.begin() + begin, tasks_.begin() + end,
                       [&](Task& other) { return !is_fallback(other) && are_independent(program_, moved, other); });
  }

  // Moves one of the two, so that the sum comes straight after the host. Returns the host's place, or -1.
  int bring_together(int sum, int host) {
    const auto at = [&](int place) { return tasks_.begin() + place; };
    if (host < sum && can_pass_all(*at(sum), host + 1, sum)) {
      std::rotate(at(host + 1), at(sum), at(sum + 1));
      return host;
    }
    if (host < sum && can_pass_all(*at(host), host + 1, sum)) {
      std::rotate(at(host), at(host + 1), at(sum));
      return sum - 1;
    }
    if (host > sum && can_pass_all(*at(sum), sum + 1, host + 1)) {
      std::rotate(at(sum), at(sum + 1), at(host + 1));
      return host - 1;
    }
    if (host > sum && can_pass_all(*at(host), sum, host)) {
      std::rotate(at(sum), at(host), at(host + 1));
      return sum;
    }
    return -1;
  }

  // The CPU's threads each take whole pieces, and add to their sums where those lie.
  void accumulate_in_memory(int& task) {
    Kernel kernel = *tasks_[task].kernel();
    kernel = flatten_axes(kernel, 0, static_cast<int>(kernel.axes.size()) - 1);
    const int pieces = std::ranges::max(kernel.writes, {}, &Write::pieces).pieces;
    const Expr steps = exact_div(kernel.axes[0].extent, pieces).value();
    const Expr columns = kernel.axes[1].extent;
    const Expr piece = Expr::axis(0, pieces);
    kernel = reindex(kernel, {{pieces, false}, {steps, false}, {columns, true}},
                     {piece * steps + Expr::axis(1, steps), Expr::axis(2, columns)});
    KernelBuilder zeros(Device::Cpu, {{columns * pieces, false}});
    for (Write& write : kernel.writes) {
      if (std::exchange(write.pieces, 0) == 0) continue;
      write.accumulates = true;
      write.index += piece * columns;
      zeros.write({write.buffer, DType::Float32, zeros.kernel().axis(0), zeros.constant(0.0, DType::Float32)});
    }
    tasks_[task].work = std::move(kernel);
    tasks_.insert(tasks_.begin() + task, {std::move(zeros).finish(), {}, std::nullopt, {}});
    ++task;
  }

  Program& program_;
  std::vector<Task>& tasks_;
  const Target& target_;
};

}  // namespace

bool set_column_sums_apart(Program& program, const Target& target) {
  std::vector<std::pair<Expr, Expr>> row_shapes;
  for (const Task& task : program.tasks) {
    const std::optional<Kernel> rows = as_reduction(task, false);
    if (!rows) continue;
    const std::pair shape(rows->points(false), rows->points(true));
    if (std::ranges::count(row_shapes, shape) == 0) row_shapes.push_back(shape);
  }
  for (Task& task : program.tasks) {
    const std::optional<Kernel> sum = as_reduction(task, true);
    task.stays_apart = sum && is_foldable_sum(*sum, target) &&
                       std::ranges::count(row_shapes, std::pair(sum->points(true), sum->points(false))) > 0;
  }
  return std::ranges::any_of(program.tasks, &Task::stays_apart);
}

void fold_column_sums(Program& program, const Target& target) { Folder(program, target).run(); }

}  // namespace flyback

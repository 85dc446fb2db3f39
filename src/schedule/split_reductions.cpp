#include "schedule/split_reductions.h"

#include <algorithm>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "schedule/cuda_schedule.h"
#include "schedule/vector_access.h"

namespace flyback {
namespace {

// A piece along the lanes is a multiple of this, so that each starts at a whole vector.
constexpr std::int64_t kPieceAlignment = 64;

std::int64_t pieces_on_gpu(std::int64_t results, std::int64_t length, bool by_columns, const Target& target) {
  const std::int64_t resident_blocks = 8 * std::int64_t{target.multiprocessors};  // of 256 threads
  if (by_columns) {
    if (length < 512 || results * length < (1 << 18)) return 1;
    const std::int64_t blocks = (results + 255) / 256;
    return blocks * 4 > resident_blocks ? 1 : std::min(resident_blocks / blocks, length / 64);
  }
  if (length <= 65536 || results * 2 > target.multiprocessors) return 1;
  // A cluster for each row does in one kernel what takes two here, if that fills the card or the rows are short anyway.
  const int cluster = largest_cluster(target);
  if (length <= kMostThreads * kResidentElements * cluster || results * cluster >= 2 * target.multiprocessors) return 1;
  // Half as many fit at once whatever their registers, so that no second wave trails the first.
  return std::min(resident_blocks / 2 / results, length / 4096);
}

std::int64_t pieces_on_cpu(std::int64_t results, std::int64_t length, bool by_columns) {
  constexpr std::int64_t kItems = 64;  // enough for most machines' threads
  if (by_columns) {
    if (length < 512 || results * length < (1 << 20)) return 1;
    return std::min({kItems * 1024 / std::max<std::int64_t>(results, 1024), length / 256, kItems});
  }
  return length < (1 << 17) || results >= 16 ? 1 : std::min(kItems / results, length >> 15);
}

struct Pieces {
  std::int64_t count;
  Expr length;
  bool take_turns = false;  // a piece has every count-th row, not a run of them
};

// Prefers a count a little lower that leaves no ragged end.
Pieces cut(const Expr& length, std::int64_t most, std::int64_t alignment) {
  for (std::int64_t count = most; count > std::max<std::int64_t>(most * 2 / 3, 1); --count) {
    if (const auto vectors = exact_div(length, count * alignment)) return {count, *vectors * alignment};
  }
  const Expr piece = ceil_div(length, most * alignment) * alignment;
  return {length.is_constant() ? ceil_div(length, piece).constant() : most, piece};
}

class Splitter {
 public:
  // The kernel's last instruction is its one Reduce, and its last axis is its one reduced axis.
  Splitter(Program& program, Kernel kernel, Pieces pieces, bool by_columns)
      : program_(program), kernel_(std::move(kernel)), pieces_(std::move(pieces)), by_columns_(by_columns) {
    reduce_ = kernel_.body.back();
    type_ = kernel_.body[reduce_.operands[0]].type;
    on_values_ = !gives_position(reduce_.reduction)       ? reduce_.reduction
                 : reduce_.reduction == Reduction::ArgMax ? Reduction::Max
                                                          : Reduction::Min;
    values_ = add_buffer(type_);
    if (gives_position(reduce_.reduction)) positions_ = add_buffer(DType::Int64);
  }

  [[nodiscard]] Kernel reduce_pieces() const {
    std::vector<Axis> axes = kernel_.axes;
    axes.back() = {pieces_.count, false};
    axes.push_back({pieces_.length, true});
    KernelBuilder builder(kernel_.device, axes);
    const Expr piece = builder.kernel().axis(last_axis());
    const Expr step = builder.kernel().axis(last_axis() + 1);
    const Expr position = pieces_.take_turns ? step * pieces_.count + piece : piece * pieces_.length + step;
    Expr inside = kernel_.axes.back().extent - 1 - position;
    // The same test, in a form that lets the pieces' axis merge with the columns'.
    if (pieces_.take_turns) inside = (inside + 1) * kernel_.axes[0].extent - 1 - kernel_.axis(0);
    const bool is_ragged = pieces_.length * pieces_.count != kernel_.axes.back().extent;

    std::vector<Expr> at;
    for (int axis = 0; axis < last_axis(); ++axis) at.push_back(kernel_.axis(axis));
    at.push_back(position);
    Kernel body = kernel_;
    body.writes.clear();
    builder.append(body, replace_axes(at), [&](Instr& instr) -> std::optional<int> {
      const bool can_fail =
          instr.kind == InstrKind::Load || instr.kind == InstrKind::CheckIndex || instr.kind == InstrKind::CheckDivisor;
      if (is_ragged && can_fail && (instr.kind != InstrKind::Load || moves_with_pieces(instr)))
        instr.guard.push_back(inside);
      if (instr.kind != InstrKind::Reduce) return std::nullopt;
      int value = instr.operands[0];
      if (is_ragged) {
        value = builder.apply(Op::Where,
                              {builder.test(inside), value, builder.constant(identity(on_values_, type_), type_)});
      }
      builder.write({values_, type_, place(piece), builder.reduce(on_values_, value)});
      if (positions_ >= 0) {
        builder.write({positions_, DType::Int64, place(piece), builder.reduce(instr.reduction, value, instr.index)});
      }
      return value;
    });
    Kernel kernel = std::move(builder).finish();
    split_divided_axes(kernel);
    return kernel;
  }

  [[nodiscard]] Kernel reduce_results() const {
    std::vector<Axis> axes = kernel_.axes;
    axes.back().extent = pieces_.count;
    KernelBuilder builder(kernel_.device, axes);
    const Expr piece = builder.kernel().axis(last_axis());
    Write write = kernel_.writes[0];
    write.value = builder.reduce(reduce_.reduction, builder.load(values_, type_, place(piece)), piece);
    if (positions_ >= 0) {
      // Positions rise from piece to piece, so the first best piece holds the first best position.
      const Expr best = Expr::loaded(builder.check_index(write.value, pieces_.count, false), pieces_.count);
      write.value = builder.load(positions_, DType::Int64, place(best));
    }
    builder.write(std::move(write));
    return std::move(builder).finish();
  }

 private:
  [[nodiscard]] int last_axis() const { return static_cast<int>(kernel_.axes.size()) - 1; }

  [[nodiscard]] bool moves_with_pieces(const Instr& load) const {
    return !load.guard.empty() || !inputs_of(load).empty() || load.index.mentions(AtomKind::Axis, last_axis()) ||
           load.index.mentions(AtomKind::Axis, last_axis() + 1);
  }

  // The pieces' results lie as the operand did, so that both kernels run the same way.
  [[nodiscard]] Expr place(const Expr& piece) const {
    Expr result;
    for (int axis = 0; axis < last_axis(); ++axis) result = result * kernel_.axes[axis].extent + kernel_.axis(axis);
    return by_columns_ ? piece * kernel_.points(false) + result : result * pieces_.count + piece;
  }

  int add_buffer(DType dtype) {
    ProgramBuffer& buffer = program_.buffers.emplace_back();
    buffer.dtype = dtype;
    buffer.device = kernel_.device;
    buffer.layout = {{kernel_.points(false) * pieces_.count}, {1}, 0};
    return static_cast<int>(program_.buffers.size()) - 1;
  }

  Program& program_;
  Kernel kernel_;
  Pieces pieces_;
  bool by_columns_;
  Instr reduce_;
  DType type_;
  Reduction on_values_;
  int values_;
  int positions_ = -1;
};

// With all its reduced axes as one, if it is worth splitting.
std::optional<Splitter> plan_split(Program& program, const Kernel& original, const Target& target) {
  constexpr std::int64_t kShortestSplit = 512;
  if (original.body.back().kind != InstrKind::Reduce || original.points(true).hint() < kShortestSplit)
    return std::nullopt;
  Kernel kernel = original;
  arrange_axes(kernel);
  const bool by_columns = !kernel.axes[access_pattern(kernel).vector_axis].reduced;
  const std::int64_t results = std::max<std::int64_t>(kernel.points(false).hint(), 1);
  const Expr length = kernel.points(true);
  const std::int64_t most = kernel.device == Device::Cuda ? pieces_on_gpu(results, length.hint(), by_columns, target)
                                                          : pieces_on_cpu(results, length.hint(), by_columns);
  if (most < 2) return std::nullopt;

  const int plain = static_cast<int>(std::ranges::count(kernel.axes, false, &Axis::reduced));
  const int reduced = static_cast<int>(kernel.axes.size()) - plain;
  if (gives_position(kernel.body.back().reduction)) {
    const Kernel flat = flatten_axes(kernel, plain, reduced);
    if (flat.body.back().index != flat.axis(plain)) return std::nullopt;
  }
  // Whole steps of the outer axis keep the inner ones free of divisions.
  const bool by_outer_steps = reduced > 1 && kernel.axes[plain].extent.hint() * 2 >= most && length.is_constant();
  const std::int64_t alignment = by_outer_steps ? floor_div(length, kernel.axes[plain].extent).constant()
                                 : by_columns   ? 1
                                                : kPieceAlignment;
  Pieces pieces = cut(length, most, alignment);
  // Eight neighbouring rows of any width are a whole number of vectors, and so make one wide, aligned row.
  constexpr std::int64_t kWideRow = 256;
  if (kernel.device == Device::Cuda && by_columns && plain == 1 && reduced == 1 && most >= kMostLanes &&
      !gives_position(kernel.body.back().reduction) &&
      (results < kWideRow || !is_multiple(kernel.points(false), kMostLanes))) {
    pieces = {most / kMostLanes * kMostLanes, ceil_div(length, most / kMostLanes * kMostLanes), true};
  }
  if (pieces.count < 2 || pieces.length == 1) return std::nullopt;
  return std::optional<Splitter>(std::in_place, program, flatten_axes(kernel, plain, reduced), pieces, by_columns);
}

}  // namespace

std::optional<Task> split_off_first_stage(Program& program, Task& task, const Target& target) {
  if (task.kernel() == nullptr || task.stays_apart) return std::nullopt;
  const std::optional<Splitter> splitter = plan_split(program, *task.kernel(), target);
  if (!splitter) return std::nullopt;
  task.work = splitter->reduce_results();
  return Task{splitter->reduce_pieces(), task.origins, std::nullopt, {}};
}

void split_reductions(Program& program, const Target& target) {
  std::vector<Task> tasks;
  tasks.reserve(program.tasks.size());
  for (Task& task : program.tasks) {
    if (std::optional<Task> first = split_off_first_stage(program, task, target)) tasks.push_back(*std::move(first));
    tasks.push_back(std::move(task));
  }
  program.tasks = std::move(tasks);
}

}  // namespace flyback

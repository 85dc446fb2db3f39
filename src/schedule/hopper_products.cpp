#include "schedule/hopper_products.h"

#include <algorithm>
#include <utility>

#include "schedule/access_pattern.h"
#include "support/rounding.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr int kTmaAlignment = 16;  // bytes

bool suits_tma(const TensorRef& tensor, const Program& program, const Specialiser& known) {
  return known.is_aligned(tensor.buffer) &&
         std::ranges::all_of(byte_offsets_of(tensor.layout, program.buffers[tensor.buffer].dtype),
                             [&](const Expr& bytes) {
                               return is_multiple(bytes, kTmaAlignment) || known.known_of(bytes).multiple_of_16;
                             });
}

// Up to here the time is that of reading B, or of starting up.
constexpr std::int64_t kFewRows = 383;
constexpr std::int64_t kManyRows = 4096;
constexpr std::int64_t kShallowBytes = 2048;

// Whether the runtime would give the library aligned parts of a product whose rows are odd, given that it has many.
bool is_staggered(const Product& product) {
  constexpr std::int64_t kFewestColumns = 4096;
  const Layout& b = product.b.layout;
  return b.sizes.size() == 2 && b.sizes[1].hint() >= kFewestColumns && !product.bias && b.strides[0] == 1 &&
         product.a.layout.strides[1] == 1;
}

// As measured on an H100.
double microseconds_without_template(const Task& task) {
  constexpr double kKernelStart = 1.5;
  constexpr double kProductsEach = 390e6;  // microsecond
  constexpr double kBytesEach = 2.8e6;
  constexpr double kOddRows = 4;  // which get its slowest kernels
  const Kernel& epilogue = *task.kernel();
  const auto results = static_cast<double>(epilogue.points(false).hint());
  const double result_bytes = 2 * results;
  const double library_start = epilogue.axes[kRowAxis].extent.hint() <= kFewRows ? 5.5 : 3.5;
  double total = 0;
  for (const Product& each : task.products) {
    const auto bytes = [](const TensorRef& x) { return 2.0 * static_cast<double>(product(x.layout.sizes).hint()); };
    const double products = results * static_cast<double>(each.a.layout.sizes.back().hint());
    const double rows = is_multiple(epilogue.axes[kColumnAxis].extent, kTmaAlignment / 2) ? 1 : kOddRows;
    total += library_start +
             rows * std::max(products / kProductsEach, (bytes(each.a) + bytes(each.b) + result_bytes) / kBytesEach);
  }
  if (is_bare_product(task)) return total;
  double moved = result_bytes * static_cast<double>(task.products.size());
  for (const Access& access : accesses_of(epilogue)) moved += access.bytes;
  return total + kKernelStart + moved / kBytesEach;
}

// Where a tile's rows would be scattered, a kernel that transposes through its own tiles is the quicker.
bool runs_along_rows(const Kernel& epilogue) {
  return std::ranges::none_of(accesses_of(epilogue), [&](const Access& access) {
    const std::optional<Expr> stride = stride_along(access.index, kColumnAxis);
    return stride && stride->hint() > 2 && access.bytes >= static_cast<double>(epilogue.points(false).hint());
  });
}

const char* obstacle(const MatMul& product, const Program& program, const Specialiser& known, const Target& target) {
  if (!is_half(program.buffers[product.out.buffer].dtype)) return "the template multiplies only half-precision types";
  if (!has_templates(target)) return "the template needs a Hopper GPU";
  if (!suits_tma(product.a, program, known) || !suits_tma(product.b, program, known))
    return "an operand's start or rows are not known to be aligned to 16 bytes";
  return nullptr;
}

}  // namespace

std::vector<bool> varies_by_row(const Kernel& epilogue) {
  const Dependence dependence(epilogue);
  std::vector<bool> varies;
  for (const Instr& instr : epilogue.body) {
    const bool has_row = (dependence.axes(static_cast<int>(varies.size())) & axis_bit(kRowAxis)) != 0;
    // A product of one row has no such axis.
    const bool follows_product = std::ranges::any_of(inputs_of(instr), [&](int input) { return varies[input]; });
    varies.push_back(has_row || follows_product || instr.kind == InstrKind::Supplied);
  }
  return varies;
}

EpilogueCost cost_of_epilogue(const Kernel& epilogue) {
  constexpr double kOfWrite = 3;
  constexpr double kOfDraw = 40;
  constexpr double kMostForFourVectors = 20;  // by registers, and by the time to build
  const std::vector<bool> varies = varies_by_row(epilogue);
  EpilogueCost cost{kOfWrite * static_cast<double>(epilogue.writes.size())};
  for (std::size_t id = 0; id < varies.size(); ++id) {
    const Instr& instr = epilogue.body[id];
    cost.loads_columns |= !varies[id] && instr.kind == InstrKind::Load;
    if (!varies[id]) continue;
    cost.instructions += instr.kind == InstrKind::Apply    ? info(instr.op).cost
                         : instr.kind == InstrKind::Random ? kOfDraw
                                                           : 1;
    cost.loads += instr.kind == InstrKind::Load ? 1 : 0;
  }
  for (const Access& access : accesses_of(epilogue))
    cost.streams +=
        !access.is_write && access.bytes >= 2.0 * static_cast<double>(epilogue.points(false).hint()) ? 1 : 0;
  if (cost.instructions > kMostForFourVectors || cost.loads > 1) cost.vectors_in_flight = 2;
  return cost;
}

TmaMatrix as_tma_matrix(const Layout& layout, DType dtype) {
  const std::size_t last = layout.sizes.size() - 1;
  const bool is_transposed = layout.strides[last] != 1;
  const std::size_t inner = is_transposed ? last - 1 : last;
  const std::size_t outer = is_transposed ? last : last - 1;
  // The stride of a dim of size 1 is free.
  const std::int64_t aligned = kTmaAlignment / bytes_of(dtype);
  const Expr row_stride = layout.sizes[outer] == 1 ? aligned : layout.strides[outer];
  const bool is_batched = last == 2 && layout.sizes[0] != 1 && layout.strides[0] != 0;
  return {is_transposed,       is_batched ? layout.sizes[0] : 1,         layout.sizes[outer],
          layout.sizes[inner], is_batched ? layout.strides[0] : aligned, row_stride};
}

std::vector<Expr> byte_offsets_of(const Layout& layout, DType dtype) {
  const TmaMatrix matrix = as_tma_matrix(layout, dtype);
  const int bytes = bytes_of(dtype);
  return {layout.offset * bytes, matrix.batch_stride * bytes, matrix.row_stride * bytes};
}

std::optional<TensorRef> plain_store_of(const Task& task) {
  const Kernel& kernel = *task.kernel();
  if (kernel.body.size() != 1 || kernel.writes.size() != 1 || !task.products[0].fills_result()) return std::nullopt;
  const Write& write = kernel.writes[0];
  TensorRef out{write.buffer, {{}, {}, write.index}};
  for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
    const std::optional<Expr> stride = stride_along(write.index, axis);
    if (!stride || (kernel.axes[axis].extent != 1 && !proves_le(1, *stride))) return std::nullopt;
    out.layout.sizes.push_back(kernel.axes[axis].extent);
    out.layout.strides.push_back(*stride);
    out.layout.offset = out.layout.offset - kernel.axis(axis) * *stride;
  }
  const bool is_plain =
      write.storage == kernel.body[0].storage && out.layout.offset.is_size() && out.layout.strides.back() == 1;
  return is_plain ? std::optional(out) : std::nullopt;
}

// A row that ends within 16 bytes would be stored to the end of those.
bool can_tma_store(const TensorRef& out, const Program& program, const Specialiser& known) {
  return is_multiple(out.layout.sizes.back(), kTmaAlignment / 2) && suits_tma(out, program, known);
}

ProductWork work_of(std::span<const Task> tasks, const Program& program, const Specialiser& known) {
  const Product& first = tasks[0].products[0];
  const std::vector<Axis>& axes = tasks[0].kernel()->axes;
  const DType dtype = program.buffers[first.a.buffer].dtype;
  const auto typical = [](const Expr& size) { return std::max<std::int64_t>(size.hint(), 1); };
  ProductWork work;
  work.batches = typical(axes[0].extent);
  work.rows = typical(axes[kRowAxis].extent);
  work.most_rows = axes[kRowAxis].extent.range().high;
  work.depth_bytes = typical(first.a.layout.sizes.back()) * bytes_of(dtype);
  work.across_a = as_tma_matrix(first.a.layout, dtype).is_transposed;
  work.across_b = !as_tma_matrix(first.b.layout, dtype).is_transposed;
  work.promotes = first.sums_in_float32;
  work.is_paired = tasks[0].products.size() == 2;
  for (const Task& task : tasks) {
    const Kernel& epilogue = *task.kernel();
    work.columns.push_back(typical(epilogue.axes[kColumnAxis].extent));
    const std::optional<TensorRef> out = plain_store_of(task);
    const EpilogueCost cost = out && can_tma_store(*out, program, known) ? EpilogueCost{} : cost_of_epilogue(epilogue);
    if (cost.instructions > work.epilogue.instructions) work.epilogue = cost;
    for (const Access& access : accesses_of(epilogue)) work.epilogue_bytes += access.bytes;
    work.calls_out |= std::ranges::count(epilogue.body, InstrKind::CheckIndex, &Instr::kind) > 0;
  }
  work.groups = first.groups();
  if (first.group_ends) {
    work.batches = typical(first.group_ends->layout.sizes[0]);
    std::int64_t& cut = work.groups == Groups::OfRows      ? work.rows
                        : work.groups == Groups::OfColumns ? work.columns[0]
                                                           : work.depth_bytes;
    cut = divide_up(cut, work.batches);
  }
  return work;
}

ProductRules hopper_rules(const Program& program, const Specialiser& known, const Target& target, Templates templates,
                          const TimedProducts& timed) {
  ProductRules rules;
  rules.obstacle = [&, templates](const MatMul& product) {
    return templates == Templates::Never ? "templates are turned off" : obstacle(product, program, known, target);
  };
  rules.is_quicker = [&, templates, timed](std::span<const Task> tasks) {
    if (templates == Templates::Always) return true;
    if (!runs_along_rows(*tasks[0].kernel())) return false;
    if (const auto found = timed.find(tasks[0].products[0].origin); found != timed.end()) return found->second;
    double otherwise = 0;
    for (const Task& task : tasks) otherwise += microseconds_without_template(task);
    const ProductWork work = work_of(tasks, program, known);
    const bool is_alone = tasks.size() == 1 && is_bare_product(tasks[0]);
    if (is_alone && work.rows > kFewRows) {
      // With nothing to fuse, the library is as quick, and needs no build. But it hides less of a shallow tile's store.
      if (work.epilogue.instructions == 0) return work.rows >= kManyRows && work.depth_bytes <= kShallowBytes;
      if (is_staggered(tasks[0].products[0])) return false;
    }
    return schedules_for_product(work, target).front().microseconds < otherwise;
  };
  rules.was_timed = [timed](const Product& product) { return timed.contains(product.origin); };
  rules.are_alike = [&](const MatMul& first, const MatMul& second) {
    const auto form = [&](const TensorRef& b) {
      const TmaMatrix matrix = as_tma_matrix(b.layout, program.buffers[b.buffer].dtype);
      return std::pair(matrix.is_transposed, matrix.batches);
    };
    // An empty matrix has no tensor map, and the other product would keep the launch from being skipped.
    const auto has_columns = [](const MatMul& product) { return proves_le(1, product.b.layout.sizes.back()); };
    return first.a == second.a && form(first.b) == form(second.b) && has_columns(first) && has_columns(second);
  };
  return rules;
}

}  // namespace flyback

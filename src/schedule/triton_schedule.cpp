#include "schedule/triton_schedule.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "schedule/candidates.h"
#include "schedule/cuda_schedule.h"
#include "support/rounding.h"
#include "support/text.h"

namespace flyback {
namespace {

using Form = TritonSchedule::Form;

constexpr int kWarp = 32;
constexpr int kMostWarps = 16;  // which leaves a thread 128 registers
// A thread's share of a block. With 16 elements of two bytes in flight each, threads hide memory's latency.
constexpr int kElements = 16;
// Where the card is not full, latency counts for more.
constexpr int kElementsIfSmall = 4;
constexpr std::int64_t kSmallPointsEach = 4096;  // multiprocessor

// Factors on what the cost model would choose.
struct Leaning {
  double block = 1;
  double warps = 1;
};
constexpr std::array<Leaning, kCandidates> kLeanings{{{}, {2, 1}, {0.5, 1}, {1, 2}, {1, 0.5}, {2, 2}}};

class Scheduler {
 public:
  // `warps` is 0 unless their number is given.
  Scheduler(const Target& target, Leaning leaning, int warps)
      : enough_programs_(2 * target.multiprocessors),
        small_points_(kSmallPointsEach * target.multiprocessors),
        leaning_(leaning),
        given_warps_(warps) {}

  TritonSchedule schedule(const Kernel& kernel) && {
    const AccessPattern pattern = access_pattern(kernel);
    s_.kernel = kernel;
    is_small_ = (kernel.points(false) * kernel.points(true)).hint() < small_points_;
    if (pattern.transposed_axis >= 0) {
      s_.form = Form::Tiles;
      s_.down_axis = pattern.transposed_axis;
      s_.across_axis = pattern.vector_axis;
      schedule_tiles();
    } else if (!kernel.has_reduced_axes()) {
      flatten();
      schedule_pointwise();
    } else if (kernel.axes[pattern.vector_axis].reduced) {
      s_.form = Form::Rows;
      flatten();
      schedule_rows();
    } else {
      s_.form = Form::Columns;
      flatten();
      schedule_columns();
    }
    for (int axis = 0; axis < std::ssize(s_.kernel.axes); ++axis) {
      if (!s_.kernel.axes[axis].reduced) s_.programs *= s_.blocks_along(axis);
    }
    return std::move(s_);
  }

 private:
  // Triton sees through the divisions that this leaves, and still finds its vectors.
  void flatten() {
    const int plain = static_cast<int>(std::ranges::count(s_.kernel.axes, false, &Axis::reduced));
    const int reduced = static_cast<int>(s_.kernel.axes.size()) - plain;
    if (reduced > 1) s_.kernel = flatten_axes(s_.kernel, plain, reduced);
    if (plain > 1) s_.kernel = flatten_axes(s_.kernel, 0, plain);
    if (plain > 0) s_.down_axis = 0;
    if (reduced > 0) s_.across_axis = s_.down_axis + 1;
  }

  [[nodiscard]] std::int64_t extent(int axis) const {
    return axis < 0 ? 1 : std::max<std::int64_t>(s_.kernel.axes[axis].extent.hint(), 1);
  }

  // The longest side, up to `most`, that leaves programs enough to fill the card.
  [[nodiscard]] int side_down(int least, int most) const {
    const bool is_fixed = s_.down_axis < 0 || s_.kernel.axes[s_.down_axis].extent.is_constant();
    const int side = power_below(extent(s_.down_axis) / enough_programs_, std::min(least, most), most);
    return is_fixed ? power_above(extent(s_.down_axis), 1, side) : side;
  }

  void set_warps(int elements_for_thread) {
    const int wanted = power_below(s_.down * s_.across / (kWarp * elements_for_thread), 1, kMostWarps);
    s_.warps = given_warps_ > 0 ? given_warps_ : scaled(wanted, leaning_.warps);
  }

  // The block that holds any length that the reduced axis may have, or 0 if that is over `most`.
  [[nodiscard]] int block_for_whole_row(int most) const {
    const std::int64_t longest = s_.kernel.axes[s_.across_axis].extent.range().high;
    const bool is_near = longest <= std::max<std::int64_t>(4 * extent(s_.across_axis), 2 * kWarp);
    return longest <= most && is_near ? power_above(longest, 2, most) : 0;
  }

  void schedule_pointwise() {
    double loaded = 0;
    for (const Access& access : accesses_of(s_.kernel)) loaded += access.is_write ? 0 : access.bytes;
    const bool reads_little = loaded < 3.0 * static_cast<double>(extent(s_.down_axis)) && s_.kernel.body.size() < 32;
    s_.down = side_down(4 * kWarp, scaled(reads_little ? 2048 : 1024, leaning_.block));
    set_warps(std::max(s_.down / (4 * kWarp), 1));
  }

  void schedule_tiles() {
    const int side = is_small_ || given_warps_ > 0 ? 32 : 64;
    s_.down = power_above(extent(s_.down_axis), 8, side);
    s_.across = power_above(extent(s_.across_axis), 8, scaled(side * side / s_.down, leaning_.block));
    set_warps(is_small_ ? kElements / 2 : kElements);
  }

  void schedule_rows() {
    const bool is_reread = Dependence(s_.kernel).passes() > 1;
    const bool is_wide = given_warps_ == 0 && (is_reread || extent(s_.down_axis) < 4 * enough_programs_);
    const int threads = kWarp * (given_warps_ > 0 ? given_warps_ : is_wide ? kMostWarps : 4);
    const int most_held = threads * (is_reread ? kResidentElements : kElements);
    s_.across = block_for_whole_row(leaning_.block < 1 ? most_held / 2 : most_held);
    s_.resident = s_.across > 0;
    if (!s_.resident) {
      // Where rows are many, smaller programs overlap each other's loads and totals.
      const int looping = extent(s_.down_axis) >= enough_programs_ ? std::min(threads, 8 * kWarp) : threads;
      s_.across = power_above(extent(s_.across_axis), kWarp, scaled(looping * kElements, leaning_.block));
    }
    const int least = given_warps_ > 0 ? 4 * threads : kWarp * kElementsIfSmall;
    const int most = scaled(given_warps_ > 0 ? threads * kElements : 1024, leaning_.block);
    s_.down = side_down(std::max(least / s_.across, 1), std::max(most / s_.across, 1));
    set_warps(is_small_ ? kElementsIfSmall : s_.across >= 8192 && s_.resident ? kResidentElements : kElements);
  }

  void schedule_columns() {
    const int block = scaled(1024, leaning_.block);
    const int fewest_across = power_above(extent(s_.across_axis), 2, 16);
    s_.down = side_down(std::max(4 * kWarp / fewest_across, 8), std::min(block / fewest_across, 1024));
    // Few programs would each take many steps, so they are larger.
    const bool is_narrow = given_warps_ == 0 && extent(s_.down_axis) / s_.down < enough_programs_;
    const int most_across = (is_narrow ? 4 * block : block) / s_.down;
    s_.across = block_for_whole_row(most_across);
    s_.resident = s_.across > 0;
    if (!s_.resident) s_.across = power_above(extent(s_.across_axis), 2, most_across);
    set_warps(is_narrow ? kElements / 2 : kElements);
  }

  std::int64_t enough_programs_;
  std::int64_t small_points_;
  Leaning leaning_;
  int given_warps_;
  bool is_small_ = false;
  TritonSchedule s_;
};

struct Tiling {
  int down;
  int across;
  int depth;
  int warps;
  int stages;
  int sharing;  // the programs that fit on a multiprocessor, so that one's epilogue overlaps another's products
};
// The cost model chooses among the first few, which go from large to small.
constexpr int kModelledTilings = 4;
constexpr std::array<Tiling, kCandidates> kTilings{{{128, 128, 64, 4, 3, 2},
                                                    {64, 128, 64, 4, 3, 3},
                                                    {64, 64, 64, 4, 6, 2},
                                                    {64, 32, 128, 4, 4, 2},
                                                    {128, 256, 64, 8, 4, 1},
                                                    {128, 128, 64, 8, 3, 2}}};

}  // namespace

Expr TritonSchedule::blocks_along(int axis) const {
  return ceil_div(kernel.axes[axis].extent, axis == down_axis ? down : axis == across_axis ? across : 1);
}

TritonSchedule schedule_for_triton(const Kernel& kernel, const Target& target, int candidate) {
  return Scheduler(target, kLeanings.at(candidate), 0).schedule(kernel);
}

TritonSchedule schedule_as_triton_part(const Kernel& kernel, const Target& target) {
  return Scheduler(target, {}, kComboWarps).schedule(kernel);
}

TritonSchedule schedule_triton_product(const Kernel& kernel, const Target& target, int candidate) {
  TritonSchedule s{TritonSchedule::Form::Product, kernel, 0, 1};
  const auto adopt = [&](const Tiling& tiling) {
    // Only these chips have over 200 KiB of shared memory to a multiprocessor.
    const bool has_room = target.compute_capability >= 90 && target.compute_capability < 120;
    s.down = tiling.down;
    s.across = tiling.across;
    s.depth = has_room ? tiling.depth : tiling.depth / 2;
    s.warps = tiling.warps;
    s.stages = tiling.stages;
    s.programs = min(s.blocks_along(0) * s.blocks_along(1), tiling.sharing * target.multiprocessors);
  };
  // Large tiles read less for each product, but must keep the card busy.
  int chosen = kernel.axes[0].extent.hint() > 64 ? 0 : 1;
  for (; chosen + 1 < kModelledTilings; ++chosen) {
    adopt(kTilings.at(chosen));
    if (s.programs.hint() >= target.multiprocessors) break;
  }
  adopt(kTilings.at(candidate == 0 ? chosen : candidate == chosen ? 0 : candidate));
  return s;
}

ProductRules triton_rules(const Program& program) {
  return {[&](const MatMul& product) {
            const bool fits =
                is_half(program.buffers[product.out.buffer].dtype) && product.out.layout.sizes.size() == 2;
            return fits ? nullptr : "Triton's template multiplies only single half-precision matrices";
          },
          // It gains only by its epilogue.
          [](std::span<const Task> tasks) { return !is_bare_product(tasks[0]); }};
}

Kernel as_sum_of_products(const Task& task, DType dtype) {
  const MatMul& product = task.products.at(0);
  const Shape& sizes = product.out.layout.sizes;
  KernelBuilder builder(Device::Cuda, {{sizes[0], false}, {sizes[1], false}, {product.a.layout.sizes[1], true}});
  const Expr m = builder.kernel().axis(0);
  const Expr n = builder.kernel().axis(1);
  const Expr k = builder.kernel().axis(2);
  const auto load = [&](const TensorRef& x, const Expr& row, const Expr& column) {
    return builder.load(x.buffer, dtype, x.layout.offset + row * x.layout.strides[0] + column * x.layout.strides[1]);
  };
  const int left = load(product.a, m, k);
  const int right = load(product.b, k, n);
  int result = builder.reduce(Reduction::Sum, builder.apply(Op::Mul, {left, right}));
  if (const std::optional<TensorRef>& bias = product.bias)
    result = builder.apply(Op::Add, {result, builder.load(bias->buffer, dtype, bias->layout.offset + n)});
  result = builder.round(result, dtype);
  builder.append(*task.kernel(), replace_axes({0, m, n}), [&](const Instr& instr) {
    return instr.kind == InstrKind::Supplied ? std::optional(result) : std::nullopt;
  });
  return std::move(builder).finish();
}

std::map<int, int> spreads_of(const Kernel& kernel) {
  const std::vector<Instr>& body = kernel.body;
  const auto is = [&](int id, Op op) { return body[id].kind == InstrKind::Apply && body[id].op == op; };
  const auto is_sum = [&](int id) {
    return body[id].kind == InstrKind::Reduce && body[id].reduction == Reduction::Sum;
  };
  std::map<int, int> spreads;
  for (int id = 0; id < std::ssize(body); ++id) {
    if (!is_sum(id) || !is(body[id].operands[0], Op::Mul)) continue;
    const std::vector<int>& factors = body[body[id].operands[0]].operands;
    if (factors[0] != factors[1] || !is(factors[0], Op::Sub)) continue;
    const int x = body[factors[0]].operands[0];
    const int centre = body[factors[0]].operands[1];
    if (!is_half(body[x].storage) || !(is(centre, Op::Div) || is(centre, Op::Mul))) continue;
    const int total = body[centre].operands[0];
    if (is_sum(total) && body[total].operands[0] == x && !Dependence(kernel).varies_in_pass(centre))
      spreads[total] = id;
  }
  return spreads;
}

std::string to_string(const TritonSchedule& s) {
  static constexpr const char* kForms[] = {"pointwise", "transposed tiles", "rows", "columns", "persistent matmul"};
  std::string text = concat(kForms[static_cast<int>(s.form)], ", blocks of ", s.down);
  if (s.across_axis >= 0) text += concat(" x ", s.across);
  if (s.form == Form::Product) text += concat(" x ", s.depth, ", ", s.stages, " stages");
  text += concat(", ", s.warps, s.warps == 1 ? " warp" : " warps");
  if (s.form == Form::Rows || s.form == Form::Columns) text += s.resident ? ", resident" : ", looped";
  return text;
}

}  // namespace flyback

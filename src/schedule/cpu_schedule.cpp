#include "schedule/cpu_schedule.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <set>

#include "ir/dependence.h"
#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "support/text.h"

namespace flyback {
namespace {

// Waking a thread costs about as much as 32768 points of a kernel that loads two values, adds and stores.
constexpr std::int64_t kThreadCost = 32768 * 4;
constexpr int kScatteredCost = 8;

// Points of the vector axis in a work item: whole cache lines of any type, and whole vectors of any width.
constexpr std::int64_t kPiece = 64;
constexpr std::int64_t kLongestUncutRow = 256;

// Columns in a sweep, times its reductions: their accumulators take 12 KiB, and so stay in the first-level cache.
constexpr std::int64_t kTileColumns = 1024;
// A prefetcher follows about this many rows at once.
constexpr std::int64_t kMostRowsInRegisters = 16;

// A transposed tile, and the padding that keeps its rows out of one cache set.
constexpr std::int64_t kTileRows = 64;
constexpr std::int64_t kTileWidth = 256;
constexpr std::int64_t kTilePadding = 16;

// A value is kept if it costs more to compute again than to store and load, and its row fits the nearer caches.
constexpr int kKeptCost = 10;
constexpr std::int64_t kMostKeptBytes = 2 << 20;

// Smaller tensors are likely to be in a cache already. Longer rows would push themselves out of it.
constexpr std::int64_t kFewestPrefetchedPoints = 1 << 18;
constexpr Interval kPrefetchedRow{256, 1 << 18};
constexpr std::int64_t kColumnLookahead = 2;    // in rows
constexpr std::int64_t kNarrowLookahead = 512;  // in elements

// Rows that are run a lane each: those under two vectors long by default, and up to this in a candidate.
constexpr std::int64_t kLongestShortRow = 64;
constexpr std::int64_t kFewestShortRows = 64;
// Pointwise work must cost this much to repay two transposes.
constexpr int kTurnedCost = 16;
constexpr std::int64_t kFewestShortCasePoints = 1 << 18;

// How a candidate departs from the cost model.
struct Departure {
  bool flips_short_rows = false;
  bool prefetches = true;
  int kept_cost = kKeptCost;
  std::int64_t tile_percent = 100;
  int unroll = 1;
  int widest_vector_bytes = 64;
};
constexpr std::array kDepartures{
    Departure{},
    Departure{.flips_short_rows = true},
    Departure{.prefetches = false},
    Departure{.kept_cost = std::numeric_limits<int>::max(), .tile_percent = 50},
    Departure{.kept_cost = 3, .tile_percent = 200, .unroll = 2},
    Departure{.tile_percent = 25, .unroll = 4, .widest_vector_bytes = 32},
};

int vector_bytes(CpuIsa isa, const Departure& departure) {
  return std::min(isa == CpuIsa::Avx512 ? 64 : isa == CpuIsa::Avx2 ? 32 : 16, departure.widest_vector_bytes);
}

std::int64_t longest_short_row(int vector_bytes) { return vector_bytes / 2 - 1; }

constexpr Interval kInt32{std::numeric_limits<std::int32_t>::min(), std::numeric_limits<std::int32_t>::max()};

bool fits_32_bits(Interval range) { return range.low >= kInt32.low && range.high <= kInt32.high; }
bool is_check(const Instr& instr) {
  return instr.kind == InstrKind::CheckIndex || instr.kind == InstrKind::CheckDivisor;
}

bool has_loaded(const Expr& index) {
  bool found = false;
  index.for_each_atom([&](const Atom& atom) { found |= atom.kind == AtomKind::Loaded; });
  return found;
}

// Bounds on an op's result, given operands that fit in 32 bits.
Interval result_range(const Instr& instr, const std::vector<Interval>& ranges) {
  const Interval a = ranges[instr.operands[instr.op == Op::Where ? 1 : 0]];
  const Interval b = ranges[instr.operands.back()];
  if (!fits_32_bits(a) || !fits_32_bits(b)) return {};
  const std::int64_t size = std::max(-a.low, a.high);
  switch (instr.op) {
    case Op::Add: return {a.low + b.low, a.high + b.high};
    case Op::Sub: return {a.low - b.high, a.high - b.low};
    case Op::Mul: {
      const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
      return {low, high};
    }
    case Op::Neg:
    case Op::Abs:
    case Op::Div:
    case Op::Rem: return {-size, size};
    case Op::Min:
    case Op::Max:
    case Op::Where: return {std::min(a.low, b.low), std::max(a.high, b.high)};
    default: return {};
  }
}

// Whether two points that differ along `axis` always give different indices.
bool tells_apart(const Kernel& kernel, const Expr& index, int axis) {
  const auto stride = stride_along(index, axis);
  if (!stride || *stride == 0) return false;
  const Expr rest = index - *stride * kernel.axis(axis) - index.constant();
  Expr inner;
  for (const Term& term : rest.terms()) {
    if (!is_multiple(Expr::of(term), *stride * kernel.axes[axis].extent)) inner += Expr::of(term);
  }
  return proves_le(0, inner) && proves_lt(inner, *stride);
}

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, const Specialisation& parameters, CpuIsa isa, const Departure& departure)
      : kernel_(kernel), departure_(departure), dependence_(kernel), small_reach_(has_small_indices(parameters)) {
    schedule_.vector_bytes = vector_bytes(isa, departure);
  }

  CpuSchedule run() && {
    narrow_integers();
    assign_passes();
    find_serial_axes();
    const AccessPattern pattern = access_pattern(kernel_);
    if (!lay_lanes_across_rows(pattern)) lay_lanes(pattern);
    choose_loops();
    if (schedule_.loops == CpuLoops::Rows || schedule_.loops == CpuLoops::ShortRows) keep_costly_values();
    for (CpuPass& pass : schedule_.passes) pass.cost = pass_cost(pass);
    divide_work();
    if (schedule_.loops == CpuLoops::Pointwise) schedule_.unroll = departure_.unroll;
    if (departure_.prefetches) place_prefetches();
    return std::move(schedule_);
  }

 private:
  [[nodiscard]] int size() const { return static_cast<int>(kernel_.body.size()); }
  [[nodiscard]] const Expr& extent(int axis) const { return kernel_.axes[axis].extent; }
  [[nodiscard]] bool is_small(const Expr& index) const {
    return small_reach_ || fits_32_bits(magnitude(index).range());
  }

  [[nodiscard]] Interval range_of(const Instr& instr, const std::vector<Interval>& ranges) const {
    if (instr.type == DType::Bool) return {0, 1};
    if (instr.type != DType::Int64) return instr.type == DType::Int32 ? kInt32 : Interval{};
    switch (instr.kind) {
      case InstrKind::Constant: return {std::get<std::int64_t>(instr.value), std::get<std::int64_t>(instr.value)};
      case InstrKind::Reduce: return gives_position(instr.reduction) && is_small(instr.index) ? kInt32 : Interval{};
      case InstrKind::Index: {
        const Interval range = instr.index.range();
        return is_small(instr.index) ? Interval{std::max(range.low, kInt32.low), std::min(range.high, kInt32.high)}
                                     : range;
      }
      case InstrKind::Convert:
      case InstrKind::CheckDivisor: return ranges[instr.operands[0]];
      case InstrKind::Apply: return result_range(instr, ranges);
      default: return {};
    }
  }

  void narrow_integers() {
    std::vector<Interval> ranges;
    for (const Instr& instr : kernel_.body) {
      ranges.push_back(range_of(instr, ranges));
      schedule_.held.push_back(instr.type == DType::Int64 && fits_32_bits(ranges.back()) ? DType::Int32 : instr.type);
    }
  }

  [[nodiscard]] bool needs_wide_indices() const {
    const auto is_wide = [&](const Expr& index) {
      return lanes_->use(index) == LaneUse::Scattered && !is_small(index) &&
             !lane_step(kernel_, *lanes_, schedule_.vector_axis, index);
    };
    const auto is_wide_test = [&](const Expr& test) { return !lanes_->is_uniform(std::vector{test}) && is_wide(test); };
    for (int i = 0; i < size(); ++i) {
      const Instr& instr = kernel_.body[i];
      if (instr.kind == InstrKind::Reduce && !is_small(instr.index)) return true;
      if (lanes_->is_uniform(i) || is_tiled(instr)) continue;
      if (instr.kind == InstrKind::Index ? !is_small(instr.index) : is_wide(instr.index)) return true;
      if (std::ranges::any_of(instr.guard, is_wide_test)) return true;
    }
    return std::ranges::any_of(kernel_.writes,
                               [&](const Write& write) { return !is_tiled(write) && is_wide(write.index); });
  }

  [[nodiscard]] bool needs_wide_values() const {
    for (int i = 0; i < size(); ++i) {
      const Instr& instr = kernel_.body[i];
      if (instr.kind == InstrKind::Reduce && bytes_of(kernel_.body[instr.operands[0]].type) == 8) return true;
      if (lanes_->is_uniform(i)) continue;
      if (bytes_of(instr.kind == InstrKind::Apply ? working_type(kernel_, schedule_, i) : schedule_.held[i]) == 8) {
        return true;
      }
    }
    return std::ranges::any_of(kernel_.writes, [&](const Write& write) {
      const bool once_a_row = kernel_.axes[schedule_.vector_axis].reduced && !dependence_.varies_in_pass(write);
      return bytes_of(write.storage) == 8 && !once_a_row;
    });
  }

  // No vector may be wider than a register: g++ would take it apart into scalars.
  void choose_lanes() {
    const int axis = schedule_.vector_axis;
    const bool scans = kernel_.has_scan();
    schedule_.lanes = axis >= 0 && !scans && extent(axis).range().high > 1 ? schedule_.vector_bytes / 4 : 1;
    lanes_.emplace(kernel_, axis, schedule_.lanes);
    schedule_.index_type = schedule_.lanes == 1 || needs_wide_indices() ? DType::Int64 : DType::Int32;
    if (schedule_.lanes > 1 && (schedule_.index_type == DType::Int64 || needs_wide_values())) {
      schedule_.lanes /= 2;
      lanes_.emplace(kernel_, axis, schedule_.lanes);
    }
  }

  void assign_passes() {
    const auto pass = [&](int number) -> CpuPass& {
      if (number >= std::ssize(schedule_.passes)) schedule_.passes.resize(number + 1);
      return schedule_.passes[number];
    };
    for (int i = 0; i < size(); ++i) {
      if (kernel_.body[i].kind == InstrKind::Reduce) pass(dependence_.depth(i) - 1).reduces.push_back(i);
      if (!is_check(kernel_.body[i])) continue;
      (dependence_.varies_in_pass(i) ? pass(dependence_.depth(i)).checks : schedule_.final_checks).push_back(i);
    }
    for (int i = 0; i < std::ssize(kernel_.writes); ++i) {
      const Write& write = kernel_.writes[i];
      // A reduced axis of one point is in no index, yet a Scan along it still needs its pass.
      const bool in_pass = dependence_.varies_in_pass(write) || dependence_.varies_in_pass(write.value);
      (in_pass ? pass(dependence_.depth(write)).writes : schedule_.final_writes).push_back(i);
    }
  }

  [[nodiscard]] bool may_collide_along(const Write& write, int axis) const {
    if (!write.accumulates && !has_loaded(write.index)) return false;
    const auto shares_buffer = [&](const Write& other) {
      return other.buffer == write.buffer && other.index != write.index;
    };
    return std::ranges::any_of(kernel_.writes, shares_buffer) || !tells_apart(kernel_, write.index, axis);
  }

  void find_serial_axes() {
    for (int axis = 0; axis < std::ssize(kernel_.axes); ++axis) {
      const auto collides = [&](const Write& write) { return may_collide_along(write, axis); };
      if (!kernel_.axes[axis].reduced && std::ranges::any_of(kernel_.writes, collides)) serial_ |= axis_bit(axis);
    }
  }

  Expr take_scratch(const Expr& bytes) {
    const Expr place = schedule_.scratch_bytes;
    schedule_.scratch_bytes += ceil_div(bytes, 64) * 64;
    return place;
  }

  [[nodiscard]] std::int64_t scaled(std::int64_t tile_side) const { return tile_side * departure_.tile_percent / 100; }

  void lay_lanes(const AccessPattern& pattern) {
    schedule_.vector_axis = pattern.vector_axis;
    schedule_.transposed_axis = serial_ == 0 ? pattern.transposed_axis : -1;
    choose_lanes();
  }

  // Along a short row many lanes would idle, and each reduction would end by combining them.
  bool lay_lanes_across_rows(const AccessPattern& pattern) {
    const int along = pattern.vector_axis;
    const int across = along - 1;
    if (across < 0 || along + 1 != std::ssize(kernel_.axes) || kernel_.axes[across].reduced) return false;
    if (serial_ != 0 || pattern.transposed_axis >= 0 || kernel_.has_scan()) return false;
    if (extent(along).range().high > kLongestShortRow || extent(across).hint() < kFewestShortRows) return false;
    int work = 0;
    for (const Instr& instr : kernel_.body) work += instr.kind == InstrKind::Apply ? info(instr.op).cost : 0;
    // A single pass has less to gain from the transposes.
    const std::int64_t longest = longest_short_row(schedule_.vector_bytes) / (schedule_.passes.size() > 1 ? 1 : 2);
    const bool pays = kernel_.axes[along].reduced
                          ? extent(along).hint() <= longest
                          : extent(along).hint() <= schedule_.vector_bytes / 8 && work >= kTurnedCost;
    if (pays == departure_.flips_short_rows) return false;

    lay_lanes({across, along});
    const auto suits = [&](const auto& access) {
      return is_tiled(access) || lanes_->use(access.index) != LaneUse::Scattered;
    };
    return std::ranges::all_of(kernel_.writes, suits) && std::ranges::all_of(kernel_.body, [&](const Instr& instr) {
             return instr.kind != InstrKind::Load || suits(instr);
           });
  }

  // A plain access gets a tile if it is contiguous along the transposed axis rather than along the lanes.
  [[nodiscard]] bool is_transposed(const Expr& index) const {
    return schedule_.transposed_axis >= 0 && !has_loaded(index) &&
           stride_along(index, schedule_.transposed_axis) == Expr(1) && stride_along(index, schedule_.vector_axis) &&
           lanes_->use(index) == LaneUse::Scattered;
  }
  [[nodiscard]] bool is_tiled(const Instr& instr) const {
    return instr.kind == InstrKind::Load && instr.guard.empty() && is_transposed(instr.index);
  }
  [[nodiscard]] bool is_tiled(const Write& write) const { return !write.accumulates && is_transposed(write.index); }

  // False if no access needs one.
  bool take_tiles(std::int64_t rows, std::int64_t width) {
    schedule_.tile_pitch = std::min(width, extent(schedule_.vector_axis).range().high) + kTilePadding;
    const std::int64_t elements = rows * schedule_.tile_pitch;
    for (int i = 0; i < size(); ++i) {
      const Instr& instr = kernel_.body[i];
      if (is_tiled(instr)) schedule_.load_tiles[i] = take_scratch(elements * bytes_of(instr.storage));
    }
    for (int i = 0; i < std::ssize(kernel_.writes); ++i) {
      const Write& write = kernel_.writes[i];
      if (is_tiled(write)) schedule_.write_tiles[i] = take_scratch(elements * bytes_of(write.storage));
    }
    return schedule_.scratch_bytes != 0;
  }

  void choose_loops() {
    const int axis = schedule_.vector_axis;
    const int transposed = schedule_.transposed_axis;
    if (axis >= 0 && kernel_.axes[axis].reduced) {
      schedule_.loops = CpuLoops::Rows;
    } else if (transposed >= 0 && kernel_.axes[transposed].reduced) {
      take_tiles(extent(transposed).range().high, scaled(kPiece));
      schedule_.loops = CpuLoops::ShortRows;
    } else if (!schedule_.passes.empty()) {
      const bool is_large = kernel_.points(true).hint() > kMostRowsInRegisters && extent(axis).hint() > schedule_.lanes;
      const bool by_tiles = is_large && serial_ == 0 && schedule_.lanes > 1;
      schedule_.loops = by_tiles ? CpuLoops::ColumnTiles : CpuLoops::Columns;
    } else if (transposed >= 0 && take_tiles(scaled(kTileRows), scaled(kTileWidth))) {
      schedule_.loops = CpuLoops::Transposed;
    } else {
      schedule_.transposed_axis = -1;
    }
  }

  [[nodiscard]] int cost(int i) const {
    const Instr& instr = kernel_.body[i];
    if (instr.kind == InstrKind::Constant) return 0;
    if (instr.kind == InstrKind::Apply) return info(instr.op).cost;
    if (schedule_.loops == CpuLoops::ShortRows && is_tiled(instr)) return 1;
    return instr.kind == InstrKind::Load && lanes_->use(instr.index) == LaneUse::Scattered ? kScatteredCost : 1;
  }

  // Visits, users first, what a pass computes at each point to have `needs`. It goes no further where `visit` is false.
  template <class Visit>
  void walk(const std::vector<int>& needs, Visit visit) const {
    for (std::set<int> pending(needs.begin(), needs.end()); !pending.empty();) {
      const int i = pending.extract(std::prev(pending.end())).value();
      if (!dependence_.varies_in_pass(i) || !visit(i)) continue;
      for (const int input : inputs_of(kernel_.body[i])) pending.insert(input);
    }
  }

  // `own` lists the kept values that are computed rather than loaded.
  [[nodiscard]] int cost_of(const std::vector<int>& needs, const std::vector<int>& own = {}) const {
    int total = 0;
    walk(needs, [&](int i) {
      const bool is_loaded = schedule_.kept_values.contains(i) && std::ranges::find(own, i) == own.end();
      total += is_loaded ? 1 : cost(i);
      return !is_loaded;
    });
    return total;
  }

  [[nodiscard]] int pass_cost(const CpuPass& pass) const {
    const auto results = static_cast<int>(pass.reduces.size() + pass.writes.size() + pass.kept.size());
    return cost_of(needs_of(kernel_, pass), pass.kept) + results;
  }

  void keep_costly_values() {
    Expr elements = schedule_.loops == CpuLoops::ShortRows ? schedule_.lanes : 1;
    for (int axis = static_cast<int>(kernel_.axes.size()) - 1; axis >= 0 && kernel_.axes[axis].reduced; --axis) {
      schedule_.kept_index += kernel_.axis(axis) * elements;
      // Rows are padded, so that a tail is kept as a whole vector.
      elements *=
          axis == schedule_.vector_axis ? ceil_div(extent(axis), schedule_.lanes) * schedule_.lanes : extent(axis);
    }
    std::vector<int> first_pass(kernel_.body.size(), -1);
    for (int number = 0; number < std::ssize(schedule_.passes); ++number) {
      walk(needs_of(kernel_, schedule_.passes[number]), [&](int i) {
        if (schedule_.kept_values.contains(i)) return false;
        if (first_pass[i] < 0) first_pass[i] = number;
        if (first_pass[i] == number || schedule_.held[i] == DType::Bool || lanes_->is_uniform(i)) return true;
        const Expr bytes = elements * bytes_of(schedule_.held[i]);
        if (schedule_.scratch_bytes.hint() + bytes.hint() > kMostKeptBytes || cost_of({i}) < departure_.kept_cost)
          return true;
        schedule_.kept_values[i] = take_scratch(bytes);
        schedule_.passes[first_pass[i]].kept.push_back(i);
        return false;
      });
    }
  }

  [[nodiscard]] std::int64_t point_cost() const {
    std::int64_t total = 0;
    for (const CpuPass& pass : schedule_.passes) total += pass.cost;
    if (schedule_.passes.empty()) {
      total = std::ssize(kernel_.writes);
      for (int i = 0; i < size(); ++i) total += lanes_->is_uniform(i) && schedule_.lanes > 1 ? 0 : cost(i);
    }
    return std::max<std::int64_t>(total, 4) * (schedule_.lanes == 1 ? 4 : 1);
  }

  void divide_work() {
    Expr item_points = kernel_.points(true);
    const int lanes_axis = schedule_.vector_axis;
    for (int axis = 0; axis < std::ssize(kernel_.axes) && !kernel_.axes[axis].reduced; ++axis) {
      if (axis == schedule_.transposed_axis) continue;
      const bool is_serial = (serial_ & axis_bit(axis)) != 0;
      if (axis != lanes_axis && !is_serial) {
        schedule_.item_axes.push_back({axis, 1});
      } else if (axis != lanes_axis || is_serial || !cut_vector_axis()) {
        if (axis != lanes_axis) schedule_.serial_axes.push_back(axis);
        item_points *= extent(axis);
        schedule_.work *= min(extent(axis), 1);
      }
    }
    for (const auto [axis, step] : schedule_.item_axes) {
      schedule_.work *= ceil_div(extent(axis), step);
      item_points *= min(extent(axis), step);
    }
    schedule_.grain = ceil_div(std::max<std::int64_t>(kThreadCost / point_cost(), 1), max(item_points, 1));
  }

  void place_prefetches() {
    if ((kernel_.points(false) * kernel_.points(true)).hint() < kFewestPrefetchedPoints) return;
    if (schedule_.loops == CpuLoops::ShortRows && !schedule_.passes.empty()) return prefetch_next_tile();
    if (extent(schedule_.vector_axis).hint() < schedule_.lanes) return prefetch_narrow_rows();
    if (schedule_.loops == CpuLoops::Rows) prefetch_next_row();
    if (schedule_.loops == CpuLoops::ColumnTiles) prefetch_down_columns();
  }

  // Masked loads do not set the processor's own prefetcher going, and a row narrower than a vector has no others.
  void prefetch_narrow_rows() {
    const int axis =
        schedule_.loops == CpuLoops::Columns ? static_cast<int>(kernel_.axes.size()) - 1 : schedule_.vector_axis - 1;
    if (axis < 0) return;
    const std::int64_t rows = kNarrowLookahead / std::max<std::int64_t>(extent(schedule_.vector_axis).hint(), 1);
    for (const Access& access : accesses_of(kernel_)) {
      const auto stride = streaming_stride(access.index, axis);
      if (stride) schedule_.tail_prefetches.push_back({access.buffer, access.index + *stride * rows});
    }
  }

  // Only the transposes touch memory, so the bus would idle between them. A step of a pass covers a vector's bytes.
  void prefetch_next_tile() {
    const Expr spread = kernel_.axis(schedule_.transposed_axis) * (schedule_.lanes - 1);
    std::vector<Prefetch>& places = std::ranges::max_element(schedule_.passes, {}, &CpuPass::cost)->prefetches;
    for (const auto& [instr, tile] : schedule_.load_tiles) {
      const Instr& load = kernel_.body[instr];
      const Expr stride = *stride_along(load.index, schedule_.vector_axis);
      places.push_back({load.buffer, load.index + spread + stride * scaled(kPiece)});
    }
    for (const auto& [write, tile] : schedule_.write_tiles) {
      places.push_back({kernel_.writes[write].buffer, kernel_.writes[write].index + spread});
    }
  }

  // The stride along `axis` of an access that streams through memory as both it and the lanes advance.
  [[nodiscard]] std::optional<Expr> streaming_stride(const Expr& index, int axis) const {
    const auto stride = stride_along(index, axis);
    return stride != Expr(0) && !has_loaded(index) && lanes_->use(index) == LaneUse::Contiguous ? stride : std::nullopt;
  }

  // For each streaming load of `pass`, the place that it reads `distance` steps further along `axis`.
  [[nodiscard]] std::vector<Prefetch> loads_ahead(const CpuPass& pass, int axis, std::int64_t distance) const {
    std::vector<Prefetch> places;
    walk(needs_of(kernel_, pass), [&](int i) {
      const Instr& load = kernel_.body[i];
      const auto stride = load.kind == InstrKind::Load ? streaming_stride(load.index, axis) : std::nullopt;
      if (stride) places.push_back({load.buffer, load.index + *stride * distance});
      return true;
    });
    return places;
  }

  // Only the first pass reads from memory and only the last writes to it, so the bus would idle through the second.
  void prefetch_next_row() {
    const std::int64_t length = kernel_.points(true).hint();
    if (schedule_.passes.size() < 2 || schedule_.item_axes.empty()) return;
    if (length < kPrefetchedRow.low || length > kPrefetchedRow.high) return;
    const int axis = schedule_.item_axes.back().axis;
    std::vector<Prefetch>& places = schedule_.passes[1].prefetches;
    places = loads_ahead(schedule_.passes[0], axis, 1);
    if (schedule_.passes.size() == 2) return;
    for (const int number : schedule_.passes.back().writes) {
      const Write& write = kernel_.writes[number];
      if (streaming_stride(write.index, axis)) places.push_back({write.buffer, write.index});
    }
  }

  // A tile jumps to another page with each row.
  void prefetch_down_columns() {
    const int axis = static_cast<int>(kernel_.axes.size()) - 1;
    if (extent(schedule_.vector_axis).hint() <= kPiece) return;
    for (CpuPass& pass : schedule_.passes) pass.prefetches = loads_ahead(pass, axis, kColumnLookahead);
  }

  // False if an item takes the whole axis.
  bool cut_vector_axis() {
    const int axis = schedule_.vector_axis;
    if (schedule_.loops == CpuLoops::Transposed) {
      schedule_.item_axes.push_back({schedule_.transposed_axis, scaled(kTileRows)});
      schedule_.item_axes.push_back({axis, scaled(kTileWidth)});
      schedule_.longest_run = 1;
      return true;
    }
    if (schedule_.loops == CpuLoops::ShortRows) {
      schedule_.item_axes.push_back({axis, scaled(kPiece)});
      schedule_.longest_run = 1;
      return true;
    }
    if (schedule_.loops == CpuLoops::ColumnTiles) {
      std::int64_t reduces = 0;
      for (const CpuPass& pass : schedule_.passes) reduces = std::max(reduces, std::ssize(pass.reduces));
      schedule_.longest_run =
          std::max<std::int64_t>(scaled(kTileColumns) / kPiece / std::max<std::int64_t>(reduces, 1), 1);
    }
    const std::int64_t longest_uncut = schedule_.loops == CpuLoops::Pointwise ? kLongestUncutRow : kPiece;
    if (extent(axis).range().high <= longest_uncut) return false;
    schedule_.item_axes.push_back({axis, kPiece});
    return true;
  }

  const Kernel& kernel_;
  Departure departure_;
  Dependence dependence_;
  bool small_reach_;
  std::optional<Lanes> lanes_;
  AxisSet serial_ = 0;
  CpuSchedule schedule_;
};

void add_needs(const Kernel& kernel, const std::vector<int>& writes, std::vector<int>& needs) {
  for (const int write : writes) std::ranges::copy(inputs_of(kernel.writes[write]), std::back_inserter(needs));
}

}  // namespace

CpuSchedule cpu_schedule(const Kernel& kernel, const Specialisation& parameters, CpuIsa isa, int candidate) {
  return Scheduler(kernel, parameters, isa, kDepartures.at(candidate)).run();
}

std::optional<ShortCase> short_case(const Kernel& kernel, CpuIsa isa, int candidate) {
  const int axis = access_pattern(kernel).vector_axis;
  if (axis < 0 || (kernel.points(false) * kernel.points(true)).hint() < kFewestShortCasePoints) return std::nullopt;
  const Expr& length = kernel.axes[axis].extent;
  const Atom* symbol = length.as_atom();
  if (symbol == nullptr || symbol->kind != AtomKind::Symbol) return std::nullopt;
  const std::array bounds{longest_short_row(vector_bytes(isa, kDepartures.at(candidate))), kLongestShortRow,
                          kLongestUncutRow};
  const auto longest = std::ranges::lower_bound(bounds, symbol->hint);
  if (longest == bounds.end() || symbol->range.high <= *longest || symbol->range.low >= *longest) return std::nullopt;

  const auto bounded = [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::Symbol || atom.id != symbol->id) return std::nullopt;
    return Expr::symbol(atom.id, {atom.range.low, *longest}, atom.hint);
  };
  std::vector<Axis> axes = kernel.axes;
  for (Axis& each : axes) each.extent = each.extent.substitute(bounded);
  KernelBuilder builder(kernel.device, std::move(axes));
  builder.append(kernel, bounded);
  return ShortCase{length, *longest, std::move(builder).finish()};
}

DType working_type(const Kernel& kernel, const CpuSchedule& schedule, int instr) {
  const Instr& apply = kernel.body[instr];
  if (!info(apply.op).gives_bool) return schedule.held[instr];
  return std::max(schedule.held[apply.operands.front()], schedule.held[apply.operands.back()]);
}

std::optional<std::int64_t> lane_step(const Kernel& kernel, const Lanes& lanes, int axis, const Expr& index) {
  constexpr std::int64_t kLongestStep = 1 << 24;
  const LaneUse use = lanes.use(index);
  if (use != LaneUse::Scattered) return use == LaneUse::Contiguous ? 1 : 0;
  const auto stride = stride_along(index, axis);
  if (!stride || !stride->is_constant() || std::abs(stride->constant()) > kLongestStep) return std::nullopt;
  if (lanes.use(index - *stride * kernel.axis(axis)) != LaneUse::Uniform) return std::nullopt;
  return stride->constant();
}

std::vector<int> needs_of(const Kernel& kernel, const CpuPass& pass) {
  std::vector<int> needs = pass.checks;
  needs.insert(needs.end(), pass.kept.begin(), pass.kept.end());
  for (const int reduce : pass.reduces) std::ranges::copy(inputs_of(kernel.body[reduce]), std::back_inserter(needs));
  add_needs(kernel, pass.writes, needs);
  return needs;
}

std::vector<int> final_needs_of(const Kernel& kernel, const CpuSchedule& schedule) {
  std::vector<int> needs = schedule.final_checks;
  add_needs(kernel, schedule.final_writes, needs);
  return needs;
}

std::string to_string(const CpuSchedule& schedule) {
  constexpr std::array kNames{"pointwise", "transposed", "rows", "columns", "column tiles", "short rows"};
  std::string text = kNames[static_cast<std::size_t>(schedule.loops)];
  if (schedule.passes.size() > 1) text += concat(", ", schedule.passes.size(), " passes");
  if (!schedule.kept_values.empty()) {
    text += concat(", ", schedule.kept_values.size(), " kept");
  }
  if (schedule.unroll > 1) text += concat(", unrolled by ", schedule.unroll);
  if (!schedule.serial_axes.empty()) text += ", in order";
  return schedule.lanes == 1 ? text + ", scalar" : concat(text, ", ", schedule.lanes, " lanes");
}

}  // namespace flyback

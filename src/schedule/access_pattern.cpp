#include "schedule/access_pattern.h"

#include <algorithm>
#include <utility>

namespace flyback {
namespace {

// Lane analysis splits an axis into a vector's number and a lane, under ids that no kernel has.
constexpr int kLaneAxis = 64;
constexpr int kVectorAxis = 65;

bool is_contiguous(const Access& access, int axis) {
  const auto stride = stride_along(access.index, axis);
  return stride && (*stride == 1 || *stride == -1);
}

double contiguous_bytes(const std::vector<Access>& accesses, int axis) {
  double bytes = 0;
  for (const Access& access : accesses) bytes += is_contiguous(access, axis) ? access.bytes : 0;
  return bytes;
}

// The axis along which most is contiguous, of the large accesses that jump along `vector_axis`.
int find_transposed_axis(const Kernel& kernel, std::vector<Access> accesses, int vector_axis) {
  constexpr std::int64_t kShortestTiledSide = 8;
  const double points = static_cast<double>(kernel.points(false).hint());
  std::erase_if(accesses, [&](const Access& access) {
    const auto stride = stride_along(access.index, vector_axis);
    return !stride || std::abs(stride->hint()) < kShortestTiledSide || access.bytes * 4 < points;
  });
  int best = -1;
  double most = 0;
  if (kernel.axes[vector_axis].extent.hint() < kShortestTiledSide) return best;
  for (int axis = 0; axis < vector_axis; ++axis) {
    const double bytes = contiguous_bytes(accesses, axis);
    if (bytes <= most || kernel.axes[axis].extent.hint() < kShortestTiledSide) continue;
    best = axis;
    most = bytes;
  }
  return best;
}

}  // namespace

std::optional<Expr> stride_along(const Expr& index, int axis) {
  Expr stride;
  for (const Term& term : index.terms()) {
    if (!Expr::of(term).mentions(AtomKind::Axis, axis)) continue;
    Term rest = term;
    const auto found = std::ranges::find_if(
        rest.factors, [&](const AtomPtr& factor) { return factor->kind == AtomKind::Axis && factor->id == axis; });
    if (found == rest.factors.end()) return std::nullopt;
    rest.factors.erase(found);
    stride += Expr::of(rest);
  }
  if (!stride.is_size()) return std::nullopt;
  return stride;
}

std::vector<Access> accesses_of(const Kernel& kernel) {
  const Dependence dependence(kernel);
  std::vector<Access> accesses;
  const auto add = [&](int buffer, const Expr& index, DType storage, bool is_write, bool is_guarded) {
    double bytes = bytes_of(storage);
    const AxisSet varies = dependence.axes(index);
    for (std::size_t axis = 0; axis < kernel.axes.size(); ++axis) {
      if ((varies & axis_bit(static_cast<int>(axis))) != 0)
        bytes *= static_cast<double>(kernel.axes[axis].extent.hint());
    }
    accesses.push_back({buffer, index, bytes, is_write, is_guarded});
  };
  for (const Instr& instr : kernel.body) {
    if (instr.kind == InstrKind::Load) add(instr.buffer, instr.index, instr.storage, false, !instr.guard.empty());
  }
  for (const Write& write : kernel.writes) add(write.buffer, write.index, write.storage, true, false);
  return accesses;
}

AccessPattern access_pattern(const Kernel& kernel) {
  int last_plain = -1;
  int last_reduced = -1;
  for (std::size_t axis = 0; axis < kernel.axes.size(); ++axis) {
    (kernel.axes[axis].reduced ? last_reduced : last_plain) = static_cast<int>(axis);
  }
  if (last_plain < 0) return {last_reduced};
  const std::vector<Access> accesses = accesses_of(kernel);
  if (last_reduced < 0) return {last_plain, find_transposed_axis(kernel, accesses, last_plain)};
  const double across = contiguous_bytes(accesses, last_plain);
  const double along = contiguous_bytes(accesses, last_reduced);
  // A long row that is computed from a few values, as a loss's gradient is, should meet the kernels that read rows.
  constexpr std::int64_t kLongRow = 256;
  const bool is_computed = along == 0 && kernel.points(true).hint() >= kLongRow &&
                           across < static_cast<double>((kernel.points(false) * kernel.points(true)).hint()) / 8;
  const bool by_columns = !kernel.has_scan() && across > along && !is_computed;
  return {by_columns ? last_plain : last_reduced};
}

Lanes::Lanes(const Kernel& kernel, int axis, int lanes, Expr shift)
    : axis_(lanes > 1 ? axis : -1),
      lanes_(lanes),
      extent_(axis >= 0 ? kernel.axes[axis].extent : 1),
      shift_(std::move(shift)) {
  const bool along_reduced = axis_ >= 0 && kernel.axes[axis_].reduced;
  for (const Instr& instr : kernel.body) {
    bool uniform = is_uniform(instr.guard) && std::ranges::all_of(instr.operands, [&](int i) { return is_uniform(i); });
    if (instr.kind == InstrKind::Test) {
      uniform = is_uniform(std::vector{instr.index});
    } else if (instr.kind == InstrKind::Reduce && along_reduced) {
      uniform = true;
    } else if (instr.kind == InstrKind::Scan && along_reduced) {
      uniform = false;
    } else {
      uniform = uniform && use(instr.index) == LaneUse::Uniform;
    }
    uniform_.push_back(uniform);
  }
}

Expr Lanes::spread(const Expr& index) const {
  return index.substitute([&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::Axis || atom.id != axis_) return std::nullopt;
    const Expr vectors = ceil_div(extent_ + (shift_ == 0 ? 0 : lanes_ - 1), lanes_);
    return Expr::axis(kVectorAxis, vectors) * lanes_ + Expr::axis(kLaneAxis, lanes_) - shift_;
  });
}

bool Lanes::varies(const Expr& spread_index) const {
  bool found = false;
  spread_index.for_each_atom([&](const Atom& atom) {
    found |= atom.kind == AtomKind::Axis ? atom.id == kLaneAxis : atom.kind == AtomKind::Loaded && !is_uniform(atom.id);
  });
  return found;
}

LaneUse Lanes::use(const Expr& index) const {
  const Expr lanes = spread(index);
  if (!varies(lanes)) return LaneUse::Uniform;
  return varies(lanes - Expr::axis(kLaneAxis, lanes_)) ? LaneUse::Scattered : LaneUse::Contiguous;
}

bool Lanes::is_uniform(const std::vector<Expr>& guard) const {
  // A value is negative exactly when its floored quotient is.
  return std::ranges::none_of(guard, [&](const Expr& test) { return varies(floor_div(spread(test), lanes_)); });
}

bool Lanes::starts_at_multiple(const Expr& index, int elements) const {
  return is_multiple(spread(index) - Expr::axis(kLaneAxis, lanes_), elements);
}

}  // namespace flyback

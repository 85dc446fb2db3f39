#include "schedule/vector_access.h"

#include <algorithm>
#include <optional>

#include "ir/kernel_builder.h"

namespace flyback {
namespace {

// A vector that is partly out of range goes lane by lane, and holds up its warp. Along this many, few warps meet one.
constexpr std::int64_t kLongAxisVectors = 64;

bool is_long(const Lanes& lanes) { return lanes.extent().hint() >= kLongAxisVectors * lanes.count(); }

// Whether a test holds for all of a vector's lanes or none, or else for those on one side of a bound.
bool suits_vectors(const Lanes& lanes, const Expr& test) {
  if (lanes.is_uniform(std::vector{test})) return true;
  return is_long(lanes) && (lanes.use(test) == LaneUse::Contiguous || lanes.use(-test) == LaneUse::Contiguous);
}

// Calls visit(buffer, index, guard, is_write) for each load and write that an axis moves.
template <class Visit>
void for_each_moving_access(const Kernel& kernel, const Visit& visit) {
  const Dependence dependence(kernel);
  const auto moves = [&](const Expr& index) {
    return !kernel.has_reduced_axes() || (dependence.axes(index) & dependence.reduced_axes()) != 0;
  };
  for (const Instr& instr : kernel.body) {
    if (instr.kind == InstrKind::Load && moves(instr.index)) visit(instr.buffer, instr.index, instr.guard, false);
  }
  for (const Write& write : kernel.writes) {
    if (moves(write.index)) visit(write.buffer, write.index, std::vector<Expr>(), true);
  }
}

// Lanes that go alone cost more than single threads do, since neighbouring threads then no longer touch neighbouring
// bytes.
double access_cost(const Kernel& kernel, const Specialisation& parameters, const Lanes& lanes) {
  const int count = lanes.count();
  // Unaligned loads are no reason to take lanes that would each be stored alone.
  const bool stores_lanes_alone = std::ranges::any_of(kernel.writes, [&](const Write& write) {
    return lanes.use(write.index) != LaneUse::Uniform &&
           vector_piece(lanes, parameters[write.buffer], write.index) == 0;
  });
  double cost = 0;
  for_each_moving_access(kernel, [&](int buffer, const Expr& index, const std::vector<Expr>& guard, bool is_write) {
    const Parameter& pointer = parameters[buffer];
    if (lanes.use(index) == LaneUse::Uniform && lanes.is_uniform(guard)) {
      cost += 1.0 / count;
    } else if (!is_write && !stores_lanes_alone && loads_unaligned(lanes, pointer, index, guard)) {
      cost += 2.5 / count;
    } else if (const int piece = vector_piece(lanes, pointer, index, guard)) {
      cost += (count * bytes_of(pointer.dtype) > kWidestAccess ? 1.1 : 1.0) / piece;
    } else {
      bool divides_by_size = false;
      index.for_each_atom([&](const Atom& atom) { divides_by_size |= !atom.is_size && !atom.right.is_constant(); });
      cost += (pointer.written ? 2.0 : 1.25) + (divides_by_size ? 0.25 : 0);
    }
  });
  return cost;
}

// Where the rows of the access that most needs aligning start, if rows can be shifted at all. A dead lane's coordinate
// is negative, which only an index that is linear in it can take.
std::optional<Expr> start_of_rows(const Kernel& kernel, const Specialisation& parameters, int axis) {
  bool is_linear = kernel.axes[axis].reduced || !kernel.has_reduced_axes();
  for_each_index(kernel, [&](const Expr& index) { is_linear = is_linear && stride_along(index, axis).has_value(); });
  if (!is_linear) return std::nullopt;
  const Dependence dependence(kernel);
  std::optional<Expr> best;
  double most = 0;
  for (const Access& access : accesses_of(kernel)) {
    const Expr start = access.index - kernel.axis(axis);
    bool is_plain = (dependence.axes(start) & dependence.reduced_axes()) == 0;
    start.for_each_atom([&](const Atom& atom) { is_plain &= atom.kind != AtomKind::Loaded; });
    const double weight = access.bytes * (access.is_write ? 4 : 1);
    if (!is_plain || !parameters[access.buffer].assumed.multiple_of_16 || weight <= most) continue;
    best = start;
    most = weight;
  }
  return best;
}

}  // namespace

int vector_piece(const Lanes& lanes, const Parameter& pointer, const Expr& index, const std::vector<Expr>& guard) {
  const int bytes = bytes_of(pointer.dtype);
  if (lanes.count() == 1 || lanes.use(index) != LaneUse::Contiguous) return 0;
  if (!std::ranges::all_of(guard, [&](const Expr& test) { return suits_vectors(lanes, test); })) return 0;
  int piece = pointer.assumed.multiple_of_16 ? std::min(lanes.count(), kWidestAccess / bytes) : 1;
  while (piece > 1 && !lanes.starts_at_multiple(index, piece)) piece /= 2;
  return piece > 1 && piece * bytes >= 4 ? piece : 0;
}

bool loads_unaligned(const Lanes& lanes, const Parameter& pointer, const Expr& index, const std::vector<Expr>& guard) {
  // It reads ahead along the axis, so all that lies there must be the kernel's to read, up to some bound.
  const auto is_bound = [&](const Expr& test) {
    return stride_along(test, lanes.axis()) == Expr(-1) && lanes.use(-test) == LaneUse::Contiguous;
  };
  return lanes.count() * bytes_of(pointer.dtype) == kWidestAccess && lanes.count() > 2 &&
         std::ranges::all_of(guard, is_bound) && is_long(lanes) && stride_along(index, lanes.axis()) == Expr(1) &&
         lanes.use(index) == LaneUse::Contiguous && vector_piece(lanes, pointer, index) * 2 < lanes.count();
}

LaneChoice choose_lanes(const Kernel& kernel, const Specialisation& parameters, int axis) {
  const bool one_by_one = axis < 0 || std::ranges::any_of(kernel.writes, &Write::accumulates) || kernel.has_scan();
  if (one_by_one) return {1, 0, 0};
  const std::optional<Expr> start = start_of_rows(kernel, parameters, axis);
  LaneChoice best;
  const auto consider = [&](int count, const Expr& shift) {
    const Lanes lanes(kernel, axis, count, shift);
    if (shift != 0 && !is_long(lanes)) return;
    if (const double cost = access_cost(kernel, parameters, lanes); cost < 0.95 * best.cost)
      best = {count, shift, cost};
  };
  const std::int64_t extent = std::max<std::int64_t>(kernel.axes[axis].extent.hint(), 1);
  for (int count = 1; count <= kMostLanes && count <= extent; count *= 2) {
    consider(count, 0);
    // In this form the start cancels, and leaves a plain multiple.
    if (start && !is_multiple(*start, count)) consider(count, *start - floor_div(*start, count) * count);
  }
  return best;
}

}  // namespace flyback

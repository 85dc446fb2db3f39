#include "schedule/cuda_schedule.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "schedule/axes.h"
#include "support/text.h"

namespace flyback {
namespace {

using Form = CudaSchedule::Form;

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr int kMostLanes = 8;
constexpr int kWidestAccess = 16;  // bytes
// With this many bytes of loads in flight for each thread, half-full multiprocessors hide memory's latency.
constexpr int kBytesInFlight = 32;
// The elements of a row that a thread can hold in registers from pass to pass.
constexpr int kResidentElements = 32;
// The threads that a multiprocessor needs to be busy.
constexpr std::int64_t kBusyThreads = 1024;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

int power_of_two(std::int64_t wanted, int least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp<std::int64_t>(wanted, least, most))));
}

// Calls visit(buffer, index, guard) for each load and write that an axis moves.
template <class Visit>
void for_each_moving_access(const Kernel& kernel, const Visit& visit) {
  const Dependence dependence(kernel);
  const auto moves = [&](const Expr& index) {
    return !kernel.has_reduced_axes() || (dependence.axes(index) & dependence.reduced_axes()) != 0;
  };
  for (const Instr& instr : kernel.body) {
    if (instr.kind == InstrKind::Load && moves(instr.index)) visit(instr.buffer, instr.index, instr.guard);
  }
  for (const Write& write : kernel.writes) {
    if (moves(write.index)) visit(write.buffer, write.index, std::vector<Expr>());
  }
}

// Roughly the memory instructions for each point. Lanes that go alone cost more than single threads do, since
// neighbouring threads then no longer touch neighbouring bytes.
double access_cost(const Kernel& kernel, const Specialisation& parameters, int axis, int count) {
  const Lanes lanes(kernel, axis, count);
  double cost = 0;
  for_each_moving_access(kernel, [&](int buffer, const Expr& index, const std::vector<Expr>& guard) {
    const Parameter& pointer = parameters[buffer];
    if (lanes.use(index) == LaneUse::Uniform && lanes.is_uniform(guard)) {
      cost += 1.0 / count;
    } else if (const int piece = vector_piece(lanes, count, pointer, index, guard)) {
      cost += (count * bytes_of(pointer.dtype) > kWidestAccess ? 1.1 : 1.0) / piece;
    } else {
      bool divides_by_size = false;
      index.for_each_atom([&](const Atom& atom) { divides_by_size |= !atom.is_size && !atom.right.is_constant(); });
      cost += (pointer.written ? 2.0 : 1.25) + (divides_by_size ? 2 : 0);
    }
  });
  return cost;
}

struct LaneChoice {
  int lanes = 1;
  double cost = std::numeric_limits<double>::infinity();
};

LaneChoice choose_lanes(const Kernel& kernel, const Specialisation& parameters, int axis) {
  LaneChoice best;
  const bool one_by_one = axis < 0 || std::ranges::any_of(kernel.writes, &Write::accumulates) || kernel.has_scan();
  if (one_by_one) return {1, 0};
  for (int count = 1; count <= kMostLanes && count <= std::max<std::int64_t>(kernel.axes[axis].extent.hint(), 1);
       count *= 2) {
    const double cost = access_cost(kernel, parameters, axis, count);
    if (cost < 0.95 * best.cost) best = {count, cost};
  }
  return best;
}

// Along a pointwise kernel's rows, or along all its points where rows end within a vector.
void choose_pointwise_lanes(CudaSchedule& s, const Specialisation& parameters) {
  const LaneChoice by_rows = choose_lanes(s.kernel, parameters, s.vector_axis);
  s.lanes = by_rows.lanes;
  if (s.kernel.axes.size() < 2 || is_multiple(s.kernel.axes.back().extent, kMostLanes)) return;
  Kernel flat = flatten_axes(s.kernel, 0, static_cast<int>(s.kernel.axes.size()));
  if (const LaneChoice whole = choose_lanes(flat, parameters, 0); whole.cost < 0.9 * by_rows.cost) {
    s.kernel = std::move(flat);
    s.vector_axis = 0;
    s.lanes = whole.lanes;
  }
}

// Enough vectors at once to keep memory busy, if there is the work for it.
int unroll_for_latency(const CudaSchedule& s, int bytes_in_flight) {
  const double points =
      static_cast<double>(std::max<std::int64_t>((s.kernel.points(false) * s.kernel.points(true)).hint(), 1));
  double loaded = 0;
  for (const Access& access : accesses_of(s.kernel)) loaded += access.is_write ? 0 : access.bytes;
  const double per_vector = std::max(loaded / points, 2.0) * s.lanes;
  return power_of_two(static_cast<std::int64_t>(bytes_in_flight / per_vector), 1, s.lanes > 1 ? 4 : 16);
}

void schedule_pointwise(CudaSchedule& s, const Specialisation& parameters, std::int64_t busy) {
  choose_pointwise_lanes(s, parameters);
  const std::int64_t vectors = s.steps(false).hint();
  s.unroll = std::min(unroll_for_latency(s, kBytesInFlight), power_of_two(vectors / (4 * busy), 1, 8));
  s.is_small = vectors < busy;
  s.plain_threads = s.is_small ? 128 : 256;
}

void schedule_tiles(CudaSchedule& s, const Specialisation& parameters) {
  int narrowest = 8;
  for (const Parameter& p : parameters) {
    if (p.kind == Parameter::Kind::Pointer) narrowest = std::min(narrowest, std::max(bytes_of(p.dtype), 2));
  }
  // A large body is repeated for each element of a thread's tile, so it gets a smaller one.
  const int most = std::min(kWidestAccess / narrowest, s.kernel.body.size() > 24 ? 4 : 8);
  const auto side = [&](int axis) {
    int count = most;
    while (!is_multiple(s.kernel.axes[axis].extent, count)) count /= 2;
    return count;
  };
  s.lanes = side(s.vector_axis);
  s.unroll = side(s.transposed_axis);
  s.plain_threads = kTileSide * kTileSide;
}

void schedule_rows(CudaSchedule& s, std::int64_t busy) {
  const std::int64_t rows = s.steps(false).hint();
  const Expr length = s.steps(true);
  const std::int64_t vectors = std::max<std::int64_t>(length.hint(), 1);
  const bool scans = s.kernel.has_scan();
  const int most_held = std::min(kResidentElements / s.lanes, 16);
  s.is_small = rows * vectors <= 2 * busy;
  s.resident = length.is_constant() && vectors <= std::int64_t{most_held} * kMostThreads && !scans;

  int unroll = scans || s.is_small ? 1 : std::min(unroll_for_latency(s, 2 * kBytesInFlight), most_held);
  std::int64_t threads = divide_up(vectors, unroll);
  if (!s.resident && threads > 256) {
    // Wider blocks than this wait longer at their ends, and pay only where rows are few or too long for the cache.
    const bool wide = rows * 256 < busy || Dependence(s.kernel).passes() > 1;
    threads = power_of_two(wide ? divide_up(threads, scans ? 1 : 2) : 256, 256, kMostThreads);
  }
  // A short row's threads should still cover a 32-byte sector between them.
  threads = std::max(threads, std::min<std::int64_t>(vectors, divide_up(16, s.lanes)));
  s.reduced_threads = threads <= kWarp
                          ? power_of_two(threads, 1, kWarp)
                          : static_cast<int>(std::min<std::int64_t>(divide_up(threads, kWarp) * kWarp, kMostThreads));
  if (!length.is_constant()) s.reduced_threads = std::max(s.reduced_threads, kWarp);
  const std::int64_t steps = divide_up(vectors, s.reduced_threads);
  s.unroll = static_cast<int>(s.resident ? steps : std::min<std::int64_t>(unroll, steps));
  s.plain_threads = s.reduced_threads > kWarp ? 1 : 128 / s.reduced_threads;
}

void schedule_columns(CudaSchedule& s, std::int64_t busy) {
  constexpr int kThreads = 256;
  const std::int64_t columns = std::max<std::int64_t>(s.steps(false).hint(), 1);
  const Expr length = s.steps(true);
  const std::int64_t rows = std::max<std::int64_t>(length.hint(), 1);
  const int unroll = std::min(unroll_for_latency(s, 2 * kBytesInFlight), 8);
  // Threads go down a column only as far as it takes to fill the card, and keep 32 elements side by side.
  const int most_down = kThreads / power_of_two(std::min<std::int64_t>(columns, kWarp / s.lanes), 1, kWarp);
  const std::int64_t wanted = std::min(divide_up(2 * busy, columns), divide_up(rows, std::min(unroll, 4)));
  s.reduced_threads = power_of_two(wanted, 1, most_down);
  s.plain_threads = kThreads / s.reduced_threads;
  const std::int64_t steps = divide_up(rows, s.reduced_threads);
  s.resident = length.is_constant() && steps <= std::min(kResidentElements / s.lanes, 16);
  s.unroll = static_cast<int>(s.resident ? steps : std::min<std::int64_t>(unroll, steps));
}

}  // namespace

bool CudaSchedule::is_ragged() const { return lanes > 1 && !is_multiple(kernel.axes[vector_axis].extent, lanes); }

Expr CudaSchedule::steps_along(int axis) const {
  const int side = form == Form::Tiles ? kTileSide : 1;
  const int step = axis == vector_axis ? lanes * side : axis == transposed_axis ? unroll * side : 1;
  return ceil_div(kernel.axes[axis].extent, step);
}

Expr CudaSchedule::steps(bool reduced) const {
  Expr count = 1;
  for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
    if (kernel.axes[axis].reduced == reduced) count *= steps_along(axis);
  }
  return count;
}

Expr CudaSchedule::blocks() const {
  if (form == Form::Tiles) return steps(false);
  return ceil_div(steps(false), plain_threads * (form == Form::Pointwise ? unroll : 1));
}

int vector_piece(const Lanes& lanes, int count, const Parameter& pointer, const Expr& index,
                 const std::vector<Expr>& guard) {
  const int bytes = bytes_of(pointer.dtype);
  if (count == 1 || lanes.use(index) != LaneUse::Contiguous || !lanes.is_uniform(guard)) return 0;
  int piece = pointer.assumed.multiple_of_16 ? std::min(count, kWidestAccess / bytes) : 1;
  while (piece > 1 && !lanes.starts_at_multiple(index, piece)) piece /= 2;
  return piece > 1 && piece * bytes >= 4 ? piece : 0;
}

CudaSchedule schedule_for_cuda(const Kernel& kernel, const Specialisation& parameters, const Target& target) {
  const AccessPattern pattern = access_pattern(kernel);
  const std::int64_t busy = kBusyThreads * target.multiprocessors;
  CudaSchedule s;
  s.kernel = kernel;
  s.vector_axis = pattern.vector_axis;
  if (kernel.has_reduced_axes()) {
    s.form = kernel.axes[s.vector_axis].reduced ? Form::Rows : Form::Columns;
    s.lanes = choose_lanes(kernel, parameters, s.vector_axis).lanes;
    (s.form == Form::Rows ? schedule_rows : schedule_columns)(s, busy);
  } else if (pattern.transposed_axis >= 0 && !std::ranges::any_of(kernel.writes, &Write::accumulates)) {
    s.form = Form::Tiles;
    s.transposed_axis = pattern.transposed_axis;
    schedule_tiles(s, parameters);
  } else {
    schedule_pointwise(s, parameters, busy);
  }
  return s;
}

std::string to_string(const CudaSchedule& s) {
  static constexpr const char* kForms[] = {"pointwise", "transposed tiles", "rows", "columns"};
  std::string text = concat(kForms[static_cast<int>(s.form)], ", ", s.unroll, " x ", s.lanes, " elements a thread");
  if (s.kernel.has_reduced_axes())
    text += concat(", ", s.reduced_threads, " threads a result, ", s.resident ? "resident" : "looped");
  return text;
}

}  // namespace flyback

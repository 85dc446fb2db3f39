#include "schedule/cuda_schedule.h"

#include <algorithm>
#include <array>

#include "schedule/axes.h"
#include "schedule/candidates.h"
#include "schedule/vector_access.h"
#include "support/rounding.h"
#include "support/text.h"

namespace flyback {
namespace {

using Form = CudaSchedule::Form;

constexpr int kWarp = 32;
// With this many bytes of loads in flight for each thread, half-full multiprocessors hide memory's latency.
constexpr int kBytesInFlight = 32;
// The threads that a multiprocessor needs to be busy.
constexpr std::int64_t kBusyThreads = 1024;
// A kernel that moves less than this is over in a few microseconds, so its start is worth overlapping.
constexpr double kBriefBytes = 16 << 20;
// One that hardly writes, as a product of one row, gains up to here.
constexpr double kBriefReadBytes = 240 << 20;

// Factors on what the cost model would choose.
struct Leaning {
  double depth = 1;       // a thread's share of the work
  double width = 1;       // a block's threads
  bool is_plain = false;  // no clusters, and no rows in shared memory
};
constexpr std::array<Leaning, kCandidates> kLeanings{{{}, {2, 1}, {0.5, 1}, {1, 2}, {1, 0.5}, {1, 1, true}}};

// Whether a loop over the rows would have to run more than once.
bool reads_rows_again(const Kernel& kernel) {
  const Dependence dependence(kernel);
  const auto is_later = [&](const Write& write) {
    return dependence.varies_in_pass(write) && dependence.depth(write) > 0;
  };
  std::size_t later_reductions = 0;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    later_reductions += kernel.body[id].kind == InstrKind::Reduce && dependence.depth(id) > 1 ? 1 : 0;
  }
  return later_reductions > exp_sums_of(kernel).size() || std::ranges::any_of(kernel.writes, is_later);
}

class Scheduler {
 public:
  // `threads` is 0 unless the block's size is given.
  Scheduler(const Specialisation& parameters, const Target& target, Leaning leaning, int threads)
      : parameters_(parameters),
        target_(target),
        busy_(kBusyThreads * target.multiprocessors),
        leaning_(leaning),
        given_threads_(threads) {}

  CudaSchedule schedule(const Kernel& kernel) && {
    const AccessPattern pattern = access_pattern(kernel);
    s_.kernel = kernel;
    s_.vector_axis = pattern.vector_axis;
    if (keeps_partial_sums(kernel)) {
      schedule_sweep();
    } else if (kernel.has_reduced_axes()) {
      s_.form = kernel.axes[s_.vector_axis].reduced ? Form::Rows : Form::Columns;
      const LaneChoice choice = choose_lanes(kernel, parameters_, s_.vector_axis);
      s_.lanes = choice.lanes;
      s_.shift = choice.shift;
      if (s_.form == Form::Columns) {
        schedule_columns();
      } else if (!stage_short_rows()) {
        schedule_rows();
      }
    } else if (pattern.transposed_axis >= 0 && !std::ranges::any_of(kernel.writes, &Write::accumulates)) {
      s_.form = Form::Tiles;
      s_.transposed_axis = pattern.transposed_axis;
      schedule_tiles();
    } else {
      schedule_pointwise();
    }
    s_.starts_early = given_threads_ == 0 && target_.compute_capability >= 90 && is_brief(kernel);
    return std::move(s_);
  }

 private:
  [[nodiscard]] bool is_brief(const Kernel& kernel) const {
    double bytes = 0;
    double written = 0;
    for (const Access& access : accesses_of(kernel)) {
      bytes += access.bytes;
      written += access.is_write ? access.bytes : 0;
    }
    const bool only_reads = s_.form == Form::Rows && 1000 * written < bytes;
    return bytes < (only_reads ? kBriefReadBytes : kBriefBytes);
  }

  [[nodiscard]] int block_of(int threads) const {
    return given_threads_ > 0 ? given_threads_ : scaled(threads, leaning_.width);
  }

  // Enough vectors at once to keep memory busy, if there is the work for it.
  [[nodiscard]] int unroll_for_latency(int bytes_in_flight) const {
    const double points =
        static_cast<double>(std::max<std::int64_t>((s_.kernel.points(false) * s_.kernel.points(true)).hint(), 1));
    double loaded = 0;
    for (const Access& access : accesses_of(s_.kernel)) loaded += access.is_write ? 0 : access.bytes;
    const double per_vector = std::max(loaded / points, 2.0) * s_.lanes;
    return scaled(power_above(static_cast<std::int64_t>(bytes_in_flight / per_vector), 1, s_.lanes > 1 ? 4 : 16),
                  leaning_.depth);
  }

  // Along a pointwise kernel's rows, or along all its points where rows end within a vector.
  void choose_pointwise_lanes() {
    const LaneChoice by_rows = choose_lanes(s_.kernel, parameters_, s_.vector_axis);
    s_.lanes = by_rows.lanes;
    s_.shift = by_rows.shift;
    if (s_.kernel.axes.size() < 2 || is_multiple(s_.kernel.axes.back().extent, kMostLanes)) return;
    Kernel flat = flatten_axes(s_.kernel, 0, static_cast<int>(s_.kernel.axes.size()));
    if (const LaneChoice whole = choose_lanes(flat, parameters_, 0); whole.cost < 0.9 * by_rows.cost) {
      s_.kernel = std::move(flat);
      s_.vector_axis = 0;
      s_.lanes = whole.lanes;
      s_.shift = whole.shift;
    }
  }

  void schedule_pointwise() {
    choose_pointwise_lanes();
    const std::int64_t vectors = s_.steps(false).hint();
    s_.unroll = std::min(unroll_for_latency(kBytesInFlight), power_above(vectors / (4 * busy_), 1, 8));
    s_.is_small = vectors < busy_;
    s_.plain_threads = block_of(s_.is_small ? 128 : 256);
  }

  void schedule_tiles() {
    int narrowest = 8;
    for (const Parameter& p : parameters_) {
      if (p.kind == Parameter::Kind::Pointer) narrowest = std::min(narrowest, std::max(bytes_of(p.dtype), 2));
    }
    // A large body is repeated for each element of a thread's tile, so it gets a smaller one.
    const int most = std::min(kWidestAccess / narrowest, s_.kernel.body.size() > 24 || leaning_.depth < 1 ? 4 : 8);
    const auto side = [&](int axis) {
      int count = most;
      while (!is_multiple(s_.kernel.axes[axis].extent, count)) count /= 2;
      return count;
    };
    s_.lanes = side(s_.vector_axis);
    s_.unroll = side(s_.transposed_axis);
    s_.plain_threads = kTileSide * kTileSide;
  }

  // Rows that are too short and odd for vectors lie end to end, so a block moves its own as one run of vectors.
  bool stage_short_rows() {
    constexpr std::int64_t kLongestRow = 512;
    constexpr int kElementsForThread = 24;
    constexpr int kMostBytes = 32 << 10;
    Kernel& kernel = s_.kernel;
    if (leaning_.is_plain || kernel.axes.size() != 2 || kernel.axes[0].reduced || kernel.has_scan()) return false;
    const Expr& length = kernel.axes[1].extent;
    const std::int64_t elements = length.constant();
    if (!length.is_constant() || elements > kLongestRow || kernel.axes[0].extent.hint() * elements < 8 * busy_)
      return false;
    const int threads = power_above(divide_up(elements, scaled(kElementsForThread, leaning_.depth)), 1, kWarp);
    const int rows = std::max(block_of(128) / threads, kMostLanes);

    const Expr dense = kernel.axis(0) * length + kernel.axis(1);
    std::vector<int> staged;
    std::int64_t bytes = 0;
    const std::vector<Access> accesses = accesses_of(kernel);
    for (const Access& access : accesses) {
      const Parameter& pointer = parameters_[access.buffer];
      const int element = bytes_of(pointer.dtype);
      const auto is_other_use = [&](const Access& other) {
        return other.buffer == access.buffer && (other.index != dense || other.is_guarded);
      };
      if (std::ranges::any_of(accesses, is_other_use) || std::ranges::count(staged, access.buffer) > 0) continue;
      if (!pointer.assumed.multiple_of_16 || rows * elements * element % kWidestAccess != 0) continue;
      if (elements * element % (kWidestAccess / 2) == 0) return false;
      staged.push_back(access.buffer);
      bytes += rows * elements * element;
    }
    if (staged.empty() || bytes > kMostBytes || std::ranges::any_of(kernel.writes, &Write::accumulates)) return false;

    const Expr in_block = mod(kernel.axis(0), rows) * length + kernel.axis(1);
    const auto redirect = [&](auto& access) {
      if (std::ranges::count(staged, access.buffer) > 0) access.index = in_block;
    };
    std::ranges::for_each(kernel.body, redirect);
    std::ranges::for_each(kernel.writes, redirect);
    s_.staged = std::move(staged);
    s_.lanes = 1;
    s_.shift = 0;
    s_.reduced_threads = threads;
    s_.plain_threads = rows;
    s_.unroll = static_cast<int>(divide_up(elements, threads));
    s_.resident = true;
    return true;
  }

  // The blocks that share a row: enough to hold it if it is read twice, and to fill the card if rows are few.
  [[nodiscard]] int cluster_for(std::int64_t rows, std::int64_t vectors, int most_held, bool is_reread) const {
    constexpr int kLeastVectorsForBlock = 1024;
    if (leaning_.is_plain || s_.kernel.has_scan() || vectors < 2 * kLeastVectorsForBlock) return 1;
    const int most = largest_cluster(target_);
    std::int64_t blocks = std::min(2 * target_.multiprocessors / rows, vectors / kLeastVectorsForBlock);
    if (is_reread && vectors > std::int64_t{most_held} * kMostThreads / 2) {
      blocks = std::max(blocks, divide_up(vectors, std::int64_t{most_held} * block_of(256)));
    }
    return power_above(blocks, 1, most);
  }

  void schedule_rows() {
    const std::int64_t rows = std::max<std::int64_t>(s_.steps(false).hint(), 1);
    const Expr length = s_.steps(true);
    const bool scans = s_.kernel.has_scan();
    const bool is_reread = reads_rows_again(s_.kernel);
    const std::int64_t whole = std::max<std::int64_t>(length.hint(), 1);
    int most_held = scaled(std::min(kResidentElements / s_.lanes, 16), leaning_.depth);
    // A cluster waits on each exchange, which fewer and fuller threads do less often. Masks leave no registers for
    // that.
    const bool needs_cluster = !leaning_.is_plain && largest_cluster(target_) > 1 && whole > most_held * kMostThreads;
    if (needs_cluster && is_reread && s_.lanes == kMostLanes && !s_.is_ragged() && leaning_.depth <= 1) most_held *= 2;
    s_.is_small = rows * whole <= 2 * busy_;
    s_.cluster = cluster_for(rows, whole, most_held, is_reread);
    const std::int64_t vectors = divide_up(whole, s_.cluster);
    // A cluster's blocks must all find room at once, which the largest ones may not.
    const int most_threads = given_threads_ > 0 ? given_threads_ : s_.cluster > 1 ? kMostThreads / 2 : kMostThreads;
    // A dynamic length costs a second, looped body.
    s_.resident = (length.is_constant() || (is_reread && !s_.is_small)) && !scans &&
                  vectors <= std::int64_t{most_held} * (is_reread || s_.is_small ? most_threads : 256);

    const int in_flight = s_.cluster > 1 && is_reread ? kBytesInFlight : 2 * kBytesInFlight;
    const int unroll = scans || s_.is_small ? 1 : std::min(unroll_for_latency(in_flight), most_held);
    std::int64_t threads = divide_up(vectors, s_.cluster > 1 && !s_.is_small ? std::max(unroll, most_held) : unroll);
    if (!s_.resident && threads > 256) {
      // Wider blocks than this wait longer at their ends, and pay only where rows are few or too long for the cache.
      const bool wide = rows * s_.cluster * 256 < busy_ || is_reread;
      threads = block_of(power_above(wide ? divide_up(threads, scans ? 1 : 2) : 256, 256, kMostThreads));
    }
    // A short row's threads should still cover a 32-byte sector between them.
    threads = std::max(threads, std::min<std::int64_t>(vectors, divide_up(16, s_.lanes)));
    // A dynamic row may grow.
    if (!length.is_constant()) threads = std::max<std::int64_t>(threads, rows < busy_ ? kWarp : 8);
    if (s_.cluster > 1) threads = std::max<std::int64_t>(threads, kWarp);
    if (threads > kWarp && given_threads_ > 0) threads = given_threads_;
    s_.reduced_threads =
        threads <= kWarp ? power_above(threads, 1, kWarp)
                         : static_cast<int>(std::min<std::int64_t>(divide_up(threads, kWarp) * kWarp, most_threads));
    const std::int64_t steps = divide_up(vectors, s_.reduced_threads);
    s_.unroll = static_cast<int>(s_.resident ? steps : std::min<std::int64_t>(unroll, steps));
    s_.plain_threads = s_.sharers() > kWarp ? 1 : block_of(128) / s_.reduced_threads;
  }

  void schedule_sweep() {
    const RowSweep sweep = row_sweep_for(s_.kernel.points(true).constant());
    s_.form = Form::Rows;
    s_.vector_axis = static_cast<int>(s_.kernel.axes.size()) - 1;
    s_.lanes = kMostLanes;
    s_.unroll = sweep.unroll;
    s_.reduced_threads = sweep.threads;
    s_.resident = true;
    s_.pieces = std::ranges::max(s_.kernel.writes, {}, &Write::pieces).pieces;
  }

  void schedule_columns() {
    const std::int64_t columns = std::max<std::int64_t>(s_.steps(false).hint(), 1);
    const Expr length = s_.steps(true);
    const std::int64_t rows = std::max<std::int64_t>(length.hint(), 1);
    const int unroll = std::min(2 * unroll_for_latency(2 * kBytesInFlight), 8);
    // Threads go down a column only as far as it takes to fill the card, and keep 32 elements side by side. Where so
    // few blocks would each take many steps, they are larger and keep 8.
    const bool is_narrow = given_threads_ == 0 && columns * s_.lanes <= 1024 && rows >= 256;
    const int threads = is_narrow ? (rows >= 512 ? kMostThreads : 512) : block_of(256);
    const int across = power_above(std::min<std::int64_t>(columns, (is_narrow ? 8 : kWarp) / s_.lanes), 1, kWarp);
    const std::int64_t wanted = std::min(divide_up(2 * busy_, columns), divide_up(rows, std::min(unroll, 4)));
    s_.reduced_threads = power_above(wanted, 1, threads / across);
    s_.plain_threads = is_narrow ? std::max(across, kWarp / s_.reduced_threads) : threads / s_.reduced_threads;
    const std::int64_t steps = divide_up(rows, s_.reduced_threads);
    s_.resident = length.is_constant() && steps <= std::min(kResidentElements / s_.lanes, 16);
    s_.unroll = static_cast<int>(s_.resident ? steps : std::min<std::int64_t>(unroll, steps));
  }

  const Specialisation& parameters_;
  const Target& target_;
  std::int64_t busy_;
  Leaning leaning_;
  int given_threads_;
  CudaSchedule s_;
};

}  // namespace

bool CudaSchedule::is_ragged() const {
  return lanes > 1 && (shift != 0 || !is_multiple(kernel.axes[vector_axis].extent, lanes));
}

Expr CudaSchedule::steps_along(int axis) const {
  const int side = form == Form::Tiles ? kTileSide : 1;
  const int step = axis == vector_axis ? lanes * side : axis == transposed_axis ? unroll * side : 1;
  return ceil_div(kernel.axes[axis].extent + (axis == vector_axis && shift != 0 ? lanes - 1 : 0), step);
}

Expr CudaSchedule::steps(bool reduced) const {
  Expr count = 1;
  for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
    if (kernel.axes[axis].reduced == reduced) count *= steps_along(axis);
  }
  return count;
}

Expr CudaSchedule::blocks() const {
  if (pieces > 0) return pieces;
  if (form == Form::Tiles) return steps(false);
  return ceil_div(steps(false), plain_threads * (form == Form::Pointwise ? unroll : 1)) * cluster;
}

RowSweep row_sweep_for(std::int64_t columns) {
  constexpr int kResidentThreads = 576;  // which leaves each over a hundred registers
  constexpr int kMostBlocks = 16;
  const auto unroll = static_cast<int>(divide_up(columns, kResidentThreads * kMostLanes));
  const auto threads = static_cast<int>(divide_up(columns, std::int64_t{unroll} * kMostLanes * kWarp) * kWarp);
  return {unroll, threads, std::min(kResidentThreads / threads, kMostBlocks)};
}

std::map<int, int> exp_sums_of(const Kernel& kernel) {
  std::map<int, int> sums;
  if (!proves_le(1, kernel.points(true))) return sums;
  const std::vector<Instr>& body = kernel.body;
  const auto is = [&](int id, Op op) { return body[id].kind == InstrKind::Apply && body[id].op == op; };
  const auto reduces = [&](int id, Reduction how) {
    return body[id].kind == InstrKind::Reduce && body[id].reduction == how;
  };
  for (int id = 0; id < std::ssize(body); ++id) {
    if (!reduces(id, Reduction::Sum) || body[id].type != DType::Float32) continue;
    const int power = body[id].operands[0];
    if (!is(power, Op::Exp) || !is(body[power].operands[0], Op::Sub)) continue;
    const std::vector<int>& terms = body[body[power].operands[0]].operands;
    if (reduces(terms[1], Reduction::Max) && body[terms[1]].operands[0] == terms[0]) sums[terms[1]] = id;
  }
  return sums;
}

int largest_cluster(const Target& target) {
  if (target.compute_capability < 90) return 1;
  return target.compute_capability < 110 ? 16 : 8;
}

CudaSchedule schedule_for_cuda(const Kernel& kernel, const Specialisation& parameters, const Target& target,
                               int candidate) {
  return Scheduler(parameters, target, kLeanings.at(candidate), 0).schedule(kernel);
}

CudaSchedule schedule_as_part(const Kernel& kernel, const Specialisation& parameters, const Target& target,
                              int threads) {
  return Scheduler(parameters, target, {.is_plain = true}, threads).schedule(kernel);
}

std::string to_string(const CudaSchedule& s) {
  static constexpr const char* kForms[] = {"pointwise", "transposed tiles", "rows", "columns"};
  std::string text = concat(kForms[static_cast<int>(s.form)], ", ", s.unroll, " x ", s.lanes, " elements a thread");
  if (s.kernel.has_reduced_axes())
    text += concat(", ", s.sharers(), " threads a result, ", s.resident ? "resident" : "looped");
  if (s.cluster > 1) text += concat(", clusters of ", s.cluster);
  if (s.pieces > 0) text += ", with column sums";
  if (s.shift != 0) text += ", shifted";
  if (!s.staged.empty()) text += ", staged";
  return text;
}

}  // namespace flyback

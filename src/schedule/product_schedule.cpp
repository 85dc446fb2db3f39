#include "schedule/product_schedule.h"

#include <algorithm>

#include "support/text.h"

namespace flyback {
namespace {

constexpr int kStepBytes = 128;  // of each row, in one stage
constexpr int kMostSharedBytes = 227 * 1024;
// Two such blocks share a multiprocessor, so the next kernel can start while this one ends.
constexpr int kHalfOfSharedBytes = 113 * 1024;
constexpr int kMostStages = 12;
constexpr int kFewestStages = 3;

// An H100's rates, in bytes or multiply-adds for each cycle.
constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kProductsPerCycle = 2048;
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 4800;
constexpr double kMostBytesPerCycleOfBlock = 56;
constexpr double kMemoryBytesPerCycle = 1700;
constexpr double kStartCycles = 3500;
constexpr double kSplitCycles = 1200;

std::int64_t parts(std::int64_t all, std::int64_t each) { return (all + each - 1) / each; }

class Estimator {
 public:
  Estimator(const ProductWork& work, const Target& target) : w_(work), multiprocessors_(target.multiprocessors) {}

  // Fills in all but the first four fields. False if the schedule cannot be had.
  bool complete(ProductSchedule& s) const {
    if (w_.across_b && width(s) % 64 != 0) return false;
    if (w_.promotes && s.columns > (w_.instructions == 0 && s.rows == 128 ? 192 : 128)) return false;
    if (s.split > 1 && (s.sharers > 1 || w_.is_grouped || s.split > steps())) return false;
    if (s.sharers > 1 && (w_.rows <= (w_.is_grouped ? 4 : 1) * s.rows || s.rows < 128)) return false;
    s.loaded_rows = s.rows;
    while (!w_.across_a && s.rows == 64 && s.loaded_rows > 16 && w_.most_rows <= s.loaded_rows / 2) s.loaded_rows /= 2;
    const bool is_small = s.rows == 64 && s.columns <= 128 && !w_.promotes;
    s.resident = is_small ? 2 : 1;
    // An instruction must fit in the registers that a thread starts with, which a fourth warpgroup cuts to 128.
    s.finishers = s.rows == 128 && s.columns <= 192 && w_.instructions > 0 && !w_.calls_out && !w_.promotes ? 7 : 3;
    if (s.finishers == 7 && s.columns > 128) {
      s.multiplier_registers = 168;
      s.helper_registers = 88;
    } else if (w_.promotes && s.columns > 128) {
      s.multiplier_registers = 232;
      s.helper_registers = 40;
    }
    s.stages = kMostStages;
    while (s.shared_bytes() > (is_small ? kHalfOfSharedBytes : kMostSharedBytes)) {
      if (--s.stages < kFewestStages) return false;
    }
    s.prefetched_steps = is_small ? s.stages : 0;
    s.microseconds = cycles(s) / kCyclesPerMicrosecond;
    return true;
  }

 private:
  [[nodiscard]] int width(const ProductSchedule& s) const { return w_.is_paired ? s.columns / 2 : s.columns; }
  [[nodiscard]] std::int64_t steps() const { return parts(w_.depth_bytes, kStepBytes); }

  [[nodiscard]] double cycles(const ProductSchedule& s) const {
    std::int64_t across = 0;
    double columns = 0;
    for (const std::int64_t part : w_.columns) {
      across += parts(part, width(s));
      columns += static_cast<double>(part);
    }
    // Groups are uneven, and so end anywhere in a tile.
    const std::int64_t tall = s.rows * s.sharers;
    const std::int64_t down = w_.is_grouped ? std::max(parts(w_.batches * (w_.rows + tall / 2), tall), std::min(w_.batches, w_.most_rows))
                                            : w_.batches * parts(w_.rows, tall);
    const std::int64_t blocks = down * s.sharers * across * s.split;
    const auto waves = static_cast<double>(parts(blocks, multiprocessors_));
    const auto busy = static_cast<double>(std::min<std::int64_t>(blocks, multiprocessors_));

    const double stage_bytes = (s.loaded_rows + s.columns) * kStepBytes;
    const double fetched = (static_cast<double>(std::min<std::int64_t>(w_.rows, s.rows)) + 1.0 * s.columns / s.sharers) * kStepBytes;
    const double multiplying = s.rows * s.columns * 64 / kProductsPerCycle;
    const double reading = (s.rows / 64.0 * (64 + s.columns) * kStepBytes + stage_bytes) / kSharedBytesPerCycle;
    const double loading = fetched / std::min(kMostBytesPerCycleOfBlock, kL2BytesPerCycle / busy);
    const double step = std::max({multiplying, reading, loading}) + 0.1 * (reading + loading);

    const double results = 1.0 * s.loaded_rows * width(s);
    const double tile = step * static_cast<double>(parts(steps(), s.split)) + 150 + 2.0 * s.columns;
    const double finishing = results * std::max(w_.instructions, 4.0) / 128;
    const double weights = static_cast<double>(w_.batches * w_.depth_bytes) * columns * (w_.is_paired ? 2 : 1);
    return kStartCycles + (s.split > 1 ? kSplitCycles : 0) + finishing +
           std::max(waves * tile + (waves - 1) * std::max(finishing * (s.finishers == 7 ? 1.4 : 2.4) - tile, 0.0), weights / kMemoryBytesPerCycle);
  }

  const ProductWork& w_;
  int multiprocessors_;
};

}  // namespace

// As in the header, whose sum the generated source checks.
int ProductSchedule::shared_bytes() const {
  const int tiles = stages * (loaded_rows + columns) * kStepBytes + loaded_rows * columns * (2 + 4 * (split - 1));
  return tiles + (rows - loaded_rows) * kStepBytes + (2 * stages + 3) * 8;
}

std::vector<ProductSchedule> schedules_for_product(const ProductWork& work, const Target& target) {
  const Estimator estimator(work, target);
  std::vector<ProductSchedule> all;
  for (const int rows : {128, 64}) {
    for (int columns = 256; columns >= (work.is_paired ? 64 : 32); columns -= work.is_paired ? 64 : 32) {
      for (const auto& [sharers, split] : {std::pair{2, 1}, {1, 1}, {1, 2}, {1, 4}, {1, 8}}) {
        if (ProductSchedule s{rows, columns, sharers, split}; estimator.complete(s)) all.push_back(s);
      }
    }
  }
  std::ranges::stable_sort(all, {}, &ProductSchedule::microseconds);
  return all;
}

std::string to_string(const ProductSchedule& s) {
  return concat("wgmma, tiles of ", s.loaded_rows, " x ", s.columns, ", ", s.stages, " stages",
                s.sharers > 1 ? concat(", B shared by ", s.sharers, " blocks") : "",
                s.split > 1 ? concat(", depth split over ", s.split, " blocks") : "");
}

}  // namespace flyback

#include "schedule/product_schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/rounding.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr int kMostSharedBytes = 227 * 1024;
// Two such blocks share a multiprocessor, so the next kernel can start while this one ends.
constexpr int kHalfOfSharedBytes = 113 * 1024;
constexpr int kMostStages = 12;
constexpr int kFewestStages = 3;

// As measured on an H100, in nanoseconds or for each one. A step is one stage's products.
constexpr double kStartTime = 1900;
constexpr double kStepTimeOfResult = 2.65 / 128;
constexpr double kLeastStepTime = 150;  // of one block, whose products wait for each other
constexpr double kSharedBytes = 220;    // that a multiprocessor's tensor cores and copy engine move together
constexpr double kMemoryBytes = 2950;
constexpr double kMemoryBytesWithRoomLeft = 2700;  // for a second block on each multiprocessor
constexpr double kMemoryLatency = 1400;            // under load
constexpr double kInstructions = 190;              // of single threads, on a multiprocessor
constexpr double kLoadTime = 700;
constexpr double kStreamsTime = 2700;  // in its place, for several: as in the gradient of SwiGLU
constexpr double kPromotionTime = 30;
constexpr double kClusterTime = 400;
constexpr double kBytesBetweenBlocks = 30;

class Estimator {
 public:
  Estimator(const ProductWork& work, const Target& target) : w_(work), multiprocessors_(target.multiprocessors) {}

  // Fills in all but the first four fields. False if the schedule cannot be had.
  bool complete(ProductSchedule& s) const {
    if (w_.across_b && width(s) % 64 != 0) return false;
    if (w_.promotes && s.columns > (w_.epilogue.instructions == 0 && s.rows == 128 ? 192 : 128)) return false;
    if (s.split > 1 && (s.sharers > 1 || w_.groups != Groups::None || s.split > steps())) return false;
    if (s.sharers > 1 && (w_.rows <= (w_.groups == Groups::OfRows ? 4 : 1) * s.rows || s.rows < 128)) return false;
    s.loaded_rows = s.rows;
    while (!w_.across_a && s.rows == 64 && s.loaded_rows > 16 && w_.most_rows <= s.loaded_rows / 2) s.loaded_rows /= 2;
    const bool is_small = s.rows == 64 && s.columns <= 128 && !w_.promotes;
    s.resident = is_small ? 2 : 1;
    // An instruction must fit in the registers that a thread starts with, which a fourth warpgroup cuts to 128.
    s.finishers =
        s.rows == 128 && s.columns <= 192 && w_.epilogue.instructions > 0 && !w_.calls_out && !w_.promotes ? 7 : 3;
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
    s.microseconds = nanoseconds(s) / 1000;
    return true;
  }

 private:
  [[nodiscard]] int width(const ProductSchedule& s) const { return w_.is_paired ? s.columns / 2 : s.columns; }
  [[nodiscard]] std::int64_t steps() const { return divide_up(w_.depth_bytes, kStepBytes); }

  [[nodiscard]] std::int64_t bytes_of_b() const {
    return w_.batches * w_.depth_bytes * std::reduce(w_.columns.begin(), w_.columns.end()) * (w_.is_paired ? 2 : 1);
  }

  // Groups are uneven, and so end anywhere in a tile.
  [[nodiscard]] std::int64_t tiles_down(std::int64_t tall) const {
    if (w_.groups != Groups::OfRows) return w_.batches * divide_up(w_.rows, tall);
    return std::max(divide_up(w_.batches * (w_.rows + tall / 2), tall), std::min(w_.batches, w_.most_rows));
  }

  [[nodiscard]] double nanoseconds(const ProductSchedule& s) const {
    std::int64_t across = 0;
    for (const std::int64_t part : w_.columns) across += divide_up(part, width(s));
    const std::int64_t blocks = tiles_down(s.rows * s.sharers) * s.sharers * across * s.split;
    // A cluster needs neighbouring multiprocessors, and large ones leave some of those over.
    const int usable = s.split > 2 ? multiprocessors_ * 10 / 11 : multiprocessors_;
    const auto waves = static_cast<double>(divide_up(blocks, std::max(usable, 1)));
    const auto own_steps = static_cast<double>(divide_up(steps(), s.split));

    const double reading = (s.rows / 64.0 * (64 + s.columns) + s.loaded_rows + s.columns) * kStepBytes / kSharedBytes;
    // The chip is held to its power, so reading costs time even where it hides behind the products.
    const double busy = 0.8 * std::max(s.rows * s.columns * kStepTimeOfResult, reading) + 0.24 * reading;
    const double step = busy * (s.sharers > 1 ? 0.99 : 1) + (w_.promotes ? kPromotionTime : 0);
    // With few rows, B comes from memory and not from L2.
    const double latency = std::max(kLeastStepTime, w_.rows <= 256 ? kMemoryLatency / s.stages : 0);
    const double epilogue = s.loaded_rows * width(s) * std::max(w_.epilogue.instructions, 2.0) / kInstructions;
    const double rounds =
        std::ceil(s.loaded_rows * width(s) / (8.0 * 32 * s.finishers * w_.epilogue.vectors_in_flight));
    const double waits = (w_.epilogue.loads > 0 ? rounds : 0) + (w_.epilogue.loads_columns ? 1 : 0);
    const double wait = w_.epilogue.streams > 1 ? kStreamsTime : kLoadTime;
    const double finishing = epilogue * (s.finishers > 3 ? 1.4 : 2.2) + waits * wait / s.resident;
    const double tile = std::max(own_steps * step + 100 + s.columns + epilogue / 2, finishing);
    const double multiplying = std::max(waves * tile, std::ceil(waves / s.resident) * own_steps * latency);
    const double bytes = static_cast<double>(bytes_of_b() + w_.batches * w_.depth_bytes * w_.rows) + w_.epilogue_bytes;
    const bool leaves_room = s.resident > 1 && blocks <= multiprocessors_;
    const double streaming = bytes / (leaves_room ? kMemoryBytesWithRoomLeft : kMemoryBytes);
    const double joining = waves * (s.split - 1) * s.loaded_rows * s.columns * 4 / kBytesBetweenBlocks;
    // Neither limit is reached while the other is near.
    const double working = std::pow(std::pow(multiplying, 6) + std::pow(streaming, 6), 1.0 / 6);
    return kStartTime + working + epilogue + joining + (s.sharers * s.split > 1 ? kClusterTime : 0);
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

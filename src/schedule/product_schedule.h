// How Hopper's matrix product (flyback/matmul.cuh) cuts its work into tiles, and how long that takes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/template_products.h"
#include "plan/target.h"

namespace flyback {

inline constexpr int kStepBytes = 128;  // of each row, in one stage

struct EpilogueCost {
  double instructions = 0;     // for each result, roughly as the GPU counts them; 0 if TMA stores the tile
  int loads = 0;               // that each row waits for
  int streams = 0;             // those of them that are as large as the product, and so come from memory
  bool loads_columns = false;  // once for each tile
  int vectors_in_flight = 4;   // of a thread
};

// One launch, at typical sizes.
struct ProductWork {
  std::int64_t batches = 1;
  std::int64_t rows = 1;       // of each batch
  std::int64_t most_rows = 1;  // that it can ever have
  std::int64_t depth_bytes = 1;
  std::vector<std::int64_t> columns;  // of each part
  bool across_a = false;              // these are as in the header
  bool across_b = false;
  bool is_paired = false;
  Groups groups = Groups::None;  // the sizes above are then those of one group, and it counts as a batch
  bool promotes = false;
  EpilogueCost epilogue;      // the heaviest part's
  double epilogue_bytes = 0;  // that all the parts write, and read besides the operands
  bool calls_out = false;     // the epilogue may assert, and a kernel with such a call cannot trade registers
};

struct ProductSchedule {
  int rows = 128;
  int columns = 128;
  int sharers = 1;
  int split = 1;
  int loaded_rows = 128;
  int stages = 4;
  int finishers = 3;
  int resident = 1;  // the blocks that fit on a multiprocessor
  int prefetched_steps = 0;
  int multiplier_registers = 0;
  int helper_registers = 0;
  double microseconds = 0;

  [[nodiscard]] int threads() const { return 2 * rows + 32 * (finishers + 1); }
  [[nodiscard]] int shared_bytes() const;
};

// Every schedule that suits the work, the quickest first.
std::vector<ProductSchedule> schedules_for_product(const ProductWork& work, const Target& target);

std::string to_string(const ProductSchedule& schedule);

}  // namespace flyback

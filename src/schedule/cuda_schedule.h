// How a kernel's points are dealt to a GPU's threads. Plain arithmetic, so it needs no GPU.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/loop.h"
#include "plan/specialisation.h"

namespace flyback {

// A thread works on `unroll` vectors of `lanes` neighbours along the vector axis at a time.
struct CudaSchedule {
  enum class Form : std::uint8_t {
    Pointwise,
    Tiles,    // pointwise; a thread's vectors are neighbours along the transposed axis, so it transposes in registers
    Rows,     // the lanes, and a result's neighbouring threads, lie along the reduced axes
    Columns,  // the lanes and neighbouring threads lie along the results
  };
  Form form = Form::Pointwise;
  Kernel kernel;  // perhaps with its axes flattened
  int vector_axis = -1;
  int transposed_axis = -1;
  int lanes = 1;
  Expr shift;  // see LaneChoice
  int unroll = 1;
  int plain_threads = 1;    // of a block, over the axes that are not reduced
  int reduced_threads = 1;  // of a block, that share one result
  int cluster = 1;          // the blocks that share one result
  // One step covers the reduced axes, so values stay in registers from pass to pass. Longer dynamic rows are looped.
  bool resident = false;
  bool is_small = false;  // the card is not full, so latency counts for more than registers
  bool starts_early = false;
  int pieces = 0;           // if set, this many blocks take the rows in turn, and each keeps sums of their columns
  std::vector<int> staged;  // buffers whose rows pass through shared memory; `kernel` indexes the block's own there

  [[nodiscard]] int sharers() const { return reduced_threads * cluster; }
  [[nodiscard]] int block_threads() const { return plain_threads * reduced_threads; }
  [[nodiscard]] bool is_ragged() const;            // the vector axis may end within a vector
  [[nodiscard]] Expr steps_along(int axis) const;  // its extent, in vectors or in tiles
  [[nodiscard]] Expr steps(bool reduced) const;
  [[nodiscard]] Expr blocks() const;
};

inline constexpr int kMostThreads = 1024;  // of a block
// The elements of a row that a thread can hold in registers from pass to pass.
inline constexpr int kResidentElements = 32;
// A block of the Tiles form is this many threads on a side.
inline constexpr int kTileSide = 16;

// The block of a kernel that keeps partial sums. All of them must be resident at once, or the last would trail.
struct RowSweep {
  int unroll = 1;
  int threads = 0;
  int resident_blocks = 0;  // on a multiprocessor
};
RowSweep row_sweep_for(std::int64_t columns);

// Each sum(exp(x - max(x))), by its Max. A looped row gets both in one pass.
std::map<int, int> exp_sums_of(const Kernel& kernel);

// The most blocks that may share a row: 1 before Hopper.
int largest_cluster(const Target& target);

// Candidate 0 is the cost model's choice, and the others lean away from it, each in one direction.
CudaSchedule schedule_for_cuda(const Kernel& kernel, const Specialisation& parameters, const Target& target,
                               int candidate = 0);

// For a block of exactly `threads`, in a launch that others share.
CudaSchedule schedule_as_part(const Kernel& kernel, const Specialisation& parameters, const Target& target,
                              int threads);

std::string to_string(const CudaSchedule& schedule);

}  // namespace flyback

// How a kernel's points are dealt to a GPU's threads. Plain arithmetic, so it needs no GPU.
#pragma once

#include <string>

#include "ir/loop.h"
#include "plan/specialisation.h"
#include "schedule/access_pattern.h"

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
  int unroll = 1;
  int plain_threads = 1;    // of a block, over the axes that are not reduced
  int reduced_threads = 1;  // that share one result
  bool resident = false;    // one step covers the reduced axes, so values stay in registers from pass to pass
  bool is_small = false;    // the card is not full, so latency counts for more than registers

  [[nodiscard]] int block_threads() const { return plain_threads * reduced_threads; }
  [[nodiscard]] bool is_ragged() const;            // the vector axis may end within a vector
  [[nodiscard]] Expr steps_along(int axis) const;  // its extent, in vectors or in tiles
  [[nodiscard]] Expr steps(bool reduced) const;
  [[nodiscard]] Expr blocks() const;
};

// A block of the Tiles form is this many threads on a side.
inline constexpr int kTileSide = 16;

CudaSchedule schedule_for_cuda(const Kernel& kernel, const Specialisation& parameters, const Target& target);

// How many elements one instruction can move for this access: 0 if each lane must go alone.
int vector_piece(const Lanes& lanes, int count, const Parameter& pointer, const Expr& index,
                 const std::vector<Expr>& guard = {});

std::string to_string(const CudaSchedule& schedule);

}  // namespace flyback

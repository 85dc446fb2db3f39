// How a kernel runs on the CPU: its loops, its vectors and its work items. Plain arithmetic, with no text.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/loop.h"
#include "plan/specialisation.h"
#include "schedule/access_pattern.h"

namespace flyback {

enum class CpuLoops : std::uint8_t {
  Pointwise,
  Transposed,   // pointwise, by tiles
  Rows,         // lanes lie along a reduced axis
  Columns,      // lanes lie along another axis, and each vector makes its passes in registers
  ColumnTiles,  // the same, but each pass sweeps a run of vectors, so that memory is read in long stretches
  ShortRows,    // rows are transposed into tiles and run as Columns, so that each lane has a row to itself
};

// A place that a later step will access, and that the processor's own prefetcher would not fetch in time.
struct Prefetch {
  int buffer = -1;
  Expr index;
};

// One sweep over the reduced axes. A kernel without any has none.
struct CpuPass {
  std::vector<int> reduces;
  std::vector<int> checks;
  std::vector<int> writes;
  std::vector<int> kept;  // costly values that it leaves in scratch for a later pass
  std::vector<Prefetch> prefetches;
  int cost = 0;  // roughly, in instructions for each vector
};

// An axis that work items divide among themselves, `step` points to each.
struct ItemAxis {
  int axis = -1;
  std::int64_t step = 1;
};

struct CpuSchedule {
  CpuLoops loops = CpuLoops::Pointwise;
  int vector_bytes = 16;
  int lanes = 1;
  int vector_axis = -1;
  int transposed_axis = -1;  // along which a tiled access is contiguous in memory
  int unroll = 1;            // of a pointwise loop

  // By instruction: its type, or i32 for an i64 that always fits, since one 64-bit vector halves the lanes.
  std::vector<DType> held;
  DType index_type = DType::Int32;  // of an index that is computed for each lane

  std::vector<ItemAxis> item_axes;  // outermost first
  std::vector<int> serial_axes;     // looped over inside an item, since writes may collide along them
  std::int64_t longest_run = 0;     // the most neighbouring items that are done in one sweep; 0 for any number

  std::vector<CpuPass> passes;
  std::vector<int> final_checks;  // those that belong to no pass
  std::vector<int> final_writes;
  std::vector<Prefetch> tail_prefetches;  // made by the first pass, if there is one, for each part of a vector

  // Places in scratch, in bytes.
  std::map<int, Expr> kept_values;  // by instruction
  std::map<int, Expr> load_tiles;   // by instruction
  std::map<int, Expr> write_tiles;  // by write
  std::int64_t tile_pitch = 0;      // in elements
  Expr kept_index;                  // of a point's kept values

  Expr work = 1;
  Expr grain = 1;
  Expr scratch_bytes;
};

// Candidate 0 is the cost model's choice, and each other one departs from it in some way.
CpuSchedule cpu_schedule(const Kernel& kernel, const Specialisation& parameters, CpuIsa isa, int candidate = 0);

// Short rows want loops that would not serve long ones. So a large kernel whose rows have a dynamic length that is
// expected to be short gets a second body, which runs where `length` is at most `longest`.
struct ShortCase {
  Expr length;  // a symbol
  std::int64_t longest = 0;
  Kernel kernel;  // in which the symbol has that bound
};
std::optional<ShortCase> short_case(const Kernel& kernel, CpuIsa isa, int candidate = 0);

// The type in which an Apply works: that in which it holds its result, or for a comparison its wider operand.
DType working_type(const Kernel& kernel, const CpuSchedule& schedule, int instr);

// How far `index` moves from lane to lane, if that is one small constant. Its lanes then need no 64-bit arithmetic.
std::optional<std::int64_t> lane_step(const Kernel& kernel, const Lanes& lanes, int axis, const Expr& index);

// The instructions whose values a pass, or what follows the last one, must have.
std::vector<int> needs_of(const Kernel& kernel, const CpuPass& pass);
std::vector<int> final_needs_of(const Kernel& kernel, const CpuSchedule& schedule);

// Such as "rows, 3 passes, 1 kept, 8 lanes".
std::string to_string(const CpuSchedule& schedule);

}  // namespace flyback

// Loop IR: one kernel, as a nest of axes and a straight line of scalar instructions that says what to compute at each
// point. It leaves the order of the points, and the number of passes over the reduced axes, to the back end.
//
// Axis K is the atom iK, and the Loaded atom vK is the value of instruction K, a CheckIndex. Values have one of the
// five compute types: bool, i32, i64, f32 and f64.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/draw.h"
#include "ir/op.h"
#include "plan/expr.h"
#include "plan/target.h"

namespace flyback {

struct Axis {
  Expr extent;
  bool reduced = false;

  friend bool operator==(const Axis&, const Axis&) = default;
};

enum class InstrKind : std::uint8_t {
  Constant,      // `value`
  Index,         // the i64 value of `index`
  Test,          // whether `index` >= 0
  Random,        // what `draw` gives at the position `index`; only in GPU kernels
  Supplied,      // the `storage` value number `value` of those that a template gives at each point; see Task
  Load,          // the `storage` element at `index` of `buffer`; 0 where the guard fails
  Apply,         // `op`
  Convert,       // operand 0 as `type`, as in C; a float out of an integer's range gives an unspecified value
  Round,         // operand 0 as `storage` would hold it: rounded to half precision, or wrapped to 8 or 16 bits
  CheckIndex,    // as in the graph, with the extent `index`; 0, and no error, where the guard fails
  CheckDivisor,  // integer operand 0; an error if it is 0 where the guard holds; only in CPU kernels
  Reduce,        // `reduction` of operand 0 over all the reduced axes; for the Arg forms `index` is a point's position
  Scan,          // the running `reduction` along the one reduced axis; a kernel has at most one, and then no Reduce
};

struct Instr {
  InstrKind kind = InstrKind::Constant;
  DType type = DType::Float32;
  std::vector<int> operands;  // earlier instructions

  Op op = Op::Neg;
  Reduction reduction = Reduction::Sum;
  DType storage = DType::Other;
  Scalar value;
  int buffer = -1;
  bool wraps = false;
  Expr index;
  std::vector<Expr> guard;  // holds where all are >= 0; where it fails, `index` may be anything and is not accessed
  std::shared_ptr<const Draw> draw;
};

// Rounds `value` to `storage` and writes it, or if `accumulates` combines it by `reduction` with what is there. A write
// whose index depends on no reduced axis happens once for each point of the other axes, and its value depends on no
// reduced axis either. Only an index with a Loaded atom, or an accumulating write, may name one place twice.
//
// A kernel may read a buffer that it writes, but then only at the index that it writes, and it sees the old value: such
// a write depends on reduced axes only if it belongs to the last pass (see Dependence).
struct Write {
  int buffer = -1;
  DType storage = DType::Float32;
  Expr index;
  int value = -1;
  bool accumulates = false;
  Reduction reduction = Reduction::Sum;
  // If set, the index names a point of the one reduced axis, and the values are summed over the other axes into this
  // many rows of partial sums, which lie end to end. Only a GPU's kernels have such writes; see schedule/column_sums.h.
  int pieces = 0;
};

struct Kernel {
  Device device = Device::Cpu;
  std::vector<Axis> axes;  // at most 64; none is a kernel of one point
  std::vector<Instr> body;
  std::vector<Write> writes;

  [[nodiscard]] Expr axis(int id) const { return Expr::axis(id, axes[static_cast<std::size_t>(id)].extent); }
  [[nodiscard]] bool has_reduced_axes() const;
  [[nodiscard]] bool has_scan() const;
  [[nodiscard]] Expr points(bool reduced) const;  // the product of the reduced, or of the other, extents
  [[nodiscard]] std::vector<int> write_numbers() const;
};

bool keeps_partial_sums(const Kernel& kernel);

std::string to_string(const Kernel& kernel);

// Throws an InternalError that names the first illegal instruction.
void verify(const Kernel& kernel);

}  // namespace flyback

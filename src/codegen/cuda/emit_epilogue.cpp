#include "codegen/cuda/emit_epilogue.h"

#include <algorithm>

#include "codegen/cuda/draws.h"
#include "codegen/cuda/region.h"
#include "codegen/cuda/signature.h"
#include "ir/kernel_builder.h"
#include "schedule/hopper_products.h"

namespace flyback::cuda {
namespace {

// GELU's 1 + tanh is most of a busy epilogue, and as a logistic function it takes a third of the instructions.
Kernel with_quick_gelu(Kernel kernel) {
  for (Instr& sum : kernel.body) {
    if (sum.kind != InstrKind::Apply || sum.op != Op::Add || sum.type != DType::Float32) continue;
    for (const int first : {0, 1}) {
      const Instr& one = kernel.body[sum.operands[first]];
      const Instr& other = kernel.body[sum.operands[1 - first]];
      if (one.kind != InstrKind::Constant || one.value != Scalar(1.0)) continue;
      if (other.kind != InstrKind::Apply || other.op != Op::Tanh) continue;
      sum.op = Op::TanhPlusOne;
      sum.operands = other.operands;
      break;
    }
  }
  drop_unused_instructions(kernel);
  return kernel;
}

// Single elements, side by side in a warp, serve rows that vectors cannot.
CudaSchedule schedule_of(const Specialised& epilogue) {
  const Kernel& kernel = epilogue.kernel;
  const Lanes vectors(kernel, kColumnAxis, kMostLanes);
  const bool takes_vectors = is_multiple(kernel.axes[kColumnAxis].extent, kMostLanes) &&
                             std::ranges::all_of(kernel.writes, [&](const Write& write) {
                               return vector_piece(vectors, epilogue.parameters[write.buffer], write.index) > 0;
                             });
  CudaSchedule s;
  s.form = CudaSchedule::Form::Columns;
  s.kernel = with_quick_gelu(kernel);
  s.kernel.axes[kRowAxis].reduced = true;  // which is how that form knows the axis that a thread goes along
  s.vector_axis = kColumnAxis;
  s.lanes = takes_vectors ? kMostLanes : 1;
  s.unroll = cost_of_epilogue(kernel).vectors_in_flight * (takes_vectors ? 1 : 2);
  return s;
}

// The values that are the same down a column, and that the rows use.
std::vector<int> used_in_all_rows(const Kernel& kernel) {
  const std::vector<bool> varies = varies_by_row(kernel);
  std::vector<int> used;
  for (std::size_t id = 0; id < varies.size(); ++id) {
    if (varies[id]) std::ranges::copy(inputs_of(kernel.body[id]), std::back_inserter(used));
  }
  for (const Write& write : kernel.writes) std::ranges::copy(inputs_of(write), std::back_inserter(used));
  std::erase_if(used, [&](int id) { return varies[id]; });
  return used;
}

}  // namespace

void write_epilogue(CodeWriter& code, const std::string& name, const Specialised& epilogue) {
  const CudaSchedule s = schedule_of(epilogue);
  Divisors divisors(false);
  RegionWriter writer(code, s, epilogue.parameters, divisors);
  std::vector<std::string> formals = declare(epilogue.parameters, false);
  formals.insert(formals.begin(), "const Product::Staged& tile");
  code.line();
  code.open("FB_INLINE void ", name, "(", join(formals), ")");
  name_sizes(code, epilogue.parameters);
  open_streams(code, s.kernel);
  code.line("constexpr int U = ", s.unroll, ", V = ", s.lanes, ";");
  code.line("#pragma unroll 1");
  code.open("for (int column = tile.first_column<V>(); column < tile.end_column(); column += tile.kColumnStep<V>)");
  code.line("const index i0 = tile.corner.matrix, i2 = tile.corner.column + column;");
  writer.write({false, s.lanes > 1, {}, false, {}}, {used_in_all_rows(s.kernel), {}, {}});
  code.line("#pragma unroll 1");
  code.open("for (int top = tile.first_row<V>(); top < tile.rows; top += U * tile.row_step<V>())");
  code.line("const auto [i1, live, products] = tile.vectors<index, U, V>(top, column);");
  writer.supply([](int number) { return concat("products[", number, "]"); }, true);
  Work work;
  work.writes = s.kernel.write_numbers();
  writer.write({true, s.lanes > 1, "live[u]", false, {}}, work);
  code.close();
  code.close();
  code.close();
}

}  // namespace flyback::cuda

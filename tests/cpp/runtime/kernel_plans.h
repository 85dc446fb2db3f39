// The plans of a declared kernel, written by hand.
#pragma once

#include <memory>
#include <string>

#include "runtime/plan_builder.h"

namespace flyback {

// scale(x[M, N] with any strides, alpha) -> out[M, N], for N from 4. It assumes that x is aligned, that its strides are
// a multiple of 16 and 1, and that N fits in 32 bits. Each block has 8 bytes of scratch memory.
inline std::shared_ptr<const Plan> scaling_plan(DType dtype, bool makes_output) {
  PlanBuilder b{{}, Device::Cuda, dtype};
  const Expr rows = b.symbol();
  const Expr columns = b.symbol();
  const TensorRef x = b.input({rows, columns}, {b.symbol(), b.symbol()});
  const Expr alpha = b.symbol(Interval().low);
  b.plan.inputs.push_back({Binding::Kind::Real, -1, alpha});
  const TensorRef out = makes_output ? b.allocate({rows, columns}) : b.input({rows, columns}, {b.symbol(), 1});
  b.plan.input_names = {"x", "alpha", "out"};
  b.plan.input_names.resize(b.plan.inputs.size());
  b.dtype = DType::UInt8;
  const Expr tiles = ceil_div(columns, 65536);
  const TensorRef scratch = b.allocate({8 * rows * tiles});
  Launch& launch = b.launch({pointer_to(x, {.multiple_of_16 = true}),
                             pointer_to(out, {}, true),
                             size_of(x.layout.strides[0], {.multiple_of_16 = true}),
                             size_of(x.layout.strides[1], {.equal_to_1 = true}),
                             size_of(out.layout.strides[0]),
                             size_of(columns, {.fits_32_bits = true}),
                             {{Parameter::Kind::Real, DType::Float32, false, {}}, {-1, alpha}},
                             pointer_to(scratch, {}, true)},
                            rows, "a cubin for " + to_string(dtype));
  launch.grid_y = tiles;
  b.release(scratch);
  b.plan.declared = {to_string(dtype), {{columns - 4, "N >= 4"}}};
  return makes_output ? b.finish({out}) : b.finish();
}

}  // namespace flyback

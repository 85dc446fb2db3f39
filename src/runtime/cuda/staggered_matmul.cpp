#include "runtime/cuda/staggered_matmul.h"

#include <array>
#include <numeric>

namespace flyback {
namespace {

constexpr std::int64_t kAlignment = 8;  // half-precision elements
// Each set of rows reads all of b again, which needs this many rows in all to pay.
constexpr std::int64_t kFewestRows = 384;
constexpr std::int64_t kFewestColumns = 4096;

bool has_aligned_runs(const GpuMatrix& matrix, int along) {
  return matrix.strides[along] == 1 && matrix.sizes[along] % kAlignment == 0 &&
         matrix.strides[1 - along] % kAlignment == 0 && matrix.address % 16 == 0;
}

}  // namespace

bool is_worth_staggering(const MatMulOperands& whole) {
  const GpuMatrix& out = whole.out;
  return is_half(whole.dtype) && out.sizes.size() == 2 && out.strides[0] % kAlignment != 0 &&
         out.sizes[0] >= kFewestRows && out.sizes[1] >= kFewestColumns && whole.bias == 0 && out.address % 16 == 0 &&
         has_aligned_runs(whole.a, 1) && has_aligned_runs(whole.b, 0);
}

void stagger(const MatMulOperands& whole, const std::function<void(const MatMulOperands&)>& multiply) {
  const std::int64_t rows = whole.out.sizes[0];
  const std::int64_t columns = whole.out.sizes[1];
  const std::int64_t depth = whole.a.sizes[1];
  const std::int64_t out_stride = whole.out.strides[0];
  const std::int64_t bytes = bytes_of(whole.dtype);

  const auto part = [&](std::int64_t first_row, std::int64_t step, std::int64_t first_column, std::int64_t width) {
    using Pair = std::array<std::int64_t, 2>;
    const std::int64_t height = (rows - first_row + step - 1) / step;
    const Pair out_sizes{height, width};
    const Pair out_strides{out_stride * step, 1};
    const Pair a_sizes{height, depth};
    const Pair a_strides{whole.a.strides[0] * step, 1};
    const Pair b_sizes{depth, width};
    MatMulOperands operands = whole;
    operands.out = {whole.out.address + (first_row * out_stride + first_column) * bytes, out_sizes, out_strides};
    operands.a = {whole.a.address + first_row * whole.a.strides[0] * bytes, a_sizes, a_strides};
    operands.b = {whole.b.address + first_column * whole.b.strides[1] * bytes, b_sizes, whole.b.strides};
    multiply(operands);
  };

  const std::int64_t period = kAlignment / std::gcd(out_stride, kAlignment);
  const std::int64_t width = (columns - kAlignment + 1) / kAlignment * kAlignment;
  for (std::int64_t row = 0; row < period; ++row) {
    part(row, period, (kAlignment - row * out_stride % kAlignment) % kAlignment, width);
  }
  part(0, 1, 0, kAlignment);
  part(0, 1, width, columns - width);
}

}  // namespace flyback

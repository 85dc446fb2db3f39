#include "runtime/convolution_shape.h"

#include <algorithm>

#include "support/error.h"

namespace flyback {

ConvolutionShape::ConvolutionShape(const Convolution& convolution, const TensorInfo& out, const TensorInfo& input,
                                   const TensorInfo& filters)
    : groups(convolution.groups),
      rank(static_cast<int>(input.sizes.size())),
      dtype(input.dtype),
      transposed(convolution.transposed) {
  FLYBACK_ASSERT((rank == 4 || rank == 5) && groups > 0, "a convolution of rank ", rank, " in ", groups, " groups");
  const auto read_sizes = [&](const TensorInfo& tensor, Sizes& sizes) {
    FLYBACK_ASSERT(std::ssize(tensor.sizes) == rank && tensor.dtype == dtype, "a convolution's operands differ");
    std::ranges::copy(tensor.sizes, sizes.begin());
    const Sizes strides = strides_of(sizes);
    for (int dim = 0; dim < rank; ++dim) {
      FLYBACK_ASSERT(sizes[dim] == 1 || tensor.strides[dim] == strides[dim], "sizes [", join(tensor.sizes),
                     "] with strides [", join(tensor.strides), "] are not channels-last");
    }
  };
  read_sizes(filters, filter_sizes);
  read_sizes(input, input_sizes);
  read_sizes(out, out_sizes);
  const auto read_setting = [&](Dims values, Spatial& setting) {
    FLYBACK_ASSERT(std::ssize(values) == rank - 2, "a convolution of rank ", rank, " has [", join(values), "]");
    std::ranges::copy(values, setting.begin());
  };
  read_setting(convolution.stride, stride);
  read_setting(convolution.padding, padding);
  read_setting(convolution.dilation, dilation);
}

ConvolutionShape::Sizes ConvolutionShape::strides_of(const Sizes& sizes) const {
  Sizes strides{0, 1};
  std::int64_t span = sizes[1];
  for (int dim = rank - 1; dim >= 2; --dim) {
    strides[dim] = span;
    span *= sizes[dim];
  }
  strides[0] = span;
  return strides;
}

std::string ConvolutionShape::action() const {
  const auto list = [](Dims values, int count) { return concat("[", join(values.first(count)), "]"); };
  return concat("convolve ", dtype, list(input_sizes, rank), " with ", list(filter_sizes, rank), " (",
                transposed ? "transposed, " : "", "stride ", list(stride, rank - 2), ", padding ",
                list(padding, rank - 2), ", dilation ", list(dilation, rank - 2), ", groups ", groups, ")");
}

}  // namespace flyback

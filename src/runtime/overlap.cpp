#include "runtime/overlap.h"

#include <algorithm>

#include "support/error.h"

namespace flyback {

std::span<const std::size_t> OverlapFinder::find(std::span<const Intake::Entry> inputs,
                                                 std::span<const Reading> readings) {
  extents_.clear();
  found_.clear();
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].kind != Binding::Kind::Tensor) continue;
    const TensorInfo& tensor = readings[input].tensor;
    std::int64_t elements = 1;
    std::int64_t span = 1;
    for (std::size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
      elements *= tensor.sizes[dim];
      span += (tensor.sizes[dim] - 1) * tensor.strides[dim];
    }
    if (elements == 0 || tensor.data == nullptr) continue;
    const auto begin = reinterpret_cast<std::uintptr_t>(tensor.data);
    extents_.push_back({begin, begin + span * bytes_of(tensor.dtype), input, inputs[input].demands.written_by_kernel,
                        span == elements});
  }
  std::ranges::sort(extents_, {}, &Extent::begin);
  for (auto a = extents_.begin(); a != extents_.end(); ++a) {
    for (auto b = a + 1; b != extents_.end() && b->begin < a->end; ++b) {
      if (a->is_written != b->is_written) {
        found_.push_back(a->is_written ? b->input : a->input);
      } else if (a->is_written && a->is_dense && b->is_dense) {
        throw InputError(concat("the graph writes to inputs ", a->input, " and ", b->input,
                                ", which share memory now but did not when it was traced; pass separate tensors"));
      }
    }
  }
  return found_;
}

}  // namespace flyback

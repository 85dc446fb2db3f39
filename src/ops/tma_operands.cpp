#include "ops/tma_operands.h"

#include <utility>

namespace flyback {
namespace {

bool suits_tma(const Site& site, const TensorRef& tensor, int inner) {
  const Layout& layout = tensor.layout;
  const int elements = 16 / bytes_of(site.builder()[tensor.buffer].dtype);
  const int rank = static_cast<int>(layout.sizes.size());
  bool suits = site.tensors().starts_aligned(tensor.buffer) && is_multiple(layout.offset, elements);
  for (int dim = 0; dim < rank; ++dim) {
    const Expr& stride = layout.strides[dim];
    if (dim == inner) {
      suits &= stride == 1;
    } else if (layout.sizes[dim] != 1) {
      suits &= is_multiple(stride, elements) && (stride != 0 || dim < rank - 2);
    }
  }
  return suits;
}

}  // namespace

TensorRef place_for_tma(const Site& site, Value x, const std::optional<TensorRef>& tensor, int inner) {
  TensorRef placed;
  if (tensor && suits_tma(site, *tensor, inner)) {
    placed = *tensor;
  } else {
    Dims order = dim_range(0, x.rank());
    std::swap(order[inner], order.back());
    const NodeId copy = x.builder().store(x.id(), dense_strides(x.sizes(), order));
    placed = {copy, x.builder()[copy].layout()};
  }
  // So that nothing else looks like the dim that memory runs along.
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim != inner && x.size(dim) == 1) placed.layout.strides[dim] = 0;
  }
  return placed;
}

}  // namespace flyback

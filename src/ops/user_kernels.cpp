#include "ops/user_kernels.h"

#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/host_call.h"
#include "ops/site.h"
#include "support/text.h"
#include "triton/user_kernel.h"

namespace flyback {
namespace {

bool leaves_uninitialised(std::string_view op) {
  return op.starts_with("aten.empty") || op.starts_with("aten.new_empty");
}

bool covers(const Layout& view, const Layout& root) {
  return view.offset == 0 && is_dense(view) && is_dense(root) && product(view.sizes) == product(root.sizes);
}

// The part of `base` that a slice_scatter or select_scatter replaces with a value of these sizes.
std::optional<Layout> replaced_part(const Site& site, Layout base, const Shape& sizes) {
  const bool selects = site.node().op == "aten.select_scatter.default";
  const int dim = site.dim("dim", static_cast<int>(base.sizes.size()));
  const char* key = selects ? "index" : "start";
  Expr start = site.has(key) ? site.size(key) : 0;
  if (proves_lt(start, 0)) start += base.sizes[dim];
  if (!proves_le(0, start)) return std::nullopt;
  base.offset += start * base.strides[dim];
  if (selects) {
    base.strides.erase(base.strides.begin() + dim);
  } else {
    base.strides[dim] *= site.size("step");
  }
  base.sizes = sizes;
  return base;
}

}  // namespace

UserKernels::UserKernels(Tensors& tensors) : tensors_(tensors) {
  for (const AtenNode& node : tensors.aten().nodes) {
    if (leaves_uninitialised(node.op)) uninitialised_.insert(node.results.begin(), node.results.end());
  }
}

void UserKernels::require_launchable(const UserKernel& kernel) const {
  const auto need = [&](bool holds, std::string_view fault) {
    if (!holds) throw Declined(concat("the Triton kernel ", kernel.name, " ", fault));
  };
  if (!kernel.obstacle.empty()) throw Declined(kernel.obstacle);
  need(!kernel.tensors.empty(), "takes no tensor");
  for (const UserTensor& tensor : kernel.tensors) {
    const AtenValue& meta = tensors_[tensor.value];
    const int root = tensors_.root_of(tensor.value);
    need(meta.device != Device::Cpu, "needs a GPU, and has a tensor on the CPU");
    need(meta.device == Device::Cuda, "has a tensor on a device that flyback does not compile for");
    need(meta.dtype != DType::Other && !is_float8(meta.dtype),
         "has a tensor of a dtype that flyback does not compute in");
    need(tensors_.is_known(tensors_.layout_within(tensor.value, root)), "has a view whose offset only PyTorch knows");
    need(tensor.result < 0 || !has_repeated_elements(tensors_[root].layout),
         "writes to an input whose elements overlap");
  }
}

// All of the root, since a kernel may reach past the view that it is given.
NodeId UserKernels::working_copy(int value) {
  GraphBuilder& builder = tensors_.builder();
  const int root = tensors_.root_of(value);
  const Buffer whole = tensors_.buffer_for(root);
  const Layout view = tensors_.layout_within(value, root);
  // With the view's own shape, the kernel's result can leave the plan as it is.
  const bool as_view = covers(view, whole.layout);
  const Layout& layout = as_view ? view : whole.layout;
  if (uninitialised_.contains(root)) {
    return builder.fresh_store(builder.undefined(whole.dtype, whole.device, layout.sizes), layout.strides);
  }
  return builder.fresh_store(tensors_.read(as_view ? value : root), layout.strides);
}

TensorRef UserKernels::in_place(int value) {
  const int root = tensors_.root_of(value);
  // An input with no elements may still point into a storage that has some.
  if (tensors_.is_borrowed(root) && !tensors_.is_overwritten(root)) return tensors_.lend(value);
  const TensorRef whole = tensors_.place(tensors_.read(root), tensors_[root].layout.strides);
  Layout layout = tensors_.layout_within(value, root);
  // A copy that only shifts a tensor may be what aligns it.
  if (!is_multiple(whole.layout.offset * bytes_of(tensors_[root].dtype), 16)) return tensors_.lend(value);
  layout.offset += whole.layout.offset;
  return {whole.buffer, std::move(layout)};
}

void UserKernels::lower(int position) {
  GraphBuilder& builder = tensors_.builder();
  const UserKernel& kernel = *tensors_.aten().nodes[position].user_kernel;
  require_launchable(kernel);
  if (kernel.needs_tuning && tensors_.aten().tunes_user_kernels) return add_host_call(tensors_, position, true);

  // Arguments that share memory in eager share it here.
  struct Written {
    NodeId store = -1;
    NodeId result = -1;
  };
  std::map<std::pair<int, int>, Written> written;
  const auto memory_of = [&](const UserTensor& tensor) {
    return std::pair(tensors_.root_of(tensor.value), tensor.storage);
  };
  for (const UserTensor& tensor : kernel.tensors) {
    if (tensor.result >= 0 && !written.contains(memory_of(tensor))) {
      written[memory_of(tensor)].store = working_copy(tensor.value);
    }
  }

  HostCall call{position, std::string(kUserLaunch), true, {}, {}};
  std::vector<NodeId> reads;
  for (const UserTensor& tensor : kernel.tensors) {
    const auto found = written.find(memory_of(tensor));
    TensorRef ref = found == written.end()
                        ? in_place(tensor.value)
                        : TensorRef{found->second.store, tensors_.layout_within(tensor.value, found->first.first)};
    reads.push_back(ref.buffer);
    call.operands.emplace_back(std::move(ref));
  }
  for (int k = 1; k <= std::ssize(written); ++k)
    call.results.push_back({Binding::Kind::Tensor, builder.next_id() + k, {}});
  const NodeId id = builder.call(std::move(call), Device::Cuda, std::move(reads));
  for (auto& [memory, nodes] : written) nodes.result = builder.result_in_place(id, nodes.store);

  for (const UserTensor& tensor : kernel.tensors) {
    if (tensor.result < 0) continue;
    const int root = tensors_.root_of(tensor.value);
    const NodeId result = written.at(memory_of(tensor)).result;
    before_[result] = {root, tensors_.read(root)};
    tensors_.define(tensor.result, builder.strided(result, tensors_.layout_within(tensor.value, root)), tensor.result);
  }
}

bool UserKernels::lower_write_back(const AtenNode& node) {
  if (before_.empty() || (node.op != "aten.slice_scatter.default" && node.op != "aten.select_scatter.default")) {
    return false;
  }
  GraphBuilder& builder = tensors_.builder();
  const Site site(tensors_, node);
  const int base = site.value_of(0);
  const std::optional<TensorRef> source = builder.placement(tensors_.read(site.value_of(1)));
  if (!source || !before_.contains(source->buffer)) return false;

  // The base is the root as the kernel found it, or what writing another of the kernel's views back has given.
  std::optional<TensorRef> whole = builder.placement(tensors_.read(base));
  Before& before = before_.at(source->buffer);
  const bool is_as_found = !whole || whole->buffer != source->buffer;
  if (is_as_found) {
    if (tensors_.root_of(base) != before.root || tensors_.read(before.root) != before.contents) return false;
    whole = {source->buffer, tensors_.layout_within(base, before.root)};
  }
  const std::optional<Layout> part = replaced_part(site, whole->layout, source->layout.sizes);
  if (!part || !same_places(*part, source->layout)) return false;
  // Once the root is written back, a node that still names it means another tensor, which the partitioner found equal.
  if (is_as_found && (base == before.root || covers(whole->layout, tensors_[before.root].layout))) before = {};
  tensors_.define(node.results[0], builder.strided(whole->buffer, whole->layout), node.results[0]);
  return true;
}

}  // namespace flyback

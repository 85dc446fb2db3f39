#include "run/tensor_files.h"

#include <algorithm>
#include <cstring>

#include "bundle/printable.h"
#include "standalone/dl_types.h"

namespace flyback::run {
namespace {

constexpr DLDevice kCpu{kDLCPU, 0};

std::string listed(const std::vector<std::string>& names) {
  return join(names, ", ", [](const std::string& name) { return concat("'", printable(name), "'"); });
}

std::vector<NamedTensor> in_order_of(const v1::Model& model, std::vector<NamedTensor> tensors,
                                     const std::string& path) {
  std::vector<NamedTensor> ordered;
  std::vector<std::string> expected;
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < model.input_count(); ++i) {
    const std::string& name = expected.emplace_back(model.input_name(i));
    const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
    if (found == tensors.end()) {
      missing.push_back(name);
    } else {
      ordered.push_back(std::move(*found));
      tensors.erase(found);
    }
  }
  if (missing.empty() && tensors.empty()) return ordered;
  std::vector<std::string> unknown;
  for (const NamedTensor& tensor : tensors) unknown.push_back(tensor.name);
  std::vector<std::string> faults;
  if (!missing.empty()) faults.push_back("lacks " + listed(missing));
  if (!unknown.empty()) faults.push_back("has the unknown " + listed(unknown));
  throw InputError(concat("expected ", expected.empty() ? "no inputs" : "the inputs " + listed(expected), ", but ",
                          path, " ", join(faults, " and ")));
}

}  // namespace

Inputs::Inputs(const v1::Model& model, const std::string& path) : model_(model), file_(path) {
  for (NamedTensor& tensor : in_order_of(model, read_safetensors(file_.bytes(), path), path)) {
    inputs_.push_back({std::move(tensor), {}, {}});
  }
  views_.resize(inputs_.size());
  for (std::size_t i = 0; i < inputs_.size(); ++i) place(i);
}

void Inputs::restore() {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (model_.input(i).is_written != 0) place(i);
  }
}

void Inputs::place(std::size_t index) {
  auto& [stored, on_cpu, on_gpu] = inputs_[index];
  on_cpu.resize(stored.elements.size() / sizeof(Block) + 1);
  std::memcpy(on_cpu.data(), stored.elements.data(), stored.elements.size());
  file_.evict(stored.elements);
  views_[index] = {.data = on_cpu.data(),
                   .device = kCpu,
                   .ndim = static_cast<std::int32_t>(stored.sizes.size()),
                   .dtype = to_dlpack(stored.dtype),
                   .shape = stored.sizes.data(),
                   .strides = nullptr,
                   .byte_offset = 0};
  const flyback_input_info& input = model_.input(index);
  if (model_.device().device_type == kDLCPU || input.is_integer != 0 || input.is_real != 0) return;
  on_gpu = v1::copy_to(views_[index], model_.device());
  views_[index] = on_gpu.view();
}

void write_results(const std::string& path, const v1::Model& model, const Inputs& inputs,
                   const std::vector<v1::Tensor>& outputs) {
  std::vector<v1::Tensor> copies;
  std::vector<NamedTensor> tensors;
  const auto add = [&](const std::string& name, DLTensor view) {
    if (view.device.device_type != kDLCPU) view = copies.emplace_back(v1::copy_to(view, kCpu)).view();
    NamedTensor tensor{name, from_dlpack(view.dtype), {view.shape, view.shape + view.ndim}, {}};
    std::size_t bytes = bytes_of(tensor.dtype);
    for (const std::int64_t size : tensor.sizes) bytes *= size;
    tensor.elements = {static_cast<const std::byte*>(view.data) + view.byte_offset, bytes};
    tensors.push_back(std::move(tensor));
  };
  for (std::size_t i = 0; i < outputs.size(); ++i) add(model.output_name(i), outputs[i].view());
  for (std::size_t i = 0; outputs.empty() && i < model.input_count(); ++i) {
    if (model.input(i).is_written != 0) add(model.input_name(i), inputs.views()[i]);
  }
  write_safetensors(path, tensors);
}

}  // namespace flyback::run

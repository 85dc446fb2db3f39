#include "bindings/bundle_writer.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/triton_toolchain.h"
#include "bundle/file.h"
#include "export.h"
#include "support/error.h"

namespace flyback {
namespace {

namespace nb = nanobind;

class BundleWriter {
 public:
  BundleWriter(const std::vector<std::string>& targets, nb::handle triton)
      : targets_(export_targets(targets)), triton_(triton_toolchain_of(triton)) {
    if (triton_ && std::ranges::any_of(targets_, [](const Target& it) { return it.compute_capability == 0; })) {
      throw InputError(
          "the option codegen='triton' is for GPUs, and this export is for the CPU: give only targets such as 'sm_90', "
          "or leave the option out");
    }
  }

  // The memory must stay as it is until the bundle is written.
  int add_storage(std::uintptr_t address, std::int64_t bytes, bool is_state) {
    contents_.emplace_back(reinterpret_cast<const std::byte*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
    bundle_.storages.push_back({bytes, is_state});
    return static_cast<int>(contents_.size()) - 1;
  }

  int add_weight(std::string name, DType dtype, std::vector<std::int64_t> sizes, std::vector<std::int64_t> strides,
                 int storage, std::int64_t offset) {
    bundle_.weights.push_back({std::move(name), dtype, std::move(sizes), std::move(strides), storage, offset});
    return static_cast<int>(bundle_.weights.size()) - 1;
  }

  // Takes the contents of `graph`.
  int add_graph(AtenGraph& graph, std::vector<int> weights) {
    graphs_.push_back({std::move(graph), std::move(weights)});
    return static_cast<int>(graphs_.size()) - 1;
  }

  std::vector<std::tuple<int, int, std::string>> write(const std::filesystem::path& path, std::string producer,
                                                       std::vector<std::string> inputs,
                                                       std::vector<std::string> outputs, std::string signature) {
    bundle_.producer = std::move(producer);
    bundle_.inputs = std::move(inputs);
    bundle_.outputs = std::move(outputs);
    bundle_.signature = std::move(signature);
    std::vector<std::tuple<int, int, std::string>> refused;
    for (const RefusedOp& refusal : add_variants(bundle_, graphs_, targets_, triton_)) {
      refused.emplace_back(refusal.graph, refusal.node, refusal.reason);
    }
    if (refused.empty()) write_bundle(path, bundle_, contents_);
    return refused;
  }

 private:
  std::vector<Target> targets_;
  std::shared_ptr<const TritonToolchain> triton_;
  Bundle bundle_;
  std::vector<Bytes> contents_;
  std::vector<ExportedGraph> graphs_;
};

}  // namespace

void bind_bundle_writer(nb::module_& module) {
  nb::class_<BundleWriter>(module, "BundleWriter")
      .def(nb::init<const std::vector<std::string>&, nb::handle>(), nb::arg("targets"),
           nb::arg("triton").none() = nb::none())
      .def("add_storage", &BundleWriter::add_storage)
      .def("add_weight", &BundleWriter::add_weight)
      .def("add_graph", &BundleWriter::add_graph)
      .def("write", &BundleWriter::write, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace flyback

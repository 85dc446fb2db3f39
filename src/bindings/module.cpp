// flyback._core: errors, warnings, and the functions that belong to no class.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "bindings/bernoulli.h"
#include "bindings/bundle_writer.h"
#include "bindings/compiled_graph.h"
#include "bindings/graph_builder.h"
#include "bindings/kernel_writer.h"
#include "bindings/loaded_kernel.h"
#include "bindings/loaded_model.h"
#include "bindings/overrides.h"
#include "bindings/runner.h"
#include "bindings/triton_types.h"
#include "codegen/headers.h"
#include "compile.h"
#include "runtime/counters.h"
#include "runtime/cuda/devices.h"
#include "standalone/library_folders.h"
#include "support/libraries.h"
#include "support/log.h"
#include "toolchain/cache.h"
#include "toolchain/doctor.h"
#include "toolchain/host_compiler.h"
#include "toolchain/nvrtc_process.h"

namespace flyback {
namespace {

// A message may quote a path or a compiler's output, and neither need be UTF-8.
nb::str text_of(std::string_view bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace");
  if (text == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(text);
}

// The latest translator is tried first, so a type must be added after its base.
template <class CppError>
void translate_to(nb::handle type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const CppError& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), text_of(error.what()).ptr());
        }
      },
      type.ptr());
}

template <class CppError>
nb::handle add_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  const nb::handle type = PyErr_NewExceptionWithDoc(concat("flyback.", name).c_str(), doc, base.ptr(), nullptr);
  if (!type.is_valid()) throw nb::python_error();
  module.attr(name) = type;
  translate_to<CppError>(type);
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle error = add_error<Error>(module, "Error", PyExc_RuntimeError, "The base of flyback's errors.");
  const nb::handle input_error =
      add_error<InputError>(module, "InputError", error, "An option, target or input that flyback cannot accept.");
  add_error<FallbackError>(module, "FallbackError", input_error,
                           "An op would be left to PyTorch, and the option fallback='error' forbids that.");
  add_error<ToolchainError>(module, "ToolchainError", error, "A compiler, driver or library is missing or failed.");
  add_error<InternalError>(module, "InternalError", error, "A bug in flyback.");
  translate_to<IndexError>(PyExc_IndexError);
}

// Any thread may warn, with or without the GIL.
void warn_in_python(const std::string& message) {
  const nb::gil_scoped_acquire acquired;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, text_of(message).c_str(), 1) != 0) throw nb::python_error();
}

std::atomic<std::uint64_t> graph_cache_hits = 0;

nb::dict stats() {
  const RunCounts run = run_counts();
  const BuildCounts built = build_counts();
  nb::dict counts;
  counts["kernel_launches"] = run.kernel_launches;
  counts["fallback_calls"] = run.fallback_calls;
  counts["graph_replays"] = run.graph_replays;
  counts["graph_captures"] = run.graph_captures;
  counts["kernels_built"] = built.kernels_built;
  counts["cache_hits"] = built.cache_hits;
  counts["graph_cache_hits"] = graph_cache_hits.load();
  return counts;
}

nb::str describe_machine() {
  std::string text;
  {
    const nb::gil_scoped_release released;
    text = concat(join(describe_toolchain(), "\n"), '\n', join(describe_cuda_runtime(), "\n"));
  }
  return text_of(text);
}

nb::dict kernel_headers(Device device) {
  nb::dict texts;
  for (const Header& header : headers_for(device)) {
    texts[text_of(header.name)] = text_of(header.text);
  }
  return texts;
}

void bind_cache(nb::module_& module) {
  module.def("cache_folder", cache_folder);
  module.def("cache_usage", [] {
    const DiskCache cache;
    const CacheUsage usage = cache.usage();
    return std::tuple(usage.entries, usage.bytes, cache.limit_bytes());
  });
  module.def("clear_cache", [] { DiskCache().clear(); });
  module.def("load_from_cache", [](const std::string& key) -> std::optional<nb::bytes> {
    const std::optional<std::string> value = DiskCache().load(key);
    if (!value) return std::nullopt;
    return nb::bytes(value->data(), value->size());
  });
  module.def("store_in_cache", [](const std::string& key, const nb::bytes& value) {
    DiskCache().store(key, {value.c_str(), value.size()});
  });
  module.def("count_graph_cache_hit", [] { ++graph_cache_hits; });
}

void bind_module(nb::module_& module) {
  // Dynamo keeps compiled graphs in code objects, which may outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  set_warning_handler(warn_in_python);

  bind_errors(module);
  bind_graph_builder(module);
  bind_triton_types(module);
  bind_runner(module);
  bind_compiled_graph(module);
  bind_bundle_writer(module);
  bind_kernel_writer(module);
  bind_loaded_model(module);
  bind_loaded_kernel(module);
  bind_overrides(module);
  bind_bernoulli(module);
  bind_cache(module);
  module.def("stats", stats);
  module.def("log", [](const std::string& message) { log(LogLevel::Timings, message); });
  module.def("check_target", [](const std::string& name) { parse_target(name); });
  module.def("host_isa", [] { return to_string(host_isa()); });
  module.def("kernel_headers", kernel_headers);
  module.def("libmvec_level", libmvec_level);
  module.def("add_package_folders", add_package_folders);
  module.def("set_nvrtc_program", set_nvrtc_program);
  module.def("find_library", [](const std::vector<std::string>& names, const std::string& what,
                                const std::string& cure) { return SharedLibrary::open(names, what, cure).path(); });
  module.def("describe_machine", describe_machine);
}

}  // namespace
}  // namespace flyback

NB_MODULE(_core, module) { flyback::bind_module(module); }

#include "runtime/cpu/onednn.h"

#include <new>

#include "runtime/cpu/openmp.h"
#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

constexpr const char* kCure = "Install Intel's wheel with `pip install onednn-cpu-gomp`.";

void check_version(const SharedLibrary& library) {
  const OneDnn::Version* (*get_version)() = nullptr;
  library.require("dnnl_version", get_version);
  const OneDnn::Version& version = *get_version();
  const bool uses_openmp = version.cpu_runtime == OneDnn::kOpenMpRuntime;
  if (version.major == 3 && uses_openmp) return;
  throw ToolchainError(concat("expected oneDNN 3 built for OpenMP, but ", library.path().string(), " is version ",
                              version.major, ".", version.minor, uses_openmp ? "" : ", built for other threads", ". ",
                              kCure));
}

void create_shared_objects(const SharedLibrary& library, OneDnn& dnn) {
  OneDnn::Status (*create_engine)(OneDnn::Engine* engine, int kind, std::size_t index) = nullptr;
  OneDnn::Status (*create_attributes)(OneDnn::Attributes* attributes) = nullptr;
  OneDnn::Status (*set_scratchpad_mode)(OneDnn::Attributes attributes, int mode) = nullptr;
  library.require("dnnl_engine_create", create_engine);
  library.require("dnnl_primitive_attr_create", create_attributes);
  library.require("dnnl_primitive_attr_set_scratchpad_mode", set_scratchpad_mode);
  OneDnn::check(create_engine(&dnn.engine, OneDnn::kCpuEngine, 0), "start");
  OneDnn::check(create_attributes(&dnn.user_scratchpad), "start");
  OneDnn::check(set_scratchpad_mode(dnn.user_scratchpad, OneDnn::kUserScratchpad), "start");
}

OneDnn open_onednn() {
  openmp();  // first, so that oneDNN binds to the same copy, wherever it was found
  const SharedLibrary library = SharedLibrary::open({"libdnnl.so.3"}, "oneDNN", kCure);
  check_version(library);
  OneDnn dnn;
  library.require("dnnl_sgemm", dnn.sgemm);
  library.require("dnnl_stream_create", dnn.create_stream);
  library.require("dnnl_stream_destroy", dnn.destroy_stream);
  library.require("dnnl_memory_desc_create_with_strides", dnn.create_strided_layout);
  library.require("dnnl_memory_desc_create_with_tag", dnn.create_tagged_layout);
  library.require("dnnl_memory_desc_clone", dnn.clone_layout);
  library.require("dnnl_memory_desc_equal", dnn.layouts_equal);
  library.require("dnnl_memory_desc_get_size", dnn.layout_bytes);
  library.require("dnnl_memory_desc_destroy", dnn.destroy_layout);
  library.require("dnnl_memory_create", dnn.create_memory);
  library.require("dnnl_memory_destroy", dnn.destroy_memory);
  library.require("dnnl_convolution_forward_primitive_desc_create", dnn.choose_convolution);
  library.require("dnnl_deconvolution_forward_primitive_desc_create", dnn.choose_deconvolution);
  library.require("dnnl_reorder_primitive_desc_create", dnn.choose_reorder);
  library.require("dnnl_primitive_desc_query_md", dnn.query_layout);
  library.require("dnnl_primitive_desc_destroy", dnn.destroy_choice);
  library.require("dnnl_primitive_create", dnn.create_primitive);
  library.require("dnnl_primitive_execute", dnn.execute);
  library.require("dnnl_primitive_destroy", dnn.destroy_primitive);
  create_shared_objects(library, dnn);
  return dnn;
}

}  // namespace

void OneDnn::fail(Status status, std::string_view action) {
  if (status == kOutOfMemory) throw std::bad_alloc();
  std::string_view reason = "it failed";
  if (status == kInvalidArguments) reason = "it refuses the arguments";
  if (status == kUnimplemented) reason = "it has no implementation";
  throw ToolchainError(concat("oneDNN cannot ", action, ": ", reason, " (status ", status, ")"));
}

const OneDnn& onednn() {
  static const OneDnn kLibrary = open_onednn();
  return kLibrary;
}

}  // namespace flyback

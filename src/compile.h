// The whole route from an ATen graph to a plan.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/aten.h"
#include "ops/lower.h"
#include "plan/plan.h"
#include "schedule/program.h"
#include "support/error.h"
#include "triton/toolchain.h"

namespace flyback {

struct CompileOptions {
  Target target;
  bool retarget_to_gpu = false;  // treat the graph's CPU tensors as the GPU's; such a plan can be read but not run
  bool refuse_fallbacks = false;
  std::vector<int> candidates = {};  // by kernel of the plan: which of its schedules to take, if not the first
  std::shared_ptr<const TritonToolchain> triton = {};  // if set, GPU kernels are written in Triton where they can be
  Templates templates = Templates::WhereQuicker;
  TimedProducts timed_products = {};
};

// Thrown under refuse_fallbacks, before anything is built. The message lists each op with its reason.
struct FallbackError : InputError {
  using InputError::InputError;
};

struct KernelReport {
  int kernel = -1;         // in Plan::kernels
  std::vector<int> nodes;  // the ATen nodes that this launch computes
  std::string schedule;
  std::vector<std::string> refusals;  // why it was not fused with a kernel whose result it reads
  double bytes = 0;                   // the fewest that it must read and write, by the hints
  double multiplies = 0;              // of a template, on the tensor cores
  bool is_users = false;
};

struct LibraryCallReport {
  int node = -1;
  std::string library;      // "cuBLASLt", "PyTorch"
  std::string reason = {};  // why no template takes its place, where one might
};

// How a generated Triton kernel is called from Python.
struct TritonForm {
  TritonSource source;
  std::vector<int> arguments;  // for each formal, its first argument in a Launch
};

struct Compiled {
  Plan plan;
  std::vector<std::string> sources;        // for each of Plan::kernels
  std::map<int, TritonForm> triton_forms;  // by kernel
  std::vector<KernelReport> launches;      // in the order that they run
  std::vector<LibraryCallReport> library_calls;
  std::vector<Fallback> fallbacks;
  std::vector<std::pair<std::string, double>> timings;  // seconds for each pass; "build" is the toolchain's
  std::vector<int> data_bound_nodes;                    // see schedule/data_bound.h
  int kernels_built = 0;
  int cache_hits = 0;
};

// What holds of the inputs that the graph was traced with.
Facts traced_facts(const AtenGraph& aten);

// As far as fusion. No product has gone to a template yet.
Program compile_to_kernels(const AtenGraph& aten, const Facts& facts, const CompileOptions& options);

// All but the build: kernels in C++ and CUDA have their sources and no binaries.
Compiled compile_to_source(const AtenGraph& aten, const Facts& facts, const CompileOptions& options);

Compiled compile(const AtenGraph& aten, const Facts& facts, const CompileOptions& options);

}  // namespace flyback

#include "bundle/describe.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <string_view>

#include "bundle/printable.h"

namespace flyback {
namespace {

constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();

// Both take values that are not negative.
std::int64_t saturating_add(std::int64_t a, std::int64_t b) { return __builtin_add_overflow(a, b, &a) ? kMost : a; }
std::int64_t saturating_mul(std::int64_t a, std::int64_t b) { return __builtin_mul_overflow(a, b, &a) ? kMost : a; }

// From the hints, not through span_of(), whose products of polynomials a file could make huge.
std::int64_t traced_bytes(const Buffer& buffer) {
  std::int64_t span = 1;
  for (std::size_t d = 0; d < buffer.layout.sizes.size(); ++d) {
    const std::int64_t size = buffer.layout.sizes[d].hint();
    if (size <= 0) return 0;
    span = saturating_add(span, saturating_mul(size - 1, std::max<std::int64_t>(buffer.layout.strides[d].hint(), 0)));
  }
  return saturating_mul(span, bytes_of(buffer.dtype));
}

bool is_gpu(const Variant& variant) { return variant.target.compute_capability > 0; }

std::string name_of(const Variant& variant) {
  return is_gpu(variant) ? concat("sm_", variant.target.compute_capability) : concat("cpu-", variant.target.isa);
}

std::string counted(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string bytes_text(std::int64_t bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  std::int64_t tenths = bytes / 100;
  const char* prefix = "kMGTPE";
  for (; tenths >= 10'000; tenths /= 1000) ++prefix;
  return concat(tenths / 10, ".", tenths % 10, " ", *prefix, "B");
}

std::string expr_text(const Expr& expr) { return printable(to_string(expr)); }

std::string tensor_text(const Plan& plan, int buffer, const Shape& sizes) {
  return concat(plan.buffers[buffer].dtype, "[", join(sizes, ", ", expr_text), "]");
}

// The one that assumes least.
const Plan& general_plan(const Variant& variant) { return variant.plans[variant.entries.back()].plan; }

// Distinct lines under a heading, in the order of their coming.
class Section {
 public:
  explicit Section(std::string_view heading) : text_(concat("\n", heading, "\n")) {}

  void add(const std::string& line) {
    if (seen_.insert(line).second) text_ += concat("  ", line, "\n");
  }
  [[nodiscard]] std::string text() const { return seen_.empty() ? text_ + "  none\n" : text_; }

 private:
  std::string text_;
  std::set<std::string> seen_;
};

std::string inputs_text(const Bundle& bundle, const Plan& plan) {
  Section section("Inputs");
  for (std::size_t i = 0; i < bundle.inputs.size(); ++i) {
    const auto& [kind, buffer, integer] = plan.inputs[i];
    std::string type = "unused";
    if (kind == Binding::Kind::Tensor) type = tensor_text(plan, buffer, plan.buffers[buffer].layout.sizes);
    if (kind == Binding::Kind::Integer) type = concat("integer ", expr_text(integer));
    section.add(concat(printable(bundle.inputs[i]), ": ", type));
  }
  return section.text();
}

std::string outputs_text(const Bundle& bundle, const Plan& plan) {
  Section section("Outputs");
  for (std::size_t i = 0; i < bundle.outputs.size(); ++i) {
    const auto* tensor = std::get_if<TensorRef>(&plan.outputs[i]);
    section.add(concat(printable(bundle.outputs[i]), ": ",
                       tensor != nullptr ? tensor_text(plan, tensor->buffer, tensor->layout.sizes)
                                         : concat("integer ", expr_text(std::get<Expr>(plan.outputs[i])))));
  }
  return section.text();
}

std::string range_text(const Atom& symbol) {
  const bool has_low = symbol.range.low != Interval{}.low;
  const bool has_high = symbol.range.high != Interval{}.high;
  const std::string name = concat("s", symbol.id);
  const std::string range = has_low && has_high ? concat(symbol.range.low, " <= ", name, " <= ", symbol.range.high)
                            : has_low           ? concat(name, " >= ", symbol.range.low)
                            : has_high          ? concat(name, " <= ", symbol.range.high)
                                                : concat(name, " is any integer");
  return concat(range, " (traced at ", symbol.hint, ")");
}

void add_ranges(Section& section, const Bundle& bundle, const Plan& plan) {
  std::map<int, const Atom*> symbols;
  const auto collect = [&](const Atom& atom) {
    if (atom.kind == AtomKind::Symbol) symbols.try_emplace(atom.id, &atom);
  };
  for (const Binding& input : std::span(plan.inputs).first(bundle.inputs.size())) {
    if (input.kind == Binding::Kind::Integer) input.integer.for_each_atom(collect);
    if (input.kind != Binding::Kind::Tensor) continue;
    for (const Expr& size : plan.buffers[input.buffer].layout.sizes) size.for_each_atom(collect);
  }
  for (const auto& [id, symbol] : symbols) section.add(range_text(*symbol));
}

std::string requirement_text(const Requirement& requirement, const HostCall& call) {
  std::string message = printable(requirement.message);
  std::size_t at = 0;
  for (const Operand& operand : std::span(call.operands).subspan(1)) {
    at = message.find("{}", at);
    if (at == std::string::npos) break;
    message.replace(at, 2, expr_text(std::get<Expr>(operand)));
  }
  return concat(expr_text(std::get<Expr>(call.operands.front())), " >= 0, or else: ", message);
}

void add_requirements(Section& section, const Plan& plan, std::string_view prefix) {
  for (const Step& step : plan.steps) {
    const auto* call = std::get_if<HostCall>(&step);
    const auto* requirement = call != nullptr ? std::get_if<Requirement>(&call->routine) : nullptr;
    if (requirement != nullptr) section.add(concat(prefix, requirement_text(*requirement, *call)));
  }
}

std::string abridged(const std::set<std::string>& items) {
  constexpr std::size_t kShown = 4;
  std::vector<std::string> shown(items.begin(), items.end());
  std::ranges::stable_sort(shown, {}, &std::string::size);
  shown.resize(std::min(shown.size(), kShown));
  return concat(join(shown, "; "), items.size() > kShown ? concat("; and ", items.size() - kShown, " more") : "");
}

// What an entry's kernels assume. Where that fails, an input is copied or a later entry runs.
void add_assumptions(Section& section, const Bundle& bundle, const Plan& plan, std::string_view prefix) {
  std::set<int> aligned_buffers;
  std::set<std::string> aligned, multiples, ones, small;
  for (const auto& [buffer, value, assumed] : guards_of(plan)) {
    if (buffer >= 0) {
      aligned_buffers.insert(buffer);
      continue;
    }
    if (assumed.multiple_of_16) multiples.insert(expr_text(value));
    if (assumed.equal_to_1) ones.insert(expr_text(value));
    if (assumed.fits_32_bits) small.insert(expr_text(value));
  }
  for (std::size_t i = 0; i < bundle.inputs.size(); ++i) {
    if (aligned_buffers.contains(plan.inputs[i].buffer)) aligned.insert(printable(bundle.inputs[i]));
  }
  const auto add = [&](std::string_view what, const std::set<std::string>& items) {
    if (!items.empty()) section.add(concat(prefix, what, ": ", abridged(items)));
  };
  add("aligned to 16 bytes, or else copied", aligned);
  add("multiples of 16", multiples);
  add("equal to 1", ones);
  add("within 32 bits", small);
}

std::string guards_text(const Bundle& bundle) {
  Section section("Guards");
  const Variant& first = bundle.variants.front();
  add_ranges(section, bundle, general_plan(first));
  add_requirements(section, general_plan(first), "");
  const std::set<int> entries(first.entries.begin(), first.entries.end());
  for (int i = 0; i < std::ssize(first.plans); ++i) {
    if (!entries.contains(i)) add_requirements(section, first.plans[i].plan, concat("in sub-plan ", i, ", "));
  }
  for (const Variant& variant : bundle.variants) {
    for (const int entry : std::set<int>(variant.entries.begin(), variant.entries.end())) {
      add_assumptions(section, bundle, variant.plans[entry].plan, concat(name_of(variant), " plan ", entry, ", "));
    }
  }
  return section.text();
}

// Plans often share a kernel.
std::vector<const KernelCode*> distinct_kernels(const Variant& variant) {
  std::set<std::pair<std::string_view, std::string_view>> seen;
  std::vector<const KernelCode*> kernels;
  for (const BundledPlan& bundled : variant.plans) {
    for (const KernelCode& kernel : bundled.plan.kernels) {
      if (seen.emplace(kernel.name, kernel.binary).second) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

std::string targets_text(const Bundle& bundle) {
  Section section("Targets");
  for (const Variant& variant : bundle.variants) {
    const auto kernels = distinct_kernels(variant);
    std::string line =
        concat(name_of(variant), ": ", counted(variant.plans.size(), "plan"), ", ", counted(kernels.size(), "kernel"));
    if (is_gpu(variant)) {
      const bool has_ptx = std::ranges::none_of(kernels, [](const KernelCode* kernel) { return kernel->ptx.empty(); });
      const bool is_exact =
          std::ranges::any_of(kernels, [](const KernelCode* kernel) { return kernel->needs.needs_exact_chip; });
      if (!bundle.is_kernel()) line += concat(" built by CUDA ", variant.nvrtc_major);
      line += is_exact ? ", for this chip only" : has_ptx ? ", with PTX for newer GPUs" : ", without PTX";
    }
    const std::vector<std::string> libraries = libraries_of(variant);
    section.add(concat(line, "; needs ", libraries.empty() ? "only the CUDA driver" : join(libraries)));
  }
  return section.text();
}

std::string kernels_text(const Bundle& bundle) {
  std::string text;
  for (const Variant& variant : bundle.variants) {
    // CPU kernels may share one shared object, so a size for each would mislead.
    std::set<std::string_view> binaries;
    std::map<std::string_view, std::size_t> forms;
    for (const KernelCode* kernel : distinct_kernels(variant)) {
      binaries.insert({kernel->binary, kernel->ptx});
      ++forms[kernel->name];
    }
    std::int64_t bytes = 0;
    for (const std::string_view binary : binaries) bytes += std::ssize(binary);
    Section section(concat("Kernels for ", name_of(variant), " (", bytes_text(bytes), ")"));
    for (const auto& [name, count] : forms) {
      section.add(concat(printable(name), count > 1 ? concat(" (", count, " forms)") : ""));
    }
    text += section.text();
  }
  return text;
}

std::string memory_text(const Bundle& bundle) {
  std::int64_t shared = 0;
  std::int64_t state = 0;
  for (const Storage& storage : bundle.storages) (storage.is_state ? state : shared) += storage.bytes;
  Section section("Memory");
  section.add(concat("weights: ", bytes_text(shared)));
  section.add(concat("state per instance: ", bytes_text(state)));
  for (const Variant& variant : bundle.variants) {
    const std::int64_t peak = planned_bytes(variant.plans[variant.entries.front()].plan);
    section.add(concat("planned buffers on ", name_of(variant), ": ", bytes_text(peak), " at the traced sizes"));
  }
  return section.text();
}

// A kernel's bundle.

std::string declared_text(const Plan& plan, const Binding& input) {
  if (input.kind == Binding::Kind::Real) return concat("float ", expr_text(input.integer));
  if (input.kind == Binding::Kind::Integer) return concat("integer ", expr_text(input.integer));
  const Layout& layout = plan.buffers[input.buffer].layout;
  return concat(tensor_text(plan, input.buffer, layout.sizes), " with strides [", join(layout.strides, ", ", expr_text),
                "]");
}

std::string buffer_name(const Bundle& bundle, const Plan& plan, int buffer) {
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) {
    if (plan.inputs[i].buffer == buffer) return printable(plan.input_names[i]);
  }
  for (std::size_t i = 0; i < plan.outputs.size(); ++i) {
    if (std::get<TensorRef>(plan.outputs[i]).buffer == buffer) return printable(bundle.outputs[i]);
  }
  return concat("scratch ", tensor_text(plan, buffer, plan.buffers[buffer].layout.sizes));
}

std::string parameter_text(const Bundle& bundle, const Plan& plan, const Parameter& parameter,
                           const LaunchArgument& argument) {
  std::vector<std::string> notes;
  if (parameter.kind == Parameter::Kind::Map) notes.emplace_back("tensor map");
  if (parameter.written) notes.emplace_back("written");
  if (parameter.assumed.multiple_of_16) notes.emplace_back(parameter.takes_buffer() ? "aligned" : "a multiple of 16");
  if (parameter.assumed.equal_to_1) notes.emplace_back("1, not passed");
  if (!parameter.takes_buffer() && parameter.passed_bytes() > 0)
    notes.push_back(counted(parameter.passed_bytes(), "byte"));
  return concat(parameter.takes_buffer() ? buffer_name(bundle, plan, argument.buffer) : expr_text(argument.value),
                notes.empty() ? "" : concat(" (", join(notes), ")"));
}

void add_launch(Section& section, const Bundle& bundle, const Plan& plan, const Launch& launch) {
  const KernelCode& kernel = plan.kernels[launch.kernel];
  const LaunchNeeds& needs = kernel.needs;
  std::vector<std::string> parameters;
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    parameters.push_back(parameter_text(bundle, plan, kernel.parameters[i], launch.arguments[i]));
  }
  section.add(concat("parameters: ", join(parameters, "; ")));
  section.add(
      concat("grid: [", join(Shape{launch.work, launch.grid_y, launch.grid_z}, ", ", expr_text), "]",
             needs.cluster != LaunchNeeds{}.cluster ? concat(" in clusters of [", join(needs.cluster), "]") : "",
             needs.is_cooperative ? ", cooperative" : "", needs.starts_early ? ", starts early" : ""));
  section.add(
      concat("block: ", kernel.block_threads, " threads, ", bytes_text(needs.shared_bytes), " of shared memory"));
}

std::string declared_plan_text(const Bundle& bundle, const Variant& variant, const Plan& plan) {
  Section section(concat("Variant for ", name_of(variant), ": ", printable(plan.declared->variant)));
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) {
    section.add(concat(printable(plan.input_names[i]), ": ", declared_text(plan, plan.inputs[i])));
  }
  for (std::size_t i = 0; i < plan.outputs.size(); ++i) {
    const auto& [buffer, layout] = std::get<TensorRef>(plan.outputs[i]);
    section.add(concat(printable(bundle.outputs[i]), ": ", tensor_text(plan, buffer, layout.sizes)));
  }
  if (plan.multiprocessors_symbol >= 0) section.add(concat("multiprocessors: s", plan.multiprocessors_symbol));
  for (const Condition& condition : plan.declared->conditions) section.add("needs " + printable(condition.text));
  for (const Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) add_launch(section, bundle, plan, *launch);
  }
  return section.text();
}

std::string kernel_bundle_text(const Bundle& bundle) {
  const auto listed = [](const std::vector<std::string>& names) {
    return names.empty() ? "none" : join(names, ", ", [](const std::string& name) { return printable(name); });
  };
  std::string text = concat("\nKernel ", printable(bundle.signature), "\n  inputs: ", listed(bundle.inputs),
                            "\n  outputs: ", listed(bundle.outputs), "\n", targets_text(bundle));
  for (const Variant& variant : bundle.variants) {
    // Of a variant's two plans, the one that is given the outputs says more: it has their strides.
    std::set<std::string_view> takes_outputs;
    for (const BundledPlan& bundled : variant.plans) {
      if (bundled.plan.outputs.empty()) takes_outputs.insert(bundled.plan.declared->variant);
    }
    for (const int entry : std::set<int>(variant.entries.begin(), variant.entries.end())) {
      const Plan& plan = variant.plans[entry].plan;
      if (!plan.outputs.empty() && takes_outputs.contains(plan.declared->variant)) continue;
      text += declared_plan_text(bundle, variant, plan);
    }
  }
  return text + kernels_text(bundle);
}

}  // namespace

std::string describe(const BundleFile& file) {
  const Bundle& bundle = file.bundle();
  const std::string title =
      concat("Bundle of format version ", file.format_version(), ", made by ", printable(bundle.producer), "\n");
  if (bundle.is_kernel()) return title + kernel_bundle_text(bundle);
  const Plan& plan = general_plan(bundle.variants.front());
  return concat(title, inputs_text(bundle, plan), outputs_text(bundle, plan), guards_text(bundle), targets_text(bundle),
                kernels_text(bundle), memory_text(bundle));
}

std::vector<std::string> libraries_of(const Variant& variant) {
  bool multiplies = false;
  bool convolves = false;
  for (const BundledPlan& bundled : variant.plans) {
    for (const Step& step : bundled.plan.steps) {
      const auto* call = std::get_if<HostCall>(&step);
      multiplies |= std::holds_alternative<MatMul>(step);
      convolves |= call != nullptr && std::holds_alternative<Convolution>(call->routine);
    }
  }
  std::vector<std::string> libraries;
  if (is_gpu(variant)) {
    if (multiplies) libraries.emplace_back("cuBLASLt");
    if (convolves) libraries.emplace_back("cuDNN");
  } else {
    libraries.emplace_back("OpenMP");
    if (multiplies || convolves) libraries.emplace_back("oneDNN");
  }
  return libraries;
}

std::int64_t planned_bytes(const Plan& plan) {
  std::vector<std::int64_t> bytes(plan.buffers.size());
  std::ranges::transform(plan.buffers, bytes.begin(), traced_bytes);
  std::vector<std::int64_t> held(plan.buffers.size());
  std::int64_t total = 0;
  std::int64_t peak = 0;
  const auto hold = [&](int buffer, std::int64_t amount) {
    // Once the total has saturated, the peak is settled.
    total = saturating_add(std::max<std::int64_t>(total - held[buffer], 0), amount);
    held[buffer] = amount;
    peak = std::max(peak, total);
  };
  for (const Step& step : plan.steps) {
    if (const auto* allocate = std::get_if<Allocate>(&step)) {
      hold(allocate->buffer, bytes[allocate->buffer]);
    } else if (const auto* release = std::get_if<Release>(&step)) {
      hold(release->buffer, 0);
    } else if (const auto* reuse = std::get_if<Reuse>(&step)) {
      const std::int64_t amount = held[reuse->from];
      hold(reuse->from, 0);
      hold(reuse->buffer, amount);
    } else if (const auto* call = std::get_if<HostCall>(&step)) {
      for (const Binding& result : call->results) {
        if (result.kind == Binding::Kind::Tensor) hold(result.buffer, bytes[result.buffer]);
      }
    }
  }
  return peak;
}

}  // namespace flyback

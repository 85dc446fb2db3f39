#include "standalone/variant_choice.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <string>

#include "runtime/cuda/devices.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr int kHopper = 90;  // built as sm_90a, which runs on nothing else

bool is_for_gpu(const Variant& variant) { return variant.target.compute_capability != 0; }

template <class Predicate>
bool any_kernel(const Variant& variant, Predicate predicate) {
  return std::ranges::any_of(
      variant.plans, [&](const BundledPlan& each) { return std::ranges::any_of(each.plan.kernels, predicate); });
}

bool needs_exact_chip(const Variant& variant) {
  return any_kernel(variant, [](const KernelCode& kernel) { return kernel.needs.needs_exact_chip; });
}

// Whether a later generation of GPUs can build it from PTX.
bool has_ptx(const Variant& variant) {
  const auto lacks_ptx = [](const KernelCode& kernel) { return kernel.ptx.empty(); };
  const bool copies = variant.plans.empty() || !variant.plans.front().plan.declared;
  return !needs_exact_chip(variant) && !any_kernel(variant, lacks_ptx) && !(copies && lacks_ptx(variant.strided_copy));
}

std::string describe_target(const Variant& variant) {
  if (!is_for_gpu(variant)) return concat("cpu-", variant.target.isa);
  return concat("sm_", variant.target.compute_capability, has_ptx(variant) ? " and newer" : " only");
}

// The newest GPU or widest instruction set among those that fit, or null.
template <class Fits>
const Variant* best(const Bundle& bundle, Fits fits) {
  const auto rank = [](const Variant& each) { return std::pair(each.target.compute_capability, each.target.isa); };
  const Variant* found = nullptr;
  for (const Variant& variant : bundle.variants) {
    if (fits(variant) && (found == nullptr || rank(variant) > rank(*found))) found = &variant;
  }
  return found;
}

// Each of these two adds what it found to `findings`.
VariantChoice choose_for_cpu(const Bundle& bundle, CpuIsa isa, std::vector<std::string>& findings) {
  findings.push_back(concat("this processor is cpu-", isa));
  return {best(bundle, [&](const Variant& variant) { return !is_for_gpu(variant) && variant.target.isa <= isa; })};
}

VariantChoice choose_for_gpu(const Bundle& bundle, int ordinal, std::vector<std::string>& findings) {
  int found = 0;
  try {
    found = cuda_target(ordinal).compute_capability;
  } catch (const Error& error) {
    findings.push_back(concat("cuda:", ordinal, " cannot be used: ", error.what()));
    return {};
  }
  findings.push_back(concat("cuda:", ordinal, " is sm_", found));
  VariantChoice choice = choose_for_capability(bundle, found);
  choice.cuda_device = ordinal;
  return choice;
}

int read_ordinal(std::string_view device) {
  if (device == "cuda") return 0;
  constexpr std::string_view kPrefix = "cuda:";
  if (device.starts_with(kPrefix)) {
    int ordinal = -1;
    const char* end = std::to_address(device.end());
    if (std::from_chars(device.data() + kPrefix.size(), end, ordinal).ptr == end && ordinal >= 0) return ordinal;
  }
  throw InputError(concat("the device: expected cpu, cuda or one such as cuda:1, but got '", device, "'"));
}

}  // namespace

VariantChoice choose_for_capability(const Bundle& bundle, int capability) {
  const Variant* with_cubins = best(bundle, [&](const Variant& variant) {
    const int built = variant.target.compute_capability;
    if (!is_for_gpu(variant) || built > capability || built / 10 != capability / 10) return false;
    return built == capability || (built != kHopper && !needs_exact_chip(variant));
  });
  if (with_cubins != nullptr) return {with_cubins};
  const auto fits_as_ptx = [&](const Variant& variant) {
    return is_for_gpu(variant) && variant.target.compute_capability < capability && has_ptx(variant);
  };
  return {best(bundle, fits_as_ptx), -1, true};
}

std::string describe_targets(const Bundle& bundle) { return join(bundle.variants, ", ", describe_target); }

bool reports_faults(const Variant& variant) {
  return any_kernel(variant, [](const KernelCode& kernel) {
    return std::ranges::count(kernel.parameters, Parameter::Kind::Faults, &Parameter::kind) > 0;
  });
}

std::shared_ptr<const Plan> plan_to_run(const VariantChoice& choice, std::size_t index) {
  const Plan& plan = choice.variant->plans.at(index).plan;
  if (!choice.uses_ptx) return {std::shared_ptr<void>(), &plan};
  const auto copy = std::make_shared<Plan>(plan);
  std::ranges::for_each(copy->kernels, switch_to_ptx);
  return copy;
}

std::vector<std::shared_ptr<const Plan>> entries_to_run(const VariantChoice& choice) {
  std::vector<std::shared_ptr<const Plan>> plans;
  for (const int entry : choice.variant->entries) plans.push_back(plan_to_run(choice, entry));
  return plans;
}

VariantChoice choose_variant(const Bundle& bundle, std::string_view device, CpuIsa isa) {
  std::vector<std::string> findings;
  VariantChoice choice;
  if (device == "cpu") {
    choice = choose_for_cpu(bundle, isa, findings);
  } else if (!device.empty()) {
    choice = choose_for_gpu(bundle, read_ordinal(device), findings);
  } else {
    if (std::ranges::any_of(bundle.variants, is_for_gpu)) choice = choose_for_gpu(bundle, 0, findings);
    if (choice.variant == nullptr && !std::ranges::all_of(bundle.variants, is_for_gpu)) {
      choice = choose_for_cpu(bundle, isa, findings);
    }
  }
  if (choice.variant != nullptr) return choice;
  const std::string subject = bundle.is_kernel() ? "the kernel " + bundle.signature : "the bundle";
  throw ToolchainError(concat(subject, " cannot run", device.empty() ? " here" : concat(" on ", device),
                              ": it has code for ", describe_targets(bundle), ", but ", join(findings, "; and ")));
}

}  // namespace flyback

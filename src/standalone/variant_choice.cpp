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

bool has_ptx(const Variant& variant) {
  const auto plan_has_ptx = [](const BundledPlan& bundled) {
    return std::ranges::none_of(bundled.plan.kernels, [](const KernelCode& kernel) { return kernel.ptx.empty(); });
  };
  return !variant.strided_copy.ptx.empty() && std::ranges::all_of(variant.plans, plan_has_ptx);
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
  const Variant* with_cubins = best(bundle, [&](const Variant& variant) {
    const int built = variant.target.compute_capability;
    return built == found || (built != kHopper && built / 10 == found / 10 && built < found);
  });
  if (with_cubins != nullptr) return {with_cubins, ordinal};
  const auto fits_as_ptx = [&](const Variant& variant) {
    return is_for_gpu(variant) && variant.target.compute_capability < found && has_ptx(variant);
  };
  return {best(bundle, fits_as_ptx), ordinal, true};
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
  throw ToolchainError(concat("the bundle cannot run", device.empty() ? " here" : concat(" on ", device),
                              ": it has code for ", join(bundle.variants, ", ", describe_target), ", but ",
                              join(findings, "; and ")));
}

}  // namespace flyback

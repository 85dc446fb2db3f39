#include "sample.h"

#include <cstring>

#include "bundle/header.h"

namespace flyback::sample {
namespace {

Layout contiguous(const Shape& sizes) { return {sizes, contiguous_strides(sizes), 0}; }
Binding tensor(int buffer) { return {Binding::Kind::Tensor, buffer, 0}; }
Binding integer(const Expr& value) { return {Binding::Kind::Integer, -1, value}; }

// Its s0 has another range than the entry's.
BundledPlan identity(Device device) {
  const Expr n = Expr::symbol(0, {}, 7);
  Plan plan;
  plan.symbol_count = 1;
  plan.buffers = {{DType::Bool, device, contiguous({})}};
  plan.inputs = {integer(n)};
  plan.outputs = {n};
  return {plan, {}};
}

BundledPlan entry(Device device) {
  using Kind = Parameter::Kind;
  const Expr batch = Expr::symbol(0, {1, 64}, 8);
  const Expr count = Expr::symbol(1, {.low = 0}, 3);
  const Expr read = Expr::symbol(2, {}, 1);
  const TensorRef x{0, contiguous({batch, 4})};
  const TensorRef weight{1, contiguous({4, 4})};
  const TensorRef position{2, contiguous({})};
  const TensorRef hidden{3, x.layout};
  const Layout image = contiguous({batch, 4, 1, 1});

  Plan plan;
  plan.symbol_count = 3;
  plan.buffers = {{DType::Float32, device, x.layout},      {DType::Float32, device, weight.layout},
                  {DType::Int64, device, position.layout}, {DType::Float32, device, x.layout},
                  {DType::Float32, device, x.layout},      {DType::Float32, device, image}};
  plan.inputs = {tensor(0), integer(count), tensor(1), tensor(2)};
  plan.input_names = {"x", "count"};
  plan.kernels = {{"scale",
                   device,
                   {{Kind::Pointer, DType::Float32, true, {.multiple_of_16 = true}},
                    {Kind::Size, DType::Int64, false, {.equal_to_1 = true}},
                    {Kind::Reach, DType::Int64, false, {.fits_32_bits = true}},
                    {Kind::Faults, DType::Int32, false, {}}},
                   128,
                   "machine code",
                   device == Device::Cuda ? "ptx" : ""}};
  const Expr work = max(floor_div(batch * count + 5, 3), mod(count, batch)) - 2 * min(batch, count) * batch;
  plan.steps = {
      HostCall{0, "assert", false, {count - 2, count}, {}, Requirement{"count is {}, which is under 2"}},
      Allocate{3},
      MatMul{hidden, x, weight, TensorRef{1, {{4}, {1}, 12}}, true},
      Launch{0, {{0, 0}, {-1, count}, {-1, 4 * batch * count}, {}}, work, 16, 64},
      Reuse{4, 3},
      HostCall{1,
               "convolution",
               true,
               {TensorRef{4, image}, TensorRef{1, contiguous({4, 4, 1, 1})}},
               {tensor(5)},
               Convolution{{1, 2}, {0, 3}, {4, 1}, {0, 1}, 1, true, false}},
      Release{4},
      HostCall{2, "item", false, {position}, {integer(read)}, ReadInteger{}},
      HostCall{3, "cond", false, {read, count}, {{}}, Branch{0, 1}},
      HostCall{4, "while_loop", false, {read}, {{}}, Loop{1, 0}},
  };
  plan.outputs = {TensorRef{5, x.layout}, read + 1};
  return {plan, {0, 1}};
}

Variant variant(const Target& target, Device device) {
  Variant made{target, {identity(device), identity(device), entry(device)}, {2}, {}, 0};
  if (device == Device::Cuda) {
    made.strided_copy = {"strided_copy", device, {}, 256, "copying code", "ptx"};
    made.nvrtc_major = 13;
  }
  return made;
}

BundledPlan declared(bool makes_output) {
  using Kind = Parameter::Kind;
  const Expr rows = Expr::symbol(0, {.low = 0}, 8);
  const Expr stride = Expr::symbol(1, {.low = 0}, 64);
  const Expr alpha = Expr::symbol(2, {}, 0);
  const Expr multiprocessors = Expr::symbol(3, {.low = 1}, 132);
  Plan plan;
  plan.symbol_count = 5;
  plan.multiprocessors_symbol = 3;
  plan.declared = {"float8, BLOCK=32", {{rows - 2, "M >= 2"}}};
  plan.buffers = {{DType::Float8E4M3, Device::Cuda, {{rows, 64}, {stride, 1}, 0}},
                  {DType::UInt32, Device::Cuda, contiguous({rows})},
                  {DType::UInt8, Device::Cuda, contiguous({128 * rows})}};
  plan.inputs = {tensor(0), {Binding::Kind::Real, -1, alpha}};
  plan.input_names = {"x", "alpha"};
  plan.kernels = {{"sum_rows",
                   Device::Cuda,
                   {{Kind::Map, DType::Float8E4M3, false, {}},
                    {Kind::Pointer, DType::UInt32, true, {.multiple_of_16 = true}},
                    {Kind::Real, DType::Float16, false, {}},
                    {Kind::Size, DType::UInt16, false, {}},
                    {Kind::Pointer, DType::UInt8, true, {}}},
                   128,
                   "machine code",
                   "",
                   {70'000, {2, 1, 1}, true, false, true}}};
  const TensorMap map{{rows, 64}, {stride}, {32, 64}, 0, 2, true};
  plan.steps = {Allocate{2},
                Launch{0, {{0, 0}, {1, 0}, {-1, alpha}, {-1, rows}, {2, 0}}, 2 * multiprocessors, 1, 0, rows, 3, {map}},
                Release{2}};
  if (makes_output) {
    plan.steps.insert(plan.steps.begin(), Allocate{1});
    plan.outputs = {TensorRef{1, plan.buffers[1].layout}};
  } else {
    plan.inputs.push_back(tensor(1));
    plan.input_names.emplace_back("out");
  }
  return {plan, {}};
}

}  // namespace

Bundle kernel() {
  const Variant hopper{{.compute_capability = 90}, {declared(true), declared(false)}, {0, 1}, {}, 0};
  return {"a test", {"x", "alpha"}, {"out"}, "sum_rows", {}, {}, {hopper}};
}

Bundle bundle() {
  return {.producer = "a test",
          .inputs = {"x", "count"},
          .outputs = {"y", "next"},
          .signature = "{}",
          .storages = {{68, false}, {8, true}, {0, false}},
          .weights = {{"weight", DType::Float32, {4, 4}, {4, 1}, 0, 1},
                      {"position", DType::Int64, {}, {}, 1, 0},
                      {"empty", DType::BFloat16, {0, 3}, {3, 1}, 2, 0}},
          .variants = {variant({.isa = CpuIsa::Avx2}, Device::Cpu), variant({.compute_capability = 90}, Device::Cuda)}};
}

std::string contents(const Bundle& bundle, std::size_t index) {
  std::string text(bundle.storages[index].bytes, static_cast<char>('A' + index));
  return text;
}

void write(const std::filesystem::path& path, const Bundle& bundle) {
  std::vector<std::string> texts;
  for (std::size_t i = 0; i < bundle.storages.size(); ++i) texts.push_back(contents(bundle, i));
  std::vector<Bytes> views;
  for (const std::string& text : texts) views.push_back(bytes(text));
  write_bundle(path, bundle, views);
}

std::string resealed(const std::string& file, const std::function<void(std::string&)>& edit_description) {
  BundleHeader header;
  if (file.size() < sizeof header) return file;
  std::memcpy(&header, file.data(), sizeof header);
  std::size_t at = sizeof header;
  const auto take = [&](std::size_t size) {
    std::string taken = file.substr(at, size);
    at += taken.size();
    return taken;
  };
  std::string description = take(header.description_bytes);
  const std::string kernels = take(header.kernel_bytes);
  take(gap_after(at));
  edit_description(description);

  std::string body = description + kernels;
  if (at < file.size()) body += std::string(gap_after(body.size()), '\0') + file.substr(at);
  header.file_bytes = sizeof header + body.size();
  header.description_bytes = description.size();
  header.kernel_bytes = kernels.size();
  header.description_checksum = crc32c(bytes(description));
  header.kernel_checksum = crc32c(bytes(kernels));
  header.checksum = header.computed_checksum();
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
}

}  // namespace flyback::sample

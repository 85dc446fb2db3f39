#include "harness.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>

#include "codegen/headers.h"
#include "ir/interpret.h"
#include "ir/parse.h"
#include "runtime/cpu/loader.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr const char* kName = "kernel_under_test";

// Bytes that end where a forbidden page starts.
class FencedBytes {
 public:
  explicit FencedBytes(std::size_t size) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t length = (size / page + 2) * page;
    void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mapping_.reset(start, [length](void* address) { munmap(address, length); });
    std::byte* fence = static_cast<std::byte*>(start) + length - page;
    mprotect(fence, page, PROT_NONE);
    bytes = {fence - size, size};
  }

  std::span<std::byte> bytes;

 private:
  std::shared_ptr<void> mapping_;
};

using Contents = std::vector<std::vector<std::byte>>;

template <class T>
std::span<std::byte> bytes_of_vector(std::vector<T>& elements) {
  return std::as_writable_bytes(std::span(elements));
}

// Elements move between double and their storage type through the interpreter.
void convert_elements(std::span<std::byte> from, DType from_type, std::span<std::byte> to, DType to_type) {
  if (from.empty()) return;
  interpret(parse_kernel(concat("i0 < ", from.size() / bytes_of(from_type), "\nx: ", compute_type(from_type),
                                " = load ", from_type, " b0[i0]\ny: ", compute_type(to_type),
                                from_type == to_type ? " = load b0[i0]" : " = convert x", "\nwrite ", to_type,
                                " b1[i0] = y")),
            {from, to});
}

// One more than the highest index at which each buffer is accessed.
std::vector<std::int64_t> buffer_lengths(const Kernel& kernel, const Symbols& symbols, std::size_t count) {
  std::vector<std::int64_t> lengths(count);
  std::vector<std::int64_t> point(kernel.axes.size());
  const auto leaf = [&](const Atom& atom) {
    if (atom.kind == AtomKind::Loaded) return atom.left.evaluate(symbols) - 1;
    return atom.kind == AtomKind::Axis ? point[atom.id] : symbols[atom.id];
  };
  const auto visit = [&](int buffer, const Expr& index, const std::vector<Expr>& guard) {
    const auto walk = [&](const auto& self, std::size_t axis) -> void {
      if (axis == point.size()) {
        if (std::ranges::any_of(guard, [&](const Expr& test) { return test.evaluate_with(leaf) < 0; })) return;
        lengths[buffer] = std::max(lengths[buffer], index.evaluate_with(leaf) + 1);
        return;
      }
      const auto mentions = [&](const Expr& e) { return e.mentions(AtomKind::Axis, static_cast<int>(axis)); };
      const bool matters = mentions(index) || std::ranges::any_of(guard, mentions);
      const std::int64_t extent = matters ? kernel.axes[axis].extent.evaluate(symbols) : 1;
      for (point[axis] = 0; point[axis] < extent; ++point[axis]) self(self, axis + 1);
    };
    walk(walk, 0);
  };
  for (const Instr& instr : kernel.body) {
    if (instr.kind == InstrKind::Load) visit(instr.buffer, instr.index, instr.guard);
  }
  for (const Write& write : kernel.writes) visit(write.buffer, write.index, {});
  return lengths;
}

Contents random_contents(const Kernel& kernel, const Symbols& symbols, const Trial& trial) {
  const Specialisation parameters = parameters_of(kernel);
  const std::vector<std::int64_t> lengths = buffer_lengths(kernel, symbols, parameters.size());
  std::mt19937 random(1);
  Contents contents;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const DType type = parameters[i].dtype;
    const auto choices = trial.choices.find(static_cast<int>(i));
    std::vector<double> values(lengths[i]);
    for (double& value : values) {
      if (choices != trial.choices.end()) {
        value = choices->second[random() % choices->second.size()];
      } else if (is_float(type)) {
        value = std::normal_distribution()(random);
      } else {
        value = type == DType::Bool ? static_cast<double>(random() % 2) : static_cast<double>(random() % 2001) - 1000;
      }
    }
    contents.emplace_back(lengths[i] * bytes_of(type));
    convert_elements(bytes_of_vector(values), DType::Float64, contents.back(), type);
  }
  return contents;
}

void expect_close(std::vector<std::byte>& actual, std::vector<std::byte>& expected, DType type, double tolerance) {
  if (actual == expected) return;
  std::vector<double> got(actual.size() / bytes_of(type));
  std::vector<double> wanted(got.size());
  convert_elements(actual, type, bytes_of_vector(got), DType::Float64);
  convert_elements(expected, type, bytes_of_vector(wanted), DType::Float64);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(wanted[i])) {
      ASSERT_TRUE(std::isnan(got[i])) << "element " << i << " is " << got[i];
    } else if (tolerance == 0 || !is_float(type) || std::isinf(wanted[i])) {
      ASSERT_TRUE(same_bits(got[i], wanted[i])) << "element " << i << " is " << got[i] << ", not " << wanted[i];
    } else {
      ASSERT_NEAR(got[i], wanted[i], tolerance * (1 + std::abs(wanted[i]))) << "element " << i;
    }
  }
  ASSERT_TRUE(is_float(type)) << "the bytes differ";
}

Contents run_fenced(const BuiltKernel& built, Contents contents, const Symbols& symbols, std::int64_t batch,
                    CpuStatus status) {
  std::vector<FencedBytes> memory;
  std::vector<void*> buffers;
  for (const auto& bytes : contents) {
    buffers.push_back(memory.emplace_back(bytes.size()).bytes.data());
    std::ranges::copy(bytes, memory.back().bytes.begin());
  }
  EXPECT_EQ(built.run(buffers, symbols, batch), status);
  for (std::size_t i = 0; i < contents.size(); ++i) std::ranges::copy(memory[i].bytes, contents[i].begin());
  return contents;
}

BuildRequest request_for(const Emitted& emitted) { return {Device::Cpu, kName, emitted.source, cpu_headers()}; }

}  // namespace

Specialisation parameters_of(const Kernel& kernel) {
  Specialisation parameters;
  const auto at = [&](int id) -> Parameter& {
    if (id >= std::ssize(parameters)) parameters.resize(id + 1);
    return parameters[id];
  };
  const auto add_symbols = [&](const Expr& e) {
    e.for_each_atom([&](const Atom& atom) {
      if (atom.kind != AtomKind::Symbol) return;
      at(atom.id).kind = Parameter::Kind::Size;
      at(atom.id).assumed.fits_32_bits = Assumptions::of(atom.range.high).fits_32_bits;
    });
  };
  for (const Axis& axis : kernel.axes) add_symbols(axis.extent);
  for (const Instr& instr : kernel.body) {
    add_symbols(instr.index);
    std::ranges::for_each(instr.guard, add_symbols);
    if (instr.kind == InstrKind::Load) at(instr.buffer).dtype = instr.storage;
  }
  for (const Write& write : kernel.writes) {
    add_symbols(write.index);
    at(write.buffer).dtype = write.storage;
    at(write.buffer).written = true;
  }
  return parameters;
}

std::vector<CpuIsa> runnable_isas() {
  std::vector<CpuIsa> isas{CpuIsa::Portable, CpuIsa::Avx2, CpuIsa::Avx512};
  std::erase_if(isas, [](CpuIsa isa) { return isa > host_isa(); });
  return isas;
}

BuiltKernel::BuiltKernel(const Kernel& kernel, CpuIsa isa)
    : parameters_(parameters_of(kernel)), emitted_(emit_cpu(kernel, parameters_, kName, {.isa = isa})) {
  KernelCode code;
  code.name = kName;
  code.binary = build_kernels({request_for(emitted_)}, {.isa = isa}).front().binary;
  if (isa <= host_isa()) entry_ = load_cpu_kernel(code);
}

CpuStatus BuiltKernel::run(const std::vector<void*>& buffers, const Symbols& symbols, std::int64_t batch) const {
  std::vector<void*> pointers = buffers;
  Symbols sizes = symbols;  // little-endian, so each also serves as its 32-bit form
  std::vector<void*> arguments;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    arguments.push_back(parameters_[i].kind == Parameter::Kind::Size ? static_cast<void*>(&sizes[i])
                                                                     : static_cast<void*>(&pointers[i]));
  }
  const FencedBytes scratch(emitted_.scratch_bytes.evaluate(symbols));
  const std::int64_t work = emitted_.work.evaluate(symbols);
  if (batch == 0) batch = work;
  for (std::int64_t begin = 0; begin < work; begin += batch) {
    const int status = entry_(arguments.data(), begin, std::min(begin + batch, work), scratch.bytes.data());
    if (status != 0) return static_cast<CpuStatus>(status);
  }
  return CpuStatus::Ok;
}

void expect_as_interpreted(const std::string& text, const Trial& trial) {
  const Kernel kernel = parse_kernel(text);
  verify(kernel);
  const Specialisation parameters = parameters_of(kernel);
  const std::string schedule = emit_cpu(kernel, parameters, kName, {.isa = CpuIsa::Avx2}).schedule;
  EXPECT_EQ(schedule.substr(0, trial.schedule.size()), trial.schedule) << schedule;

  std::vector<BuiltKernel> builds;
  for (const CpuIsa isa : runnable_isas()) builds.emplace_back(kernel, isa);
  if (host_isa() == CpuIsa::Avx2) BuiltKernel(kernel, CpuIsa::Avx512);  // throws if it does not build

  for (const Symbols& symbols : trial.sizes) {
    const Contents before = random_contents(kernel, symbols, trial);
    Contents expected = before;
    const std::vector<std::span<std::byte>> spans(expected.begin(), expected.end());
    if (trial.status == CpuStatus::Ok) {
      interpret(kernel, spans, symbols);
    } else {
      EXPECT_THROW(interpret(kernel, spans, symbols), InputError);
    }
    for (const BuiltKernel& built : builds) {
      SCOPED_TRACE(concat(built.emitted().schedule, "; sizes ", join(symbols)));
      Contents actual = run_fenced(built, before, symbols, 0, trial.status);
      if (trial.status != CpuStatus::Ok) continue;
      EXPECT_TRUE(actual == run_fenced(built, before, symbols, 3, trial.status)) << "batches changed the result";
      for (std::size_t i = 0; i < actual.size(); ++i) {
        SCOPED_TRACE(concat("buffer ", i));
        expect_close(actual[i], expected[i], parameters[i].dtype, trial.tolerance);
      }
    }
  }
}

}  // namespace flyback

#include "runtime/cpu/convolution.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <new>
#include <optional>
#include <type_traits>
#include <vector>

#include "runtime/cpu/mapped_pages.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/openmp.h"
#include "runtime/scratch_memory.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr std::size_t kPackedAlignment = 64;

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, OneDnn::Status (*)(Pointer)>;
using OwnedLayout = Owned<OneDnn::Layout>;

template <class Pointer, class Create, class... Arguments>
Owned<Pointer> make(std::string_view action, OneDnn::Status (*destroy)(Pointer), Create create,
                    Arguments... arguments) {
  Pointer made = nullptr;
  OneDnn::check(create(&made, arguments...), action);
  return {made, destroy};
}

OneDnn::Extents extents(Dims values) {
  OneDnn::Extents padded{};
  std::ranges::copy(values, padded.begin());
  return padded;
}

OwnedLayout strided_layout(int rank, Dims sizes, Dims strides) {
  const OneDnn& dnn = onednn();
  return make("describe a tensor", dnn.destroy_layout, dnn.create_strided_layout, rank, extents(sizes).data(),
              OneDnn::kFloat32, extents(strides).data());
}

OwnedLayout clone(OneDnn::Layout layout) {
  return make("describe a tensor", onednn().destroy_layout, onednn().clone_layout, layout);
}

bool are_equal(const OwnedLayout& left, const OwnedLayout& right) {
  return onednn().layouts_equal(left.get(), right.get()) != 0;
}

std::int64_t bytes_in(const OwnedLayout& layout) {
  return static_cast<std::int64_t>(onednn().layout_bytes(layout.get()));
}

// Filters as oneDNN indexes them, transposed or not: by group if there are several, output, input and position.
struct FilterDims {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;

  explicit FilterDims(const ConvolutionShape& shape) {
    const ConvolutionShape::Sizes stored = shape.strides_of(shape.filter_sizes);
    sizes.assign(shape.filter_sizes.begin(), shape.filter_sizes.begin() + shape.rank);
    strides.assign(stored.begin(), stored.begin() + shape.rank);
    sizes[0] /= shape.groups;
    const std::int64_t group_stride = sizes[0] * strides[0];
    if (shape.transposed) {
      std::swap(sizes[0], sizes[1]);
      std::swap(strides[0], strides[1]);
    }
    if (shape.groups > 1) {
      sizes.insert(sizes.begin(), shape.groups);
      strides.insert(strides.begin(), group_stride);
    }
  }
};

struct Bound {
  OneDnn::Role role;
  OneDnn::Layout layout;
  void* data;  // null leaves the operand out
};

// A primitive that any number of threads may run at once.
class Primitive {
 public:
  explicit Primitive(const Owned<OneDnn::Choice>& choice)
      : primitive_(make("generate a kernel", onednn().destroy_primitive, onednn().create_primitive, choice.get())),
        scratchpad_(clone(onednn().query_layout(choice.get(), OneDnn::kScratchpadLayout, 0))) {}

  void run(Host& host, std::initializer_list<Bound> operands) const {
    const OneDnn& dnn = onednn();
    const ScratchMemory scratch(host, Device::Cpu, bytes_in(scratchpad_));
    std::vector<Owned<OneDnn::Memory>> memories;
    std::vector<OneDnn::Argument> arguments;
    const auto add = [&](const Bound& bound) {
      if (bound.data == nullptr) return;
      memories.push_back(
          make("wrap a tensor", dnn.destroy_memory, dnn.create_memory, bound.layout, dnn.engine, bound.data));
      arguments.push_back({bound.role, memories.back().get()});
    };
    std::ranges::for_each(operands, add);
    add({OneDnn::kScratchpad, scratchpad_.get(), scratch.data()});
    // With OpenMP, the work is done when execute returns.
    const auto stream = make("start", dnn.destroy_stream, dnn.create_stream, dnn.engine, OneDnn::kInOrderStream);
    OneDnn::check(dnn.execute(primitive_.get(), stream.get(), static_cast<int>(arguments.size()), arguments.data()),
                  "run a kernel");
  }

 private:
  Owned<OneDnn::Primitive> primitive_;
  OwnedLayout scratchpad_;
};

// oneDNN keeps the kernels that this makes.
void reorder(Host& host, const OwnedLayout& from_layout, std::byte* from, const OwnedLayout& to_layout, std::byte* to) {
  const OneDnn& dnn = onednn();
  const Primitive primitive(make("reorder a tensor", dnn.destroy_choice, dnn.choose_reorder, from_layout.get(),
                                 dnn.engine, to_layout.get(), dnn.engine, dnn.user_scratchpad));
  primitive.run(host, {{OneDnn::kSource, from_layout.get(), from}, {OneDnn::kDestination, to_layout.get(), to}});
}

}  // namespace

class CpuConvolutions::Plan {
 public:
  explicit Plan(const Problem& problem) {
    const OneDnn& dnn = onednn();
    const ConvolutionShape& shape = problem.shape;
    ConvolutionShape::Sizes source_sizes = shape.input_sizes;
    OneDnn::Extents gaps{};
    OneDnn::Extents padding_after = extents(shape.padding);
    for (int dim = 0; dim < shape.rank - 2; ++dim) {
      gaps[dim] = shape.dilation[dim] - 1;
      if (!shape.transposed) continue;
      const std::int64_t reach =
          (source_sizes[dim + 2] - 1) * shape.stride[dim] + (shape.filter_sizes[dim + 2] - 1) * shape.dilation[dim] + 1;
      padding_after[dim] = reach - shape.padding[dim] - shape.out_sizes[dim + 2];
      // oneDNN refuses a result that runs a whole stride past the filters' reach, so the input is extended with zeros.
      const std::int64_t zeros = std::max<std::int64_t>(-padding_after[dim], 0) / shape.stride[dim];
      source_sizes[dim + 2] += zeros;
      padding_after[dim] += zeros * shape.stride[dim];
    }
    input_ = strided_layout(shape.rank, shape.input_sizes, shape.strides_of(shape.input_sizes));
    source_ = strided_layout(shape.rank, source_sizes, shape.strides_of(source_sizes));
    if (source_sizes != shape.input_sizes) {
      input_in_source_ = strided_layout(shape.rank, shape.input_sizes, shape.strides_of(source_sizes));
    }
    out_ = strided_layout(shape.rank, shape.out_sizes, shape.strides_of(shape.out_sizes));
    if (problem.has_bias) bias_ = strided_layout(1, std::array{shape.out_sizes[1]}, std::array{std::int64_t{1}});

    const FilterDims filters(shape);
    const auto filter_rank = static_cast<int>(filters.sizes.size());
    stored_filters_ = strided_layout(filter_rank, filters.sizes, filters.strides);
    const OwnedLayout any_filters = make("describe filters", dnn.destroy_layout, dnn.create_tagged_layout, filter_rank,
                                         extents(filters.sizes).data(), OneDnn::kFloat32, OneDnn::kAnyFormat);
    const auto choice = make(
        shape.action(), dnn.destroy_choice, shape.transposed ? dnn.choose_deconvolution : dnn.choose_convolution,
        dnn.engine, OneDnn::kInference, shape.transposed ? OneDnn::kDirectDeconvolution : OneDnn::kDirectConvolution,
        source_.get(), any_filters.get(), bias_.get(), out_.get(), extents(shape.stride).data(), gaps.data(),
        extents(shape.padding).data(), padding_after.data(), dnn.user_scratchpad);
    wanted_filters_ = clone(dnn.query_layout(choice.get(), OneDnn::kWeightsLayout, 0));
    primitive_.emplace(choice);
  }

  [[nodiscard]] const OwnedLayout& stored_filters() const { return stored_filters_; }
  [[nodiscard]] const OwnedLayout& wanted_filters() const { return wanted_filters_; }

  void run(Host& host, std::byte* out, std::byte* input, const OwnedLayout& filter_layout, std::byte* filters,
           std::byte* bias) const {
    const ScratchMemory extended(host, Device::Cpu, input_in_source_ ? bytes_in(source_) : 0);
    if (input_in_source_) {
      std::memset(extended.data(), 0, bytes_in(source_));
      reorder(host, input_, input, input_in_source_, extended.data());
      input = extended.data();
    }
    const bool reorders = !are_equal(filter_layout, wanted_filters_);
    const ScratchMemory reordered(host, Device::Cpu, reorders ? bytes_in(wanted_filters_) : 0);
    if (reorders) {
      reorder(host, filter_layout, filters, wanted_filters_, reordered.data());
      filters = reordered.data();
    }
    primitive_->run(host, {{OneDnn::kSource, source_.get(), input},
                           {OneDnn::kWeights, wanted_filters_.get(), filters},
                           {OneDnn::kBias, bias_.get(), bias},
                           {OneDnn::kDestination, out_.get(), out}});
  }

 private:
  OwnedLayout input_{nullptr, nullptr};
  OwnedLayout source_{nullptr, nullptr};           // what the primitive reads
  OwnedLayout input_in_source_{nullptr, nullptr};  // null if the source is the input itself
  OwnedLayout out_{nullptr, nullptr};
  OwnedLayout bias_{nullptr, nullptr};
  OwnedLayout stored_filters_{nullptr, nullptr};
  OwnedLayout wanted_filters_{nullptr, nullptr};
  std::optional<Primitive> primitive_;
};

// The one copy of some constant filters, in the layout that their first plan wanted. It takes the place of their pages
// in memory. A plan that wants another layout reorders this copy on each call.
struct CpuConvolutions::PackedFilters {
  OwnedLayout stored;
  OwnedLayout layout;
  std::unique_ptr<std::byte, void (*)(void*)> data;
};

const CpuConvolutions::PackedFilters* CpuConvolutions::pack(Host& host, const Plan& plan, std::byte* filters) {
  const OwnedLayout& stored = plan.stored_filters();
  const OwnedLayout& wanted = plan.wanted_filters();
  const std::scoped_lock lock(packed_mutex_);
  auto found = packed_.find(filters);
  if (found == packed_.end()) {
    if (are_equal(stored, wanted)) return nullptr;
    const std::span<const std::byte> bytes(filters, bytes_in(stored));
    std::shared_ptr<PackedFilters> packed;
    if (is_mapped_from_file(bytes)) {
      void* memory = nullptr;
      if (posix_memalign(&memory, kPackedAlignment, bytes_in(wanted)) != 0) throw std::bad_alloc();
      decltype(PackedFilters::data) data(static_cast<std::byte*>(memory), std::free);
      reorder(host, stored, filters, wanted, data.get());
      drop_mapped_pages(bytes);
      packed =
          std::make_shared<PackedFilters>(PackedFilters{clone(stored.get()), clone(wanted.get()), std::move(data)});
    }
    found = packed_.emplace(filters, std::move(packed)).first;
  }
  // Another view of the weight may start at the same address.
  return found->second && are_equal(found->second->stored, stored) ? found->second.get() : nullptr;
}

void CpuConvolutions::convolve(Host& host, const ConvolutionShape& shape, const TensorInfo& out,
                               const TensorInfo& input, const TensorInfo& filters, const TensorInfo* bias,
                               bool is_constant) {
  FLYBACK_ASSERT(shape.dtype == DType::Float32, "oneDNN cannot convolve ", shape.dtype);
  const Problem problem{shape, bias != nullptr, openmp().threads()};
  const std::shared_ptr<const Plan> plan = plans_.find(problem, [&] { return std::make_shared<Plan>(problem); });
  const PackedFilters* packed = is_constant ? pack(host, *plan, filters.data) : nullptr;
  plan->run(host, out.data, input.data, packed != nullptr ? packed->layout : plan->stored_filters(),
            packed != nullptr ? packed->data.get() : filters.data, bias != nullptr ? bias->data : nullptr);
}

}  // namespace flyback

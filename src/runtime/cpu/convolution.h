// Convolutions on the CPU, through oneDNN's primitives.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/bounded_cache.h"
#include "runtime/convolution_shape.h"
#include "runtime/host.h"

namespace flyback {

// As CpuLibrary::convolve.
class CpuConvolutions {
 public:
  void convolve(Host& host, const ConvolutionShape& shape, const TensorInfo& out, const TensorInfo& input,
                const TensorInfo& filters, const TensorInfo* bias, bool is_constant);

 private:
  struct Problem {
    ConvolutionShape shape;
    bool has_bias;
    int threads;  // a primitive divides its work when it is made

    friend auto operator<=>(const Problem&, const Problem&) = default;
  };
  class Plan;
  struct PackedFilters;

  static constexpr std::size_t kMostPlans = 512;

  // Null if the filters are to be read where they lie.
  const PackedFilters* pack(Host& host, const Plan& plan, std::byte* filters);

  BoundedCache<Problem, const Plan> plans_{kMostPlans};
  std::mutex packed_mutex_;
  std::map<const std::byte*, std::shared_ptr<const PackedFilters>> packed_;  // never erased
};

}  // namespace flyback

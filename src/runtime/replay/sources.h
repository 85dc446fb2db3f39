// All that can differ between two runs of a stretch: addresses, and values that kernels take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "runtime/host.h"
#include "runtime/replay/spans.h"
#include "runtime/replay/stretches.h"
#include "runtime/run_values.h"

namespace flyback {

// A word for each source.
using Snapshot = std::vector<std::uint64_t>;

class Sources {
 public:
  static constexpr std::size_t kArena = 0;

  // `plan` must outlive it.
  Sources(const Plan& plan, const Span& span, const Stretch& stretch);

  void read(const RunValues& values, const std::byte* arena, Host& host, Snapshot& snapshot) const;

  // The places in Stretch::work of the steps that depend on a source.
  [[nodiscard]] std::span<const std::size_t> users(std::size_t source) const { return sources_[source].users; }

 private:
  struct Source {
    enum class Kind : std::uint8_t { Arena, Buffer, Symbol, Scalar, Faults };
    Kind kind;
    int id = -1;                   // of the buffer or the symbol
    const Expr* offset = nullptr;  // of a Scalar
    DType dtype = DType::Other;
    std::vector<std::size_t> users = {};
  };

  std::vector<Source> sources_;
};

}  // namespace flyback

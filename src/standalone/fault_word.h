// The word that a GPU kernel sets when it meets a bad index. It lies in pinned memory, so reading it costs no copy.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cuda/gpu.h"

namespace flyback {

class FaultWord {
 public:
  // If it `lasts`, a fault is reported until clear(). Otherwise it is reported once.
  FaultWord(std::shared_ptr<Gpu> gpu, bool lasts);

  [[nodiscard]] void* on_gpu() const { return on_gpu_; }

  // Throws an IndexError if a kernel that has run so far set the word.
  void check() const;
  void clear() const;

 private:
  struct Free {
    std::shared_ptr<Gpu> gpu;
    void operator()(std::int32_t* word) const noexcept;
  };
  std::unique_ptr<std::int32_t, Free> word_;
  void* on_gpu_ = nullptr;
  bool lasts_;
};

}  // namespace flyback

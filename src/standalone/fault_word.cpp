#include "standalone/fault_word.h"

#include <atomic>

#include "support/error.h"

namespace flyback {

FaultWord::FaultWord(std::shared_ptr<Gpu> gpu, bool lasts) : lasts_(lasts) {
  const CudaDriver& driver = gpu->driver();
  const ContextScope context(*gpu);
  void* word = nullptr;
  driver.check(driver.allocate_pinned(&word, sizeof(std::int32_t), CudaDriver::kPinnedAndMapped),
               "allocate pinned memory");
  word_ = {static_cast<std::int32_t*>(word), Free{std::move(gpu)}};
  driver.check(driver.map_pinned(&on_gpu_, word, 0), "map pinned memory");
  clear();
}

void FaultWord::Free::operator()(std::int32_t* word) const noexcept {
  try {
    const ContextScope context(*gpu);
    gpu->wait_for_all_work();
    gpu->driver().free_pinned(word);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and the memory went with it
  }
}

void FaultWord::check() const {
  if (std::atomic_ref(*word_).load() == 0) return;
  if (!lasts_) clear();
  throw IndexError(
      concat("index out of range: in this run or an earlier one, an index tensor held a value outside the "
             "dimension that it indexes",
             lasts_ ? ". Reset the instance before it runs again" : ""));
}

void FaultWord::clear() const { std::atomic_ref(*word_).store(0); }

}  // namespace flyback

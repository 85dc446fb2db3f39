// An array for a per-call path, whose length is known only at run time. A short one takes no memory from the heap.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

namespace flyback {

template <class T, std::size_t kShort = 32>
class SmallArray : public std::span<T> {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  explicit SmallArray(std::size_t size) : spilled_(size > kShort ? size : 0) {
    T* first = size > kShort ? spilled_.data() : reinterpret_cast<T*>(inside_.data());
    std::uninitialized_value_construct_n(first, size);
    std::span<T>::operator=({first, size});
  }
  SmallArray(const SmallArray&) = delete;
  SmallArray& operator=(const SmallArray&) = delete;

 private:
  alignas(T) std::array<std::byte, sizeof(std::array<T, kShort>)> inside_;
  std::vector<T> spilled_;
};

}  // namespace flyback

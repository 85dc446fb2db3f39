// A whole file in memory, read-only.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace flyback {

class MappedFile {
 public:
  // An InputError if `path` is not a regular file that can be read.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::span<const std::byte> bytes() const { return {start_, size_}; }

  // Stops the pages in and around `part` from counting as resident. They can still be read.
  void evict(std::span<const std::byte> part) const;

 private:
  std::byte* start_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace flyback

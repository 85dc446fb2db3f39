// The disk cache. Threads and processes need no lock to share it: an entry appears whole, by a rename, or not at all.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "support/files.h"

namespace flyback {

// $FLYBACK_CACHE_DIR, else $XDG_CACHE_HOME/flyback, else ~/.cache/flyback. Empty if there is no home folder either.
std::filesystem::path cache_folder();

struct CacheUsage {
  std::uint64_t entries = 0;
  std::uint64_t bytes = 0;
};

// Tells other processes that this one is making an entry. The system ends it if the process dies.
class Claim {
 public:
  Claim(const std::filesystem::path& folder, std::string_view key);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  // False only if another process has it. Where files cannot be locked, everyone does.
  [[nodiscard]] bool is_granted() const { return is_granted_; }

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
  bool is_granted_ = true;
};

class DiskCache {
 public:
  static constexpr std::uint64_t kDefaultLimitBytes = std::uint64_t{1} << 30;

  // Touches no file. Folders are made by the first store.
  explicit DiskCache(std::filesystem::path folder = cache_folder(), std::uint64_t limit_bytes = kDefaultLimitBytes);

  // An entry that is damaged, or that holds another key, is a miss.
  [[nodiscard]] std::optional<std::string> load(std::string_view key) const;

  // Past the limit, the least recently used entries go. Throws std::filesystem::filesystem_error if it cannot write.
  void store(std::string_view key, std::string_view value) const;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::uint64_t limit_bytes() const { return limit_bytes_; }
  [[nodiscard]] CacheUsage usage() const;

  // Removes the entries and none of the folder's other files. Throws a ToolchainError if one cannot be removed.
  void clear() const;

 private:
  void account_for(std::uint64_t bytes) const;
  [[nodiscard]] std::uint64_t evict() const;

  std::filesystem::path folder_;
  std::uint64_t limit_bytes_;
};

}  // namespace flyback

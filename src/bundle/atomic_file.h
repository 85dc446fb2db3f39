// A file that appears whole or not at all.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "support/files.h"

namespace flyback {

// Writes to a temporary file beside `path`, or beside the file that `path` links to. Unless commit() succeeds, that
// is removed and `path` stays as it was. Failures are InputErrors.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::span<const std::byte> bytes);
  void commit();

 private:
  int create_temporary();
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;  // empty once it is committed
  FileDescriptor file_;
};

}  // namespace flyback

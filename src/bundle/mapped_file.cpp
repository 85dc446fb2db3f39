#include "bundle/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "support/error.h"
#include "support/files.h"

namespace flyback {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto failure = [&](const char* action) {
    const std::string cause = std::generic_category().message(errno);
    return InputError(concat("cannot ", action, " ", path.string(), ": ", cause));
  };
  // Without O_NONBLOCK, opening a named pipe would hang.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) throw failure("open");
  if (!S_ISREG(status.st_mode)) {
    throw InputError(concat("cannot read ", path.string(), ": expected a regular file, got ",
                            S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device"));
  }
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;
  void* const start = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) throw failure("map");
  start_ = static_cast<std::byte*>(start);
}

MappedFile::~MappedFile() {
  if (start_ != nullptr) munmap(start_, size_);
}

void MappedFile::evict(std::span<const std::byte> part) const {
  if (part.empty()) return;
  // A fault maps the neighbours of its page too, up to a huge page of them.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const auto offset = static_cast<std::size_t>(part.data() - start_);
  const std::size_t begin = (std::max(offset, kHugePage) - kHugePage) / kHugePage * kHugePage;
  const std::size_t end = std::min(size_, offset + part.size() + kHugePage);
  madvise(start_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace flyback

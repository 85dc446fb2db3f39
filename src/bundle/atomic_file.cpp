#include "bundle/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "support/error.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

fs::path destination(const fs::path& path) {
  if (path.empty()) throw InputError("expected the name of a file to write, got an empty one");
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::exists(status)) return path;
  // A rename would put a regular file in the place of a device.
  if (!fs::is_regular_file(status)) {
    throw InputError(concat("cannot write ", path.string(), ": expected a regular file, got ",
                            fs::is_directory(status) ? "a folder" : "a pipe or a device"));
  }
  const fs::path real = fs::canonical(path, error);
  return error ? path : real;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) : path_(destination(path)), file_(create_temporary()) {}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

// mkstemp would ignore the umask, and make a file that only its owner can read.
int AtomicFile::create_temporary() {
  static std::atomic<unsigned> serial = 0;
  while (true) {
    temporary_ = path_.parent_path() / concat(".flyback-", getpid(), "-", serial++, ".tmp");
    const int descriptor = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor >= 0) return descriptor;
    if (errno != EEXIST) fail();
  }
}

void AtomicFile::fail() const {
  const std::string cause = std::generic_category().message(errno);
  throw InputError(concat("cannot write ", path_.string(), ": ", cause));
}

void AtomicFile::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail();
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
  // This only makes the new name last through a power cut, and some file systems refuse it.
  const FileDescriptor folder(open((path_.parent_path() / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.get() >= 0) fsync(folder.get());
}

}  // namespace flyback

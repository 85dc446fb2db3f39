#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <system_error>

#include "support/text.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = "flyback-scratch-";
constexpr std::time_t kAbandonedAfterSeconds = 86'400;

// Empty on failure, with errno set.
fs::path make_temporary_folder(const fs::path& parent) {
  std::string name = (fs::absolute(parent) / kTemporaryPrefix).string() + "XXXXXX";
  return mkdtemp(name.data()) != nullptr ? name : "";
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

void throw_file_error(const std::string& action, const fs::path& path) {
  const std::error_code code(errno, std::generic_category());
  throw fs::filesystem_error(action, path, code);
}

std::optional<std::string> read_file(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would hang.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file.get(), bytes.data() + done, bytes.size() - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    done += static_cast<std::size_t>(count);
  }
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file.get() < 0) throw_file_error("cannot create", path);
  while (!bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error("cannot write", path);
    bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

std::string file_stamp(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  struct stat status = {};
  if (error || stat(real.c_str(), &status) != 0) return path.string();
  return concat(real.string(), ' ', status.st_size, ' ', status.st_mtim.tv_sec, '.', status.st_mtim.tv_nsec);
}

void make_private_folders(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return;
  if (path.has_relative_path() && path.has_parent_path()) make_private_folders(path.parent_path());
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) throw_file_error("cannot create", path);
  if (!fs::is_directory(path, ignored)) {
    throw fs::filesystem_error("cannot create", path, std::make_error_code(std::errc::not_a_directory));
  }
}

TemporaryFolder::TemporaryFolder() {
  const char* preferred = std::getenv("TMPDIR");
  if (preferred != nullptr && *preferred != '\0') path_ = make_temporary_folder(preferred);
  if (path_.empty()) path_ = make_temporary_folder("/tmp");
  if (path_.empty()) throw_file_error("cannot create a folder in", "/tmp");
}

TemporaryFolder::TemporaryFolder(const fs::path& parent) : path_(make_temporary_folder(parent)) {
  if (path_.empty()) throw_file_error("cannot create a folder in", parent);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void TemporaryFolder::sweep_neighbours_once() const {
  static std::atomic_flag swept;
  if (!swept.test_and_set()) sweep(path_.parent_path());
}

void TemporaryFolder::sweep(const fs::path& parent) {
  const std::time_t cutoff = std::time(nullptr) - kAbandonedAfterSeconds;
  std::error_code error;
  for (fs::directory_iterator item(parent, error), end; !error && item != end; item.increment(error)) {
    const fs::path& path = item->path();
    struct stat status = {};
    if (path.filename().string().starts_with(kTemporaryPrefix) && lstat(path.c_str(), &status) == 0 &&
        status.st_uid == geteuid() && status.st_mtime < cutoff) {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }
  }
}

}  // namespace flyback

// Whole files and scratch folders. Failures are std::filesystem::filesystem_error.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace flyback {

// Closes a file descriptor at the end of a scope. A negative one stands for none.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor) : descriptor_(descriptor) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// Throws for the failure that errno describes.
[[noreturn]] void throw_file_error(const std::string& action, const std::filesystem::path& path);

// Empty if `path` is not a regular file that can be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

// Makes or replaces a file that only its owner can read.
void write_file(const std::filesystem::path& path, std::string_view bytes);

// A file's real path, size and time of change: text that differs once the file is replaced.
std::string file_stamp(const std::filesystem::path& path);

// Makes a folder and its missing parents, each with mode 0700.
void make_private_folders(const std::filesystem::path& path);

// A new private folder, removed with its contents at the end of a scope.
class TemporaryFolder {
 public:
  // By default it is in $TMPDIR, or in /tmp if that cannot be used.
  TemporaryFolder();
  explicit TemporaryFolder(const std::filesystem::path& parent);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Removes this user's temporary folders in `parent` that killed processes left: those unchanged for a day.
  static void sweep(const std::filesystem::path& parent);
  // Sweeps this one's parent, if no other has done so in this process.
  void sweep_neighbours_once() const;

 private:
  std::filesystem::path path_;
};

}  // namespace flyback

// Shared libraries that are opened on first use.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace flyback {

// Folders to search before the system's, such as the lib folders of NVIDIA's wheels.
void set_library_folders(std::vector<std::filesystem::path> folders);

// A library that stays loaded for the life of the process.
class SharedLibrary {
 public:
  // Takes a copy of any of `names` that the process has loaded, else the first in the library folders, else the
  // system's. Throws a ToolchainError that names `what`, where it looked, and `cure`.
  static SharedLibrary open(const std::vector<std::string>& names, const std::string& what, const std::string& cure);

  // Sets `function` to the symbol, or to null if the library has none.
  template <class Function>
  bool find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(address(symbol));
    return function != nullptr;
  }

  // The same, but a missing symbol is a ToolchainError that names it.
  template <class Function>
  void require(const char* symbol, Function*& function) const {
    if (!find(symbol, function)) throw_missing(symbol);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  [[nodiscard]] void* address(const char* symbol) const;
  [[noreturn]] void throw_missing(const char* symbol) const;

  void* handle_ = nullptr;
  std::filesystem::path path_;
  std::string cure_;
};

}  // namespace flyback

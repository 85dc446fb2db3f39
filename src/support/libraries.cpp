#include "support/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <mutex>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

std::mutex folders_mutex;
std::vector<fs::path> search_folders;

std::vector<fs::path> library_folders() {
  const std::scoped_lock lock(folders_mutex);
  return search_folders;
}

// Null if nothing loads, and then `failures` has the loader's reason for each attempt.
void* load(const std::vector<std::string>& names, const std::vector<fs::path>& folders,
           std::vector<std::string>& failures) {
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return handle;
  }
  std::vector<fs::path> candidates;
  for (const fs::path& folder : folders) {
    for (const std::string& name : names) {
      std::error_code ignored;
      if (fs::exists(folder / name, ignored)) candidates.push_back(folder / name);
    }
  }
  candidates.insert(candidates.end(), names.begin(), names.end());
  for (const fs::path& candidate : candidates) {
    if (void* handle = dlopen(candidate.c_str(), RTLD_LAZY | RTLD_LOCAL)) return handle;
    if (const char* reason = dlerror()) failures.emplace_back(reason);
  }
  return nullptr;
}

}  // namespace

void set_library_folders(std::vector<fs::path> folders) {
  const std::scoped_lock lock(folders_mutex);
  search_folders = std::move(folders);
}

SharedLibrary SharedLibrary::open(const std::vector<std::string>& names, const std::string& what,
                                  const std::string& cure) {
  const std::vector<fs::path> folders = library_folders();
  std::vector<std::string> failures;
  SharedLibrary library;
  library.handle_ = load(names, folders, failures);
  if (library.handle_ == nullptr) {
    const std::string places = join(folders, "", [](const fs::path& folder) { return folder.string() + ", "; });
    throw ToolchainError(concat("cannot load ", what, ": looked for ", join(names, " or "), " in ", places,
                                "the system's library path (", join(failures, "; "), "). ", cure));
  }
  const link_map* map = nullptr;
  if (dlinfo(library.handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) library.path_ = map->l_name;
  library.cure_ = cure;
  return library;
}

void* SharedLibrary::address(const char* symbol) const { return dlsym(handle_, symbol); }

void SharedLibrary::throw_missing(const char* symbol) const {
  throw ToolchainError(concat(path_.string(), " has no ", symbol, ", so it may be too old. ", cure_));
}

}  // namespace flyback

#include "standalone/library_folders.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <system_error>

#include "support/libraries.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// In order of name. A folder that cannot be read has none.
Paths entries_of(const fs::path& folder, const std::string& prefix = "") {
  Paths entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with(prefix)) entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

Paths libraries_of_wheels(const fs::path& packages) {
  // CUDA 13's wheels share one folder; older ones have a folder each.
  Paths folders{packages / "nvidia/cu13/lib"};
  for (const fs::path& wheel : entries_of(packages / "nvidia")) folders.push_back(wheel / "lib");
  // oneDNN's wheel installs into PREFIX/lib. Packages lie in PREFIX/lib/python3.N/site-packages, in a virtual
  // environment and with --user alike, but in PREFIX itself with --target.
  for (const fs::path& prefix : {packages.parent_path().parent_path().parent_path(), packages}) {
    if (is_present(prefix / "lib/libdnnl.so.3")) folders.push_back(prefix / "lib");
  }
  folders.push_back(packages / "torch/lib");  // for libgomp.so.1, which a system with no compiler may lack
  return folders;
}

// Empty if the system does not say.
fs::path own_folder() {
  static const char kMarker = 0;
  Dl_info info;
  void* map = nullptr;
  if (dladdr1(&kMarker, &info, &map, RTLD_DL_LINKMAP) == 0) return {};
  const char* name = static_cast<const link_map*>(map)->l_name;  // a program's is empty
  std::error_code ignored;
  return fs::canonical(*name != '\0' ? name : "/proc/self/exe", ignored).parent_path();
}

Paths package_folders_around(const fs::path& folder) {
  const fs::path parent = folder.parent_path();
  Paths candidates{parent.parent_path(), parent};  // from flyback/lib or flyback/bin; from bin, with --target
  if (folder.filename() == "bin") {
    for (const char* lib : {"lib", "lib64"}) {
      for (const fs::path& python : entries_of(parent / lib, "python3")) {
        candidates.insert(candidates.end(), {python / "site-packages", python / "dist-packages"});
      }
    }
  }
  std::erase_if(candidates,
                [](const fs::path& packages) { return entries_of(packages / "flyback", "_core.").empty(); });
  return candidates;
}

void add_library_folders(const Paths& folders) {
  static std::mutex mutex;
  static Paths known;
  const std::scoped_lock lock(mutex);
  const std::size_t count = known.size();
  for (const fs::path& folder : folders) {
    if (std::ranges::find(known, folder) == known.end() && is_present(folder)) known.push_back(folder);
  }
  if (known.size() > count) set_library_folders(known);
}

}  // namespace

void find_library_folders() {
  static std::once_flag once;
  std::call_once(once, [] {
    const fs::path folder = own_folder();
    if (folder.empty()) return;
    const auto is_shared = [](const fs::path& file) {
      return file.filename().string().find(".so.") != std::string::npos;
    };
    if (std::ranges::any_of(entries_of(folder, "lib"), is_shared)) add_library_folders({folder});
    add_package_folders(package_folders_around(folder));
  });
}

void add_package_folders(const Paths& folders) {
  for (const fs::path& folder : folders) {
    std::error_code error;
    const fs::path packages = fs::canonical(folder, error);
    if (!error) add_library_folders(libraries_of_wheels(packages));
  }
}

}  // namespace flyback

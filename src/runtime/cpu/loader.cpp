#include "runtime/cpu/loader.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <string>
#include <unordered_map>

#include "support/error.h"
#include "support/files.h"

namespace flyback {
namespace {

constexpr int kOpenFlags = RTLD_NOW | RTLD_LOCAL;

// dlopen hands back the old library for a path that it has seen, and descriptors' numbers are reused. So each path
// spells out a serial number in binary, in steps that lead nowhere: "./" and "/".
std::string unique_path(int descriptor, std::size_t serial) {
  std::string path = "/proc/self/fd/./";
  for (; serial != 0; serial /= 2) path += serial % 2 != 0 ? "./" : "/";
  return concat(path, descriptor);
}

// Null if the system refuses. The mapping outlives the descriptor, so kernels do not count against the limit on those.
void* open_from_memory(std::string_view binary, std::size_t serial) {
  const FileDescriptor file(memfd_create("flyback-kernel", MFD_CLOEXEC));
  if (file.get() < 0) return nullptr;
  while (!binary.empty()) {
    const ssize_t written = write(file.get(), binary.data(), binary.size());
    if (written <= 0) return nullptr;
    binary.remove_prefix(written);
  }
  return dlopen(unique_path(file.get(), serial).c_str(), kOpenFlags);
}

void* open_from_file(const KernelCode& kernel, std::size_t serial) {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / concat("kernel", serial, ".so");
  write_file(path, kernel.binary);
  if (void* library = dlopen(path.c_str(), kOpenFlags)) return library;
  throw ToolchainError(concat("cannot load the CPU kernel ", kernel.name, ": ", dlerror(),
                              ". If that folder does not allow programs to run, set TMPDIR to one that does."));
}

}  // namespace

CpuEntry* load_cpu_kernel(const KernelCode& kernel) {
  static std::mutex mutex;
  static std::unordered_map<std::string, void*> libraries;
  const std::scoped_lock lock(mutex);
  auto found = libraries.find(kernel.binary);
  if (found == libraries.end()) {
    void* library = open_from_memory(kernel.binary, libraries.size());
    if (library == nullptr) library = open_from_file(kernel, libraries.size());
    found = libraries.emplace(kernel.binary, library).first;
  }
  void* entry = dlsym(found->second, kernel.name.c_str());
  FLYBACK_ASSERT(entry != nullptr, "a kernel's binary has no ", kernel.name);
  return reinterpret_cast<CpuEntry*>(entry);
}

}  // namespace flyback

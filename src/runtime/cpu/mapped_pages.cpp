#include "runtime/cpu/mapped_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace flyback {

bool is_mapped_from_file(std::span<const std::byte> bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(bytes.data());
  std::ifstream maps("/proc/self/maps");
  maps.imbue(std::locale::classic());
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  char dash = 0;
  while (maps >> std::hex >> begin >> dash >> end && begin <= first) {
    if (first + bytes.size() <= end) {
      std::string access;
      std::string offset;
      std::string device;
      std::string inode;
      return maps >> access >> offset >> device >> inode && access.starts_with("r-") && inode != "0";
    }
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return false;
}

void drop_mapped_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto first = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t begin = (first + page - 1) / page * page;
  const std::uintptr_t end = (first + bytes.size()) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);  // failure only costs memory
}

}  // namespace flyback

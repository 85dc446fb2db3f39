#include "triton/cubin.h"

#include <elf.h>

#include <cstdint>
#include <map>
#include <optional>

#include "support/error.h"

namespace flyback {
namespace {

// A kernel's .nv.info section is a list of these. One of the sized format has `value` more bytes.
struct Attribute {
  std::uint8_t format;
  std::uint8_t id;
  std::uint16_t value;
};
constexpr std::uint8_t kSizedFormat = 4;
constexpr std::uint8_t kParameterInfo = 0x17;
constexpr std::uint8_t kLargeParameterInfo = 0x45;  // where the parameters pass 4 KiB

struct ParameterInfo {
  std::uint32_t symbol;
  std::uint16_t position;
  std::uint16_t offset;
  std::uint32_t size_and_flags;
};

class Reader {
 public:
  Reader(std::string_view cubin, std::string_view kernel) : cubin_(cubin), kernel_(kernel) {
    if (!cubin.starts_with(ELFMAG)) refuse("it is no ELF file");
    header_ = read<Elf64_Ehdr>(0);
  }

  [[nodiscard]] CubinKernel run() const {
    const std::optional<Elf64_Shdr> info = find_section(".nv.info.");
    if (!info) refuse("it has no such kernel");
    std::map<int, int> bytes_by_position;
    for (std::uint64_t at = info->sh_offset; at - info->sh_offset < info->sh_size;) {
      const auto attribute = read<Attribute>(at);
      at += sizeof(attribute);
      if (attribute.id == kParameterInfo || attribute.id == kLargeParameterInfo) {
        const auto parameter = read<ParameterInfo>(at);
        const std::uint32_t word = parameter.size_and_flags;
        bytes_by_position[parameter.position] =
            static_cast<int>(attribute.id == kParameterInfo ? word >> 18 : word & 0xffff);
      }
      if (attribute.format == kSizedFormat) at += attribute.value;
    }
    CubinKernel found;
    for (const auto& [position, bytes] : bytes_by_position) found.parameter_bytes.push_back(bytes);
    if (const auto shared = find_section(".nv.shared.")) found.static_shared_bytes = static_cast<int>(shared->sh_size);
    return found;
  }

 private:
  [[noreturn]] void refuse(const char* why) const {
    throw ToolchainError(concat("cannot read the cubin of ", kernel_, ": ", why));
  }

  [[nodiscard]] std::string_view from(std::uint64_t offset, std::size_t least_bytes) const {
    if (offset > cubin_.size() || cubin_.size() - offset < least_bytes) refuse("it is cut short");
    return cubin_.substr(offset);
  }

  template <class T>
  [[nodiscard]] T read(std::uint64_t offset) const {
    T value;
    from(offset, sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  [[nodiscard]] Elf64_Shdr section(std::uint64_t index) const {
    return read<Elf64_Shdr>(header_.e_shoff + index * header_.e_shentsize);
  }

  [[nodiscard]] std::optional<Elf64_Shdr> find_section(std::string_view prefix) const {
    const std::string name = concat(prefix, kernel_, '\0');
    const std::uint64_t names = section(header_.e_shstrndx).sh_offset;
    for (std::uint64_t index = 0; index < header_.e_shnum; ++index) {
      if (const Elf64_Shdr each = section(index); from(names + each.sh_name, 1).starts_with(name)) return each;
    }
    return std::nullopt;
  }

  std::string_view cubin_;
  std::string_view kernel_;
  Elf64_Ehdr header_{};
};

}  // namespace

CubinKernel read_cubin(std::string_view cubin, std::string_view kernel) { return Reader(cubin, kernel).run(); }

}  // namespace flyback

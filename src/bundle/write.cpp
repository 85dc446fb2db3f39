#include <utility>

#include "bundle/atomic_file.h"
#include "bundle/description.h"
#include "bundle/file.h"
#include "bundle/header.h"
#include "bundle/limits.h"
#include "bundle/validate.h"

namespace flyback {
namespace {

Bytes as_bytes(const std::string& text) { return std::as_bytes(std::span(text)); }

// Reads its own result back, so that no file is written that could not be opened.
EncodedDescription checked_description(const Bundle& bundle, std::span<const Bytes> contents) {
  validate(bundle);
  if (contents.size() != bundle.storages.size()) {
    throw BundleError(concat("expected the contents of ", bundle.storages.size(), " storages, got ", contents.size()));
  }
  std::vector<std::uint32_t> checksums;
  for (std::size_t i = 0; i < contents.size(); ++i) {
    if (std::cmp_not_equal(contents[i].size(), bundle.storages[i].bytes)) {
      throw BundleError(
          concat("expected ", bundle.storages[i].bytes, " bytes for storage ", i, ", got ", contents[i].size()));
    }
    checksums.push_back(crc32c(contents[i]));
  }
  EncodedDescription encoded = encode(bundle, checksums);
  if (encoded.description.size() > bundle_limits::kDescriptionBytes) {
    throw BundleError(concat("expected a description of at most ", bundle_limits::kDescriptionBytes, " bytes, got ",
                             encoded.description.size()));
  }
  decode(as_bytes(encoded.description), as_bytes(encoded.kernels));
  return encoded;
}

}  // namespace

void write_bundle(const std::filesystem::path& path, const Bundle& bundle, std::span<const Bytes> contents) {
  EncodedDescription encoded;
  try {
    encoded = checked_description(bundle, contents);
  } catch (const BundleError& error) {
    throw BundleError(concat("cannot write ", path.string(), ": ", error.what()));
  }
  const Bytes description = as_bytes(encoded.description);
  const Bytes kernels = as_bytes(encoded.kernels);
  BundleHeader header{.file_bytes = sizeof(BundleHeader) + description.size() + kernels.size(),
                      .description_bytes = description.size(),
                      .kernel_bytes = kernels.size(),
                      .description_checksum = crc32c(description),
                      .kernel_checksum = crc32c(kernels)};
  static constexpr std::array<std::byte, kStorageAlignment> kZeros{};
  std::vector<Bytes> parts{header.bytes(), description, kernels};
  for (const Bytes storage : contents) {
    const Bytes gap = Bytes(kZeros).first(gap_after(header.file_bytes));
    parts.insert(parts.end(), {gap, storage});
    header.file_bytes += gap.size() + storage.size();
  }
  header.checksum = header.computed_checksum();

  AtomicFile file(path);
  for (const Bytes part : parts) file.append(part);
  file.commit();
}

}  // namespace flyback

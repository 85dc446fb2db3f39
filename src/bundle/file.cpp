#include "bundle/file.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <optional>

#include "bundle/description.h"
#include "bundle/header.h"
#include "bundle/limits.h"
#include "bundle/mapped_file.h"
#include "bundle/printable.h"
#include "bundle/validate.h"

namespace flyback {
namespace {

std::string_view as_text(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

void expect_checksum(std::uint32_t got, std::uint32_t expected, std::string_view what) {
  if (got != expected) {
    throw BundleError(concat("it is damaged: expected the checksum of ", what, " to be ", expected, ", got ", got));
  }
}

BundleHeader read_header(Bytes file) {
  BundleHeader header;
  const std::string_view magic(BundleHeader::kMagic.data(), BundleHeader::kMagic.size());
  const std::string_view start = as_text(file).substr(0, magic.size());
  if (!magic.starts_with(start)) {
    throw BundleError(concat("it is not a flyback bundle: expected it to start with '", printable(magic), "', got '",
                             printable(start), "'"));
  }
  if (file.size() < sizeof header) {
    throw BundleError(concat("it is truncated: expected a header of ", sizeof header, " bytes, got ", file.size()));
  }
  std::memcpy(&header, file.data(), sizeof header);
  // Before the checksum, which a later version may keep elsewhere.
  if (header.version > BundleHeader::kVersion) {
    throw BundleError(concat("it is of a newer format: expected version ", BundleHeader::kVersion, ", got version ",
                             header.version, ". Upgrade flyback, or export the model again with this release"));
  }
  expect_checksum(header.computed_checksum(), header.checksum, "its header");
  if (header.version == 0) throw BundleError("expected a format version of at least 1, got 0");
  if (header.flags != 0 || header.reserved != BundleHeader{}.reserved) {
    throw BundleError("it is of a newer format: expected zeros in its header's reserved bytes, got other values");
  }
  if (header.file_bytes != file.size()) {
    throw BundleError(concat(file.size() < header.file_bytes ? "it is truncated" : "it is too long", ": expected ",
                             header.file_bytes, " bytes, got ", file.size()));
  }
  if (header.description_bytes > bundle_limits::kDescriptionBytes) {
    throw BundleError(concat("expected a description of at most ", bundle_limits::kDescriptionBytes, " bytes, got ",
                             header.description_bytes));
  }
  return header;
}

// Takes `size` bytes off the front of `rest`.
Bytes take(Bytes& rest, std::uint64_t size, std::string_view what) {
  if (size > rest.size()) throw BundleError(concat("expected ", size, " bytes for ", what, ", got ", rest.size()));
  const Bytes taken = rest.first(size);
  rest = rest.subspan(size);
  return taken;
}

struct AlignedDelete {
  void operator()(std::byte* bytes) const { ::operator delete(bytes, std::align_val_t{kStorageAlignment}); }
};

}  // namespace

struct BundleFile::State {
  explicit State(const std::filesystem::path& path) : name(path.string()) {
    try {
      mapping.emplace(path);
    } catch (const InputError& error) {
      throw BundleError(error.what());
    }
    naming_the_file([&] { read(mapping->bytes()); });
  }

  State(Bytes bytes, std::string file_name) : name(std::move(file_name)) {
    if (gap_after(reinterpret_cast<std::uintptr_t>(bytes.data())) != 0) {
      aligned_copy.reset(static_cast<std::byte*>(::operator new(bytes.size(), std::align_val_t{kStorageAlignment})));
      std::ranges::copy(bytes, aligned_copy.get());
      bytes = {aligned_copy.get(), bytes.size()};
    }
    naming_the_file([&] { read(bytes); });
  }

  template <class Action>
  void naming_the_file(const Action& action) const {
    try {
      action();
    } catch (const BundleError& error) {
      throw BundleError(concat("cannot read ", name, ": ", error.what()));
    }
  }

  void evict(Bytes part) const {
    if (mapping) mapping->evict(part);
  }

  void read(Bytes file) {
    const BundleHeader header = read_header(file);
    version = static_cast<int>(header.version);
    Bytes rest = file.subspan(sizeof header);
    const Bytes encoded = take(rest, header.description_bytes, "its description");
    const Bytes kernels = take(rest, header.kernel_bytes, "its kernels");
    expect_checksum(crc32c(encoded), header.description_checksum, "its description");
    expect_checksum(crc32c(kernels), header.kernel_checksum, "its kernels");
    description = decode(encoded, kernels);
    evict(file.first(file.size() - rest.size()));
    validate(description.bundle);

    for (const Storage& storage : description.bundle.storages) {
      const Bytes gap = take(rest, gap_after(file.size() - rest.size()), "the gap before a storage");
      if (as_text(gap).find_first_not_of('\0') != std::string_view::npos) {
        throw BundleError(
            concat("it is damaged: expected zeros before storage ", contents.size(), ", got other bytes"));
      }
      evict(gap);
      contents.push_back(take(rest, static_cast<std::uint64_t>(storage.bytes), "a storage"));
    }
    if (!rest.empty()) throw BundleError(concat("expected nothing after its storages, got ", rest.size(), " bytes"));
  }

  void verify(std::size_t storage) const {
    constexpr std::size_t kResidentBytes = std::size_t{4} << 20;
    std::uint32_t checksum = 0;
    for (Bytes rest = contents[storage]; !rest.empty();) {
      const Bytes part = take(rest, std::min(rest.size(), kResidentBytes), "a storage");
      checksum = crc32c(part, checksum);
      evict(part);
    }
    if (checksum == description.checksums[storage]) return;
    const std::vector<Weight>& weights = description.bundle.weights;
    const auto weight = std::ranges::find(weights, static_cast<int>(storage), &Weight::storage);
    expect_checksum(
        checksum, description.checksums[storage],
        weight == weights.end() ? concat("storage ", storage) : concat("weight '", printable(weight->name), "'"));
  }

  std::string name;
  std::optional<MappedFile> mapping;
  std::unique_ptr<std::byte, AlignedDelete> aligned_copy;
  int version = 0;
  Description description;
  std::vector<Bytes> contents;
};

BundleFile::BundleFile(const std::filesystem::path& path) : state_(std::make_unique<State>(path)) {}
BundleFile::BundleFile(Bytes bytes, std::string name) : state_(std::make_unique<State>(bytes, std::move(name))) {}
BundleFile::~BundleFile() = default;

int BundleFile::format_version() const { return state_->version; }
const Bundle& BundleFile::bundle() const { return state_->description.bundle; }
Bytes BundleFile::contents(int storage) const { return state_->contents.at(static_cast<std::size_t>(storage)); }

void BundleFile::verify_weights() const {
  state_->naming_the_file([&] {
    for (std::size_t storage = 0; storage < state_->contents.size(); ++storage) state_->verify(storage);
  });
}

}  // namespace flyback

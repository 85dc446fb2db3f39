// A bundle's file. docs/bundle-format.md describes it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "plan/bundle.h"
#include "support/error.h"

namespace flyback {

// A file that is missing, damaged or of a newer format.
struct BundleError : InputError {
  using InputError::InputError;
};

using Bytes = std::span<const std::byte>;

// `contents` has the bytes of each storage. On any failure, whatever was at `path` is left as it was.
void write_bundle(const std::filesystem::path& path, const Bundle& bundle, std::span<const Bytes> contents);

// A bundle, mapped read-only. Opening it checks all but the weights' checksums, and runs none of its code.
class BundleFile {
 public:
  explicit BundleFile(const std::filesystem::path& path);
  // `bytes` must outlive it. `name` is for messages.
  BundleFile(Bytes bytes, std::string name);
  BundleFile(const BundleFile&) = delete;
  BundleFile& operator=(const BundleFile&) = delete;
  ~BundleFile();

  [[nodiscard]] int format_version() const;
  [[nodiscard]] const Bundle& bundle() const;
  [[nodiscard]] Bytes contents(int storage) const;  // aligned to 64 bytes
  void verify_weights() const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace flyback

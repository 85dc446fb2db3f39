// A small bundle that has every kind of step, routine and atom, and ways to alter its file. The fuzzers use them too.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "bundle/file.h"

namespace flyback::sample {

// A CPU variant and a GPU one. Each has two sub-plans and then its entry. The kernels are not code.
Bundle bundle();

// A kernel's bundle with every field that only those have. Its first plan makes the output, and its second takes it.
Bundle kernel();

// The bytes of storage `index`.
std::string contents(const Bundle& bundle, std::size_t index);

void write(const std::filesystem::path& path, const Bundle& bundle);

inline Bytes bytes(const std::string& text) { return std::as_bytes(std::span(text)); }

// `file` with its description edited, and its lengths and checksums made right. One too short for that stays as it is.
std::string resealed(const std::string& file, const std::function<void(std::string&)>& edit_description);

}  // namespace flyback::sample

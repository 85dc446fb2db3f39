#include "bundle/safetensors.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "sample.h"
#include "support/files.h"

namespace flyback {
namespace {

using sample::bytes;
using testing::HasSubstr;

std::string file_of(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\1');
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return concat('"', name, R"(":{"data_offsets":)", offsets, R"(,"dtype":")", dtype, R"(","shape":)", shape, "}");
}

std::string error_reading(const std::string& file) {
  try {
    read_safetensors(bytes(file), "in");
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST(Safetensors, WritesAlignedTensorsAndReadsThemBack) {
  const TemporaryFolder folder;
  const std::string ones(8, '\1');
  std::vector<NamedTensor> tensors{{"mask", DType::Bool, {3}, bytes(ones).first(3)},
                                   {"none", DType::BFloat16, {0, 2}, {}},
                                   {"step", DType::Int64, {}, bytes(ones)}};
  write_safetensors(folder.path() / "out", tensors);
  std::string header = concat("{", entry("mask", "BOOL", "[3]", "[8,11]"), ",", entry("none", "BF16", "[0,2]", "[8,8]"),
                              ",", entry("step", "I64", "[]", "[0,8]"), "}");
  while (header.size() % 8 != 0) header += ' ';
  const std::string file = file_of(header, 11);
  EXPECT_EQ(read_file(folder.path() / "out"), file);

  const std::vector<NamedTensor> read = read_safetensors(bytes(file), "out");
  ASSERT_EQ(read.size(), 3);
  for (int i = 0; i < 3; ++i) {
    const NamedTensor& written = tensors[2 - i];
    EXPECT_EQ(std::tie(read[i].name, read[i].dtype, read[i].sizes),
              std::tie(written.name, written.dtype, written.sizes));
    EXPECT_TRUE(std::ranges::equal(read[i].elements, written.elements));
  }
  for (std::size_t size = 0; size < file.size(); ++size)
    EXPECT_THAT(error_reading(file.substr(0, size)), HasSubstr("expected"));

  tensors[0].name = "step";
  EXPECT_THROW(write_safetensors(folder.path() / "out", tensors), InputError);
  EXPECT_EQ(read_file(folder.path() / "out"), file);
}

TEST(Safetensors, SaysWhatIsWrong) {
  const std::string x = entry("x", "F32", "[2]", "[0,8]");
  const auto error = [](const std::string& entries) { return error_reading(file_of("{" + entries + "}", 8)); };
  EXPECT_EQ(error(x + R"(,"__metadata__":{"format":"pt"})"), "");
  const std::pair<std::string, const char*> cases[] = {
      {x + ",", "a header of JSON"},
      {x + "," + x, "'x' twice"},
      {x + "," + entry("y", "F32", "[1]", "[4,8]"), "'y' to start at 8"},
      {"", "expected 0 bytes of data, got 8"},
      {R"("\u001b":1)", R"(tensor '\x1b': expected an object with 'dtype')"},
      {R"("x":[[[1]]])", "deeper nesting"},
      {entry("x", "C64", "[1]", "[0,8]"), R"(F8_E5M2, got "C64")"},
      {entry("x", "F32", "[3]", "[0,8]"), "expected 12 bytes for f32[3], got 8"},
      {entry("x", "F32", "[-2]", "[0,8]"), "not negative, got [-2]"},
      {entry("x", "F32", "[4611686018427387906]", "[0,8]"), "counted in 64 bits"},
      {entry("x", "F32", "[2]", "[4,12]"), "within the 8 bytes"},
  };
  for (const auto& [entries, message] : cases) EXPECT_THAT(error(entries), HasSubstr(message));
}

}  // namespace
}  // namespace flyback

#include "bundle/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "bundle/atomic_file.h"
#include "bundle/limits.h"
#include "bundle/printable.h"

namespace flyback {
namespace {

using Json = nlohmann::json;

constexpr std::uint64_t kMostHeaderBytes = 1U << 24;
constexpr std::size_t kMostEntries = 10'000;
constexpr std::string_view kMetadata = "__metadata__";

struct DTypeName {
  DType dtype;
  std::string_view name;
};

constexpr DTypeName kNames[] = {
    {DType::Bool, "BOOL"},   {DType::UInt8, "U8"},           {DType::Int8, "I8"},           {DType::Int16, "I16"},
    {DType::Int32, "I32"},   {DType::Int64, "I64"},          {DType::Float16, "F16"},       {DType::BFloat16, "BF16"},
    {DType::Float32, "F32"}, {DType::Float64, "F64"},        {DType::UInt16, "U16"},        {DType::UInt32, "U32"},
    {DType::UInt64, "U64"},  {DType::Float8E4M3, "F8_E4M3"}, {DType::Float8E5M2, "F8_E5M2"}};

[[noreturn]] void refuse(std::string_view expected, std::string_view got) {
  throw InputError(concat("expected ", expected, ", got ", got));
}

std::string in_quotes(std::string_view name) { return concat("'", printable(name), "'"); }

// The parser alone would take any nesting, and the last of two equal names.
Json parse_header(std::string_view text) {
  if (!text.starts_with('{')) refuse("a header that starts with '{'", in_quotes(text.substr(0, 8)));
  std::set<std::string> names;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    using Event = Json::parse_event_t;
    if ((event == Event::object_start && depth > 1) || (event == Event::array_start && depth > 2)) {
      refuse("a header with one flat object for each tensor", "deeper nesting");
    }
    if (event == Event::key && depth == 1) {
      const auto& name = parsed.get_ref<const std::string&>();
      if (!names.insert(name).second) refuse("distinct names", concat(in_quotes(name), " twice"));
      if (names.size() > kMostEntries) refuse(concat("at most ", kMostEntries, " tensors"), "more");
    }
    return true;
  };
  try {
    return Json::parse(text, watch);
  } catch (const Json::exception& error) {
    refuse("a header of JSON", printable(error.what()));
  }
}

const Json& member(const Json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end()) refuse(concat("an object with '", key, "'"), printable(entry.dump()));
  return *found;
}

std::vector<std::int64_t> counts(const Json& entry, const char* key) {
  const Json& list = member(entry, key);
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && std::in_range<std::int64_t>(value.get<std::uint64_t>());
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    refuse(concat("'", key, "' to list integers that are not negative"), printable(list.dump()));
  }
  return list.get<std::vector<std::int64_t>>();
}

DType read_dtype(const Json& entry) {
  const Json& dtype = member(entry, "dtype");
  for (const DTypeName& known : kNames) {
    if (dtype.is_string() && dtype.get_ref<const std::string&>() == known.name) return known.dtype;
  }
  refuse(concat("one of the dtypes ", join(kNames, ", ", [](const DTypeName& known) { return known.name; })),
         printable(dtype.dump()));
}

void check_length(const NamedTensor& tensor) {
  if (tensor.sizes.size() > bundle_limits::kRank) {
    refuse(concat("at most ", bundle_limits::kRank, " dims"), concat(tensor.sizes.size()));
  }
  // Even an empty tensor's strides must fit.
  std::int64_t bytes = bytes_of(tensor.dtype);
  for (const std::int64_t size : tensor.sizes) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      refuse("a shape whose bytes can be counted in 64 bits", concat("[", join(tensor.sizes), "]"));
    }
  }
  if (std::ranges::count(tensor.sizes, 0) > 0) bytes = 0;
  if (std::cmp_not_equal(bytes, tensor.elements.size())) {
    refuse(concat(bytes, " bytes for ", tensor.dtype, "[", join(tensor.sizes), "]"), concat(tensor.elements.size()));
  }
}

NamedTensor read_tensor(const std::string& name, const Json& entry, Bytes data) {
  try {
    NamedTensor tensor{name, read_dtype(entry), counts(entry, "shape"), {}};
    const std::vector<std::int64_t> offsets = counts(entry, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > std::ssize(data)) {
      refuse(concat("a start and an end within the ", data.size(), " bytes of data"),
             concat("[", printable(join(offsets)), "]"));
    }
    tensor.elements = data.first(offsets[1]).subspan(offsets[0]);
    check_length(tensor);
    return tensor;
  } catch (const InputError& error) {
    throw InputError(concat("tensor ", in_quotes(name), ": ", error.what()));
  }
}

std::vector<NamedTensor> read_tensors(Bytes file) {
  std::uint64_t length = 0;
  if (file.size() < sizeof length) refuse("at least 8 bytes", concat(file.size()));
  std::memcpy(&length, file.data(), sizeof length);
  const Bytes rest = file.subspan(sizeof length);
  if (const std::uint64_t most = std::min<std::uint64_t>(kMostHeaderBytes, rest.size()); length > most) {
    refuse(concat("a header of at most ", most, " bytes"), concat(length));
  }
  const Json header = parse_header({reinterpret_cast<const char*>(rest.data()), length});
  const Bytes data = rest.subspan(length);

  std::vector<NamedTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != kMetadata) tensors.push_back(read_tensor(name, entry, data));
  }
  std::ranges::sort(
      tensors, {}, [](const NamedTensor& tensor) { return std::pair(tensor.elements.data(), tensor.elements.size()); });
  std::ptrdiff_t covered = 0;
  for (const NamedTensor& tensor : tensors) {
    if (const std::ptrdiff_t start = tensor.elements.data() - data.data(); start != covered) {
      refuse(concat("tensor ", in_quotes(tensor.name), " to start at ", covered, ", with no gap or overlap"),
             concat(start));
    }
    covered += std::ssize(tensor.elements);
  }
  if (covered != std::ssize(data)) refuse(concat(covered, " bytes of data"), concat(data.size()));
  return tensors;
}

std::string header_text(const std::vector<const NamedTensor*>& tensors) {
  Json header = Json::object();
  std::uint64_t offset = 0;
  for (const NamedTensor* tensor : tensors) {
    const auto* known = std::ranges::find(kNames, tensor->dtype, &DTypeName::dtype);
    if (known == std::end(kNames)) refuse(concat("a dtype of safetensors for ", in_quotes(tensor->name)), "another");
    if (tensor->name == kMetadata || header.contains(tensor->name)) {
      refuse("a name that is not taken", in_quotes(tensor->name));
    }
    check_length(*tensor);
    const std::uint64_t end = offset + tensor->elements.size();
    header[tensor->name] = {{"dtype", known->name}, {"shape", tensor->sizes}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  try {
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    return text;
  } catch (const Json::exception& error) {
    refuse("names in UTF-8", printable(error.what()));
  }
}

}  // namespace

std::vector<NamedTensor> read_safetensors(Bytes file, const std::string& name) {
  try {
    return read_tensors(file);
  } catch (const InputError& error) {
    throw InputError(concat("cannot read ", name, " as safetensors: ", error.what()));
  }
}

void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors) {
  // The format allows no gaps, so the widest elements go first to leave each tensor aligned.
  std::vector<const NamedTensor*> order;
  for (const NamedTensor& tensor : tensors) order.push_back(&tensor);
  std::ranges::sort(order, {}, [](const NamedTensor* tensor) { return std::pair(-bytes_of(tensor->dtype), tensor); });
  std::string header;
  try {
    header = header_text(order);
  } catch (const InputError& error) {
    throw InputError(concat("cannot write ", path.string(), ": ", error.what()));
  }
  const std::uint64_t length = header.size();
  AtomicFile file(path);
  file.append(std::as_bytes(std::span(&length, 1)));
  file.append(std::as_bytes(std::span(header)));
  for (const NamedTensor* tensor : order) file.append(tensor->elements);
  file.commit();
}

}  // namespace flyback

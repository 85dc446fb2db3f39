// String building, since g++ 12 has no <format>.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace flyback {

// Appends a string, a character, an integer, or anything that has a to_string().
template <class T>
void append(std::string& text, const T& part) {
  if constexpr (std::convertible_to<const T&, std::string_view> || std::same_as<T, char>) {
    text += part;
  } else if constexpr (std::integral<T>) {
    text += std::to_string(part);
  } else {
    text += to_string(part);
  }
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    first = false;
    append(text, show(item));
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) -> const auto& { return item; });
}

}  // namespace flyback

#include "bundle/printable.h"

namespace flyback {

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  for (const unsigned char byte : text.substr(0, kLongest)) {
    if (byte >= ' ' && byte <= '~') {
      shown += static_cast<char>(byte);
    } else {
      shown += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return text.size() > kLongest ? shown + "..." : shown;
}

}  // namespace flyback

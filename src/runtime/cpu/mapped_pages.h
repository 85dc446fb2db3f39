// Giving back the resident memory of weights that have been copied.
#pragma once

#include <cstddef>
#include <span>

namespace flyback {

// Whether the bytes lie in a read-only mapping of a file. It asks the kernel, so it is slow.
bool is_mapped_from_file(std::span<const std::byte> bytes);

// Lets go of the whole pages among bytes that are mapped from a file. A later read brings them back. Any other memory
// would be erased.
void drop_mapped_pages(std::span<const std::byte> bytes);

}  // namespace flyback

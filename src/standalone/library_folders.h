// Where the libraries that wheels install are looked for, so that no environment variable is needed.
#pragma once

#include <filesystem>
#include <vector>

namespace flyback {

// Searches the folder of the file that holds this code and, if a wheel installed that file, the other wheels of its
// environment. Only the first call does anything.
void find_library_folders();

// Searches the wheels that are installed in these folders, such as those of Python's sys.path. Both functions add to
// what either found before.
void add_package_folders(const std::vector<std::filesystem::path>& folders);

}  // namespace flyback

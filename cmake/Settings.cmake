# Flags that every target shares, and what keeps the build quick.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# -O3 takes longer to build, and the hot loops are in generated code.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Programs get -fPIC too, so that they can share a precompiled header. The reference interpreter must round each
# operation as generated code does, hence no contraction.
add_compile_options(-fPIC -ffp-contract=off -Wall -Wextra)

if(FLYBACK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

option(FLYBACK_TSAN "Build with ThreadSanitizer, which cannot be combined with FLYBACK_SANITIZE" OFF)
if(FLYBACK_TSAN)
  add_compile_options(-fsanitize=thread -g1)
  add_link_options(-fsanitize=thread)
endif()

find_program(FLYBACK_CCACHE ccache)
if(FLYBACK_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT CMAKE_CXX_COMPILER_ARG1)
  # ccache skips whatever uses a precompiled header unless it is given these.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${FLYBACK_CCACHE}")
endif()

set(flyback_standard_headers
    <algorithm> <array> <atomic> <cmath> <cstdint> <cstring> <filesystem> <functional> <map> <memory> <mutex> <numeric>
    <optional> <set> <span> <stdexcept> <string> <string_view> <unordered_map> <unordered_set> <utility> <variant>
    <vector>)

# A target that only holds a precompiled header, for others to share.
function(flyback_add_precompiled_header target)
  set(empty "${PROJECT_BINARY_DIR}/generated/empty.cpp")
  file(CONFIGURE OUTPUT "${empty}" CONTENT "")
  add_library(${target} OBJECT "${empty}")
  target_precompile_headers(${target} PRIVATE ${flyback_standard_headers} ${ARGN})
endfunction()

flyback_add_precompiled_header(flyback_pch)

function(flyback_use_precompiled_header target holder)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${holder})
  endif()
endfunction()

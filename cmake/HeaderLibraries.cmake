# The header-only libraries, from the wheels that build-system.requires names or else from the system.

find_package(Python 3.10 COMPONENTS Interpreter)

# Makes the interface library `name`, and sets `name`_INCLUDE_DIR.
function(flyback_find_header_library name header module)
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util; print(*importlib.util.find_spec('${module}').submodule_search_locations)"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  find_path(${name}_INCLUDE_DIR "${header}" HINTS "${package}/include" NO_CACHE REQUIRED)
  add_library(${name} INTERFACE)
  target_include_directories(${name} SYSTEM INTERFACE "${${name}_INCLUDE_DIR}")
  set(${name}_INCLUDE_DIR "${${name}_INCLUDE_DIR}" PARENT_SCOPE)
endfunction()

flyback_find_header_library(dlpack dlpack/dlpack.h tvm_ffi)
flyback_find_header_library(nlohmann_json nlohmann/json.hpp nlohmann_json)

# flyback_add_layer(<name> PATHS <folders and files in src>... [NEEDS <layers>...])
#
# Makes the static library flyback_<name>. Its include folder holds links to its own PATHS and nothing else, so an
# #include of a layer that it does not need fails to build.
function(flyback_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PATHS;NEEDS")
  set(include_folder "${PROJECT_BINARY_DIR}/layers/${name}")
  file(MAKE_DIRECTORY "${include_folder}")

  set(sources "${PROJECT_BINARY_DIR}/generated/empty.cpp")
  foreach(path IN LISTS arg_PATHS)
    file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/${path}" "${include_folder}/${path}" SYMBOLIC)
    if(path MATCHES "\\.cpp$")
      # Built through the link, since a file in src itself sees every layer beside it.
      list(APPEND sources "${include_folder}/${path}")
    elseif(NOT path MATCHES "\\.h$")
      file(GLOB_RECURSE found CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${path}/*.cpp")
      list(APPEND sources ${found})
    endif()
  endforeach()

  add_library(flyback_${name} STATIC ${sources})
  target_include_directories(flyback_${name} PUBLIC "${include_folder}")
  list(TRANSFORM arg_NEEDS PREPEND flyback_)
  target_link_libraries(flyback_${name} PUBLIC ${arg_NEEDS})
  flyback_use_precompiled_header(flyback_${name} flyback_pch)
endfunction()

# Adds to `target` the definition of `function`, which returns the name and text of each file under `folder`.
function(flyback_embed_headers target function folder)
  set(folder "${PROJECT_SOURCE_DIR}/${folder}")
  set(script "${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake")
  set(output "${PROJECT_BINARY_DIR}/generated/${function}.cpp")
  file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE "${folder}" "${folder}/*")
  list(TRANSFORM names PREPEND "${folder}/" OUTPUT_VARIABLE files)
  add_custom_command(
    OUTPUT "${output}"
    COMMAND "${CMAKE_COMMAND}" "-DFUNCTION=${function}" "-DFOLDER=${folder}" "-DNAMES=${names}" "-DOUTPUT=${output}"
            -P "${script}"
    DEPENDS ${files} "${script}"
    VERBATIM)
  target_sources(${target} PRIVATE "${output}")
endfunction()

# find_package(opkiln) gives the function opkiln_add_module() and the library opkiln::pool.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "opkiln needs CMake 3.20 or later, whose Makefiles read depfiles; this is ${CMAKE_VERSION}")
endif()
cmake_policy(VERSION 3.20)
if(NOT CMAKE_C_COMPILER_LOADED)
  enable_language(C)
endif()

# The program runs on the build machine, so a toolchain file's root must not hide it. The hint is the bin/ of the
# Python environment that holds this file.
find_program(OPKILN_EXECUTABLE opkiln
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../../Scripts"
  NO_CMAKE_FIND_ROOT_PATH
  DOC "The opkiln command")
if(NOT OPKILN_EXECUTABLE)
  set(opkiln_FOUND FALSE)
  set(opkiln_NOT_FOUND_MESSAGE "The opkiln command was not found; put it on PATH, or set OPKILN_EXECUTABLE.")
  return()
endif()

if(NOT TARGET opkiln_pool)
  get_filename_component(_opkiln_pool_folder "${CMAKE_CURRENT_LIST_DIR}/../codegen/emit/c" ABSOLUTE)
  add_library(opkiln_pool STATIC EXCLUDE_FROM_ALL "${_opkiln_pool_folder}/opkiln_pool.c")
  add_library(opkiln::pool ALIAS opkiln_pool)
  set_target_properties(opkiln_pool PROPERTIES POSITION_INDEPENDENT_CODE ON)
  if(NOT WIN32)
    target_link_libraries(opkiln_pool PUBLIC -pthread)  # its header lies beside each module's
  endif()
  unset(_opkiln_pool_folder)
endif()

# Apple's projects choose their processor apart from CMAKE_SYSTEM_PROCESSOR.
function(_opkiln_processor result)
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
  if(APPLE AND CMAKE_OSX_ARCHITECTURES MATCHES ";")
    message(FATAL_ERROR "opkiln_add_module: a module has one architecture, and CMAKE_OSX_ARCHITECTURES has several; "
      "build once for each, and join the programs with lipo")
  elseif(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  elseif(MSVC AND CMAKE_C_COMPILER_ARCHITECTURE_ID)
    set(processor "${CMAKE_C_COMPILER_ARCHITECTURE_ID}")
  endif()
  set(${result} "${processor}" PARENT_SCOPE)
endfunction()

function(_opkiln_apple_flags result)
  _opkiln_processor(processor)
  if(NOT IOS)
    set(flags "--target=${processor}-apple-macos${CMAKE_OSX_DEPLOYMENT_TARGET}")
  elseif(CMAKE_OSX_SYSROOT MATCHES "[Ss]imulator")
    set(flags "--target=${processor}-apple-ios${CMAKE_OSX_DEPLOYMENT_TARGET}-simulator")
  else()
    set(flags "--target=${processor}-apple-ios${CMAKE_OSX_DEPLOYMENT_TARGET}")
  endif()
  if(IS_DIRECTORY "${_CMAKE_OSX_SYSROOT_PATH}")
    list(APPEND flags -isysroot "${_CMAKE_OSX_SYSROOT_PATH}")
  endif()
  set(${result} "${flags}" PARENT_SCOPE)
endfunction()

# The project's C compiler as one command line for --cc.
function(_opkiln_compiler result)
  separate_arguments(words UNIX_COMMAND "${CMAKE_C_COMPILER_ARG1}")
  list(PREPEND words "${CMAKE_C_COMPILER}")
  if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILE_OPTIONS_TARGET)
    list(APPEND words "${CMAKE_C_COMPILE_OPTIONS_TARGET}${CMAKE_C_COMPILER_TARGET}")
  endif()
  if(CMAKE_C_COMPILER_EXTERNAL_TOOLCHAIN AND CMAKE_C_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN)
    list(APPEND words "${CMAKE_C_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN}${CMAKE_C_COMPILER_EXTERNAL_TOOLCHAIN}")
  endif()
  if(CMAKE_SYSROOT)
    list(APPEND words "--sysroot=${CMAKE_SYSROOT}")
  endif()
  if(APPLE AND NOT CMAKE_C_COMPILER_TARGET)
    _opkiln_apple_flags(flags)
    list(APPEND words ${flags})
  endif()

  # Only flags that choose the machine and its tools are passed on: -flto or -ffast-math would change the library.
  separate_arguments(flags UNIX_COMMAND "${CMAKE_C_FLAGS} ${CMAKE_EXE_LINKER_FLAGS}")
  set(previous "")
  foreach(flag IN LISTS flags)
    if(flag MATCHES "^(-m|-B|-isystem|--?target|--sysroot|--gcc-toolchain|-fuse-ld=|--?rtlib=|--?unwindlib=)"
       OR previous MATCHES "^(-mllvm|-B|-isystem|-target|--sysroot)$")
      list(APPEND words "${flag}")
    endif()
    set(previous "${flag}")
  endforeach()

  list(TRANSFORM words REPLACE "'" "'\"'\"'")
  list(JOIN words "' '" line)
  set(${result} "'${line}'" PARENT_SCOPE)
endfunction()

# A target that runs on every processor of the kind that the project is built for.
function(_opkiln_default_target result)
  _opkiln_processor(processor)
  if(EMSCRIPTEN OR processor STREQUAL "wasm32")  # Emscripten calls its processor x86
    set(${result} wasm32 PARENT_SCOPE)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Generic" AND CMAKE_C_FLAGS MATCHES "cortex[-_]m(52|55|85)|[+]mve" AND
         NOT CMAKE_C_FLAGS MATCHES "[+]nomve")
    set(${result} cortex-m55 PARENT_SCOPE)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Generic")
    set(${result} cortex-m4 PARENT_SCOPE)
  elseif(processor MATCHES "^(x86_64|amd64|AMD64|x64)$")
    set(${result} x86-64 PARENT_SCOPE)
  elseif(processor MATCHES "^(aarch64|arm64|ARM64)$")
    set(${result} arm64 PARENT_SCOPE)
  elseif(processor MATCHES "^arm")
    set(${result} armv7-neon PARENT_SCOPE)
  else()
    message(FATAL_ERROR "opkiln_add_module: no target follows from CMAKE_SYSTEM_PROCESSOR "
      "\"${processor}\"; give TARGET one of the names that `opkiln targets` lists")
  endif()
endfunction()

# opkiln_add_module(<name> SOURCE <file> [TARGET <target>] [CPU <core>] [TUNING <file>] [SHAPE <input>=<shape>...]
#                   [DIM <name>=<least>..<most>...] [DATA_LIMIT <n>] [STATE <input>=<output>...]
#                   [OUTPUTS <tensor>...] [INPUTS_AT <tensor>...] [INPUT <input>:uint8:<description>...]
#                   [WEIGHTS external] [PRECISION <precision>] [RAM <bytes>] [PLUGIN <file>...])
#
# Defines the library <name>. Linking it gives a program lib<name>.a, and <name>.h on its include path.
function(opkiln_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SOURCE;TARGET;CPU;TUNING;DATA_LIMIT;WEIGHTS;PRECISION;RAM"
    "PLUGIN;SHAPE;DIM;STATE;OUTPUTS;INPUTS_AT;INPUT")
  set(usage "opkiln_add_module(<name> SOURCE <file> [TARGET <target>] [CPU <core>] [TUNING <file>] [SHAPE <shape>...]")
  string(APPEND usage " [DIM <bounds>...] [DATA_LIMIT <n>] [STATE <input>=<output>...]")
  string(APPEND usage " [OUTPUTS <tensor>...] [INPUTS_AT <tensor>...] [INPUT <frame>...] [WEIGHTS external]")
  string(APPEND usage " [PRECISION <precision>] [RAM <bytes>] [PLUGIN <file>...])")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "opkiln_add_module(${name}): \"${arg_UNPARSED_ARGUMENTS}\" is not expected; use ${usage}")
  elseif(DEFINED arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "opkiln_add_module(${name}): ${arg_KEYWORDS_MISSING_VALUES} has no value; use ${usage}")
  elseif(NOT DEFINED arg_SOURCE)
    message(FATAL_ERROR "opkiln_add_module(${name}): SOURCE is missing; use ${usage}")
  endif()
  if(NOT DEFINED arg_TARGET)
    _opkiln_default_target(arg_TARGET)
  endif()

  get_filename_component(source "${arg_SOURCE}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/opkiln/${name}")
  set(inputs "${source}")
  set(options "--name=${name}" "--target=${arg_TARGET}")
  if(CMAKE_SYSTEM_NAME STREQUAL "Windows" AND NOT MINGW)
    list(APPEND options --system=windows)  # MSVC links the archive, and another compiler makes it
  else()
    _opkiln_compiler(compiler)
    list(APPEND options "--cc=${compiler}")
  endif()
  if(DEFINED arg_CPU)
    list(APPEND options "--cpu=${arg_CPU}")
  endif()
  if(DEFINED arg_TUNING)
    get_filename_component(tuning "${arg_TUNING}" ABSOLUTE)
    list(APPEND inputs "${tuning}")
    list(APPEND options "--tuning=${tuning}")
  endif()
  foreach(plugin IN LISTS arg_PLUGIN)
    get_filename_component(plugin "${plugin}" ABSOLUTE)
    list(APPEND inputs "${plugin}")
    list(APPEND options "--plugin=${plugin}")
  endforeach()
  foreach(keyword IN ITEMS SHAPE DIM STATE DATA_LIMIT OUTPUTS INPUTS_AT INPUT WEIGHTS PRECISION RAM)
    string(TOLOWER "${keyword}" flag)
    string(REPLACE "_" "-" flag "${flag}")
    foreach(value IN LISTS arg_${keyword})
      # TensorFlow's tensor names hold semicolons, which would part a list.
      string(REPLACE ";" "$<SEMICOLON>" value "${value}")
      list(APPEND options "--${flag}=${value}")
    endforeach()
  endforeach()

  set(weights "")
  if(arg_WEIGHTS STREQUAL "external")
    set(weights "${folder}/${name}.weights")
    set(${name}_WEIGHTS "${weights}" PARENT_SCOPE)
  endif()

  # Linux's shared library takes no time to link. Elsewhere it may need tools that the project does not.
  if(CMAKE_SYSTEM_NAME MATCHES "^(Linux|Android)$")
    set(shared "${folder}/lib${name}.so")
  else()
    set(shared "")
    list(APPEND options --library=static)
  endif()

  add_custom_command(
    OUTPUT "${folder}/lib${name}.a" "${folder}/${name}.h"
    BYPRODUCTS ${shared} "${folder}/${name}.json" ${weights}
    COMMAND "${OPKILN_EXECUTABLE}" build "${source}" ${options} -o "${folder}" --depfile "${folder}.d"
    DEPENDS ${inputs}
    DEPFILE "${folder}.d"  # adds a model's external data
    COMMENT "Building the opkiln module ${name} for ${arg_TARGET}"
    VERBATIM)
  add_custom_target(${name}_opkiln DEPENDS "${folder}/lib${name}.a")

  add_library(${name} INTERFACE)
  add_dependencies(${name} ${name}_opkiln)
  target_include_directories(${name} INTERFACE "${folder}")
  if(arg_TARGET STREQUAL "cuda")
    target_link_libraries(${name} INTERFACE "${folder}/lib${name}.so")  # it holds the CUDA runtime
  elseif(WIN32)
    target_link_libraries(${name} INTERFACE "${folder}/lib${name}.a")
  else()
    target_link_libraries(${name} INTERFACE "${folder}/lib${name}.a" -lm)  # a bare m could be a target
  endif()
endfunction()

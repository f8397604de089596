# A toolchain file for Debian's gcc-arm-none-eabi. -DCORE=cortex-m55 chooses another core.
set(CORE cortex-m4 CACHE STRING "What -mcpu gets")
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_C_FLAGS_INIT "-mcpu=${CORE} -mfloat-abi=hard")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

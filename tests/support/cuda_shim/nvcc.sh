#!/bin/sh
# Stands in for nvcc: it takes the arguments that opkiln gives, and builds for the fibers. It lies beside the built shim.
set -eu
here=$(dirname "$0")
files=
for argument; do
  case $argument in
    --list-gpu-code) echo sm_75 sm_80 sm_90; exit ;;
    -shared) linking=yes ;;
    -DHARNESS_GPU) program=yes ;;
    -o | [!-]*) files="$files $argument" ;;
  esac
done
if [ "${program:-}" ]; then
  exec gcc -Wall -Werror -Wno-unused-function -DHARNESS_GPU -I. @"$here/headers" $files "$here/libshim.so" -lstdc++ -lm
fi
if [ "${linking:-}" ]; then
  exec g++ -shared -Wl,-z,defs $files "$here/libshim.so"
fi
for file in $files; do
  case $file in *.cu)
    sed -i -e "${SHIM_EDIT:-}" "$file"  # a test may plant a fault
    perl -0777 -pi "$here/inline_ptx.pl" "$file" ;;
  esac
done
exec g++ @"$here/flags" -c -x c++ $files

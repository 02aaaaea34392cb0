#!/usr/bin/env bash
# Finds what the emulator's build cannot: a device function without __aicore__, a pointer into
# global memory without __gm__, and one chip's names in CANN's pass for the host. clang parses each
# kernel as CUDA device code, once for each pass.
#
# usage: check_kernels.sh [SOURCE...]    By default it checks every kernel in op_kernel/.
#
# It uses the clang in the Python package ziglang, which `./build.sh kernels` installs. CLANG names
# another, such as clang++.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[ $# -gt 0 ] || set -- "$root"/op_kernel/*.cpp

if [ -n "${CLANG:-}" ]; then
  clang=("$CLANG")
else
  zig=$(python3 -c 'import ziglang; print(*ziglang.__path__)')
  # `zig c++` refuses CUDA, but `zig clang` is clang's own driver.
  clang=("$zig/zig" clang -resource-dir "$zig/lib")
fi

# Without the -Xclang option, a constexpr function would count as device code.
check() {
  "${clang[@]}" -x cuda --cuda-device-only -nocudainc -nocudalib -std=c++17 -fsyntax-only \
    -Xclang -fno-cuda-host-device-constexpr -Wno-unknown-cuda-version -DASCENDC_CPU_DEBUG \
    -I "$root/simulator/emulator/include" "$@"
}

for source in "$@"; do
  # CANN compiles an operator once for each set of dtypes. These two reach all of its branches.
  dtypes=(float)
  if grep -q DTYPE_ "$source"; then dtypes+=(bfloat16_t); fi
  for pass in -D__NPU_ARCH__=3510 -D__NPU_ARCH__=2201 -DEMU_HOST_PASS; do
    for dtype in "${dtypes[@]}"; do
      check $pass -DDTYPE_{PARAM_IN,M,R_IN}="$dtype" "$source"
    done
  done
  echo "${source#"$root/"}: passed for the 950, for A2 and for the host"
done

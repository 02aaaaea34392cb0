#!/usr/bin/env bash
# Runs tests/native/fingerprint.cpp on x86 and, under QEMU, on AArch64 and on an x86 without AVX.
# Every instruction set must print the same checksums. This says nothing about speed.
set -euo pipefail
cd "$(dirname "$0")/.."

for tool in aarch64-linux-gnu-g++ qemu-aarch64 qemu-x86_64; do
  command -v $tool >/dev/null || {
    echo "$tool is missing. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user" >&2
    exit 2
  }
done

build() {
  cmake -S tests/native -B "build/arm/$1" -G Ninja -DCMAKE_BUILD_TYPE=Release -DBASALT_WERROR=ON \
    "${@:2}" >/dev/null
  cmake --build "build/arm/$1"
}
build x86
build aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

cd build/arm
x86/fingerprint baseline >expected.txt
check() {
  OMP_WAIT_POLICY=passive "${@:2}" >got.txt
  diff expected.txt got.txt
  echo "$1: the same bits as the x86 baseline in all $(wc -l <got.txt) cases"
}
# QEMU has no AVX-512, so that set runs only on a processor that has it.
if grep -qw avx512bw /proc/cpuinfo; then check "x86, avx512" x86/fingerprint avx512; fi
check "x86, avx2" qemu-x86_64 -cpu max x86/fingerprint avx2
check "x86 without AVX, baseline" qemu-x86_64 -cpu Nehalem x86/fingerprint baseline
for isa in neon baseline; do
  check "AArch64, $isa" qemu-aarch64 -L /usr/aarch64-linux-gnu aarch64/fingerprint $isa
done

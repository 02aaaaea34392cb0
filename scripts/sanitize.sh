#!/usr/bin/env bash
# Builds every extension with AddressSanitizer and UBSan, and runs the tests that reach them.
# It needs g++, and the test environment on PATH; `./build.sh sanitize` sees to the latter.
set -euo pipefail
cd "$(dirname "$0")/.."

site=$PWD/build/sanitize/site
echo "== Building with sanitizers"
CXX=g++ python -m pip install --quiet --no-build-isolation --no-deps --upgrade --target "$site" \
  -C build-dir=build/sanitize/cmake -C install.strip=false -C cmake.build-type=None \
  -C cmake.define.CMAKE_CXX_FLAGS="-O1 -g1" -C cmake.define.BASALT_SANITIZE=address,undefined .

[ $# -gt 0 ] || set -- tests/native tests/ops tests/optim tests/distributed tests/core tests/ascend tests/runtime
echo "== Tests"
# Python is not built with ASan, so the runtime is preloaded, and libstdc++ with it so that it can
# intercept exceptions. Python's own leaks at exit would drown ours.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  PYTHONPATH=$site OMP_WAIT_POLICY=passive \
  pytest --quiet --capture=sys --numprocesses 2 --dist loadfile --timeout 900 "$@"

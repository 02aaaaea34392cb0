#!/usr/bin/env bash
# Builds, tests and demonstrates basalt-npu. All that it installs goes under build/.
set -euo pipefail

usage() {
  cat <<'END'
usage: ./build.sh TARGET [ARGUMENTS]

  demo [FILE]    train a small transformer with CAME and with AdamW
  test [PYTEST]  linters, type checker, checks of the NPU code and tests; with arguments, only pytest
  kernels [FILE] check Ascend C kernels with clang: for each chip, and for the host
  bench          measure everything and rewrite docs/performance.md
  dist           build the sdist, and the wheel from it, into dist/
  arm            compare AArch64's bits with x86's (needs g++-aarch64-linux-gnu and qemu-user)
  sanitize       run the native code's tests under AddressSanitizer and UBSan
  package        build the Ascend vendor package (needs CANN)

PYTHON names the interpreter to use; the default is python3.
END
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/build/venv

# Most modules of torch and transformers are never imported, so each is compiled on its first import.
unset PYTHONDONTWRITEBYTECODE
pip_install() {
  python -m pip install --quiet --no-compile --constraint "$root/constraints.txt" "$@"
}

make_environment() {
  if [ ! -x "$venv/bin/ninja" ]; then
    echo "== Making an environment in build/venv"
    "${PYTHON:-python3}" -m venv "$venv"
    PATH=$venv/bin:$PATH pip_install "pip>=25.1" scikit-build-core pybind11 cmake ninja
  fi
  export PATH=$venv/bin:$PATH
}

# install WERROR [PIP ARGUMENTS]: builds the wheel, reusing build/cmake, and installs it.
install() {
  make_environment
  echo "== Building and installing basalt-npu; the first time takes a few minutes"
  pip_install --no-build-isolation -C build-dir="$root/build/cmake" \
    -C cmake.define.BASALT_WERROR="$1" "${@:2}" "${root}[demo]"
}

check_style() {
  echo "== Linters and type checker"
  ruff check
  ruff format --check
  lint-imports --no-cache --no-logo
  find csrc op_host op_kernel simulator examples tests benchmarks \( -name '*.h' -o -name '*.cpp' \) -print0 |
    xargs -0 clang-format --dry-run --Werror
  mypy
}

target=${1:-}
shift || true
case $target in
  demo)
    install OFF
    basalt-npu demo "$@"
    ;;
  test)
    cd "$root"
    install ON --group "$root/pyproject.toml:test"
    if [ $# -gt 0 ]; then exec pytest "$@"; fi
    scripts/check_npu_headers.sh >build/npu-headers.log 2>&1 &
    headers=$!
    check_style
    echo "== The NPU code against torch-npu's headers"
    wait $headers || { cat build/npu-headers.log && exit 1; }
    echo "== The kernels, parsed by clang for each chip and for the host"
    scripts/check_kernels.sh
    echo "== Tests"
    # Two workers that each have two threads must not spin while they wait.
    OMP_WAIT_POLICY=passive pytest --quiet --numprocesses 2 --dist loadfile
    ;;
  bench)
    install OFF --group "$root/pyproject.toml:bench"
    python "$root/benchmarks/publish.py"
    ;;
  dist)
    make_environment
    pip_install build
    python -m build "$root"
    ;;
  arm)
    make_environment
    "$root/scripts/check_arm.sh"
    ;;
  sanitize)
    install ON --group "$root/pyproject.toml:test"
    "$root/scripts/sanitize.sh" "$@"
    ;;
  kernels)
    make_environment
    pip_install --group "$root/pyproject.toml:kernels"
    "$root/scripts/check_kernels.sh" "$@"
    ;;
  package) exec "$root/scripts/package.sh" "$@" ;;
  help | -h | --help) usage ;;
  *)
    usage >&2
    exit 2
    ;;
esac

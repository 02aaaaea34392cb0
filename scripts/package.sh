#!/usr/bin/env bash
# Builds the vendor package for the Ascend 950.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
usage="usage: ./build.sh package [--cann FOLDER] [--output FOLDER]
  --cann    the CANN toolkit (default: \$ASCEND_HOME_PATH, which its set_env.sh sets)
  --output  where the installer goes (default: dist)"

fail() {
  echo "package: $1" >&2
  exit "${2:-1}"
}

cann=${ASCEND_HOME_PATH:-}
output=$root/dist
while (($#)); do
  case $1 in
    -h | --help) echo "$usage" && exit ;;
    --cann) cann=${2:-} ;;
    --output) output=${2:-} ;;
    *) fail "unknown argument '$1'"$'\n'"$usage" 2 ;;
  esac
  [[ ${2:-} ]] || fail "$1 needs a folder"$'\n'"$usage" 2
  shift 2
done

missing=()
if [[ -z $cann ]]; then
  missing+=("the CANN toolkit, 9.0 or later: ASCEND_HOME_PATH is not set. Install it, then run
    source /usr/local/Ascend/cann/set_env.sh")
elif [[ ! -x $cann/tools/opbuild/op_build ]]; then
  missing+=("the CANN toolkit, 9.0 or later: $cann has no tools/opbuild/op_build")
fi
# CANN's kernel rules call $(MAKE), so no other generator will do.
for tool in cmake make python3; do
  command -v "$tool" >/dev/null || missing+=("$tool, which is not on the PATH")
done
if ((${#missing[@]})); then
  fail "cannot build. Missing:$(printf '\n  - %s' "${missing[@]}")"
fi

# CANN's CMake files and tools find each other through the environment. The script that sets it up
# reads unset variables, so it cannot run under this script's options.
cann=$(cd "$cann" && pwd)
if [[ -f $cann/set_env.sh ]]; then
  set +eu
  source "$cann/set_env.sh"
  set -eu
fi
export ASCEND_HOME_PATH=$cann PATH=$cann/bin:$PATH

# CANN's make rules do not quote paths, so the sources are built from a copy whose path has no blank.
for folder in "$cann" "${TMPDIR:-/tmp}"; do
  [[ $folder != *[[:space:]]* ]] ||
    fail "CANN cannot build with a blank in its own path or in TMPDIR, got '$folder'"
done

# CANN generates code while CMake configures, so a used build folder could be stale. It is kept
# after a failure, for its logs. Otherwise it goes, and with it the installer that has no guard.
build=$(mktemp -d "${TMPDIR:-/tmp}/basalt-npu-package.XXXXXX")
trap 'echo "package: failed; the build folder is $build" >&2' ERR
mkdir "$build/source"
cp -R "$root"/{op_package,op_host,op_kernel} "$build/source"
# CANN ships every file beside the kernel, and the whole step is no part of this package.
rm -f "$build"/source/op_{host,kernel}/came_step*
cmake -S "$build/source/op_package" -B "$build" -G "Unix Makefiles" -DCMAKE_BUILD_TYPE=Release \
  -DASCEND_CANN_PACKAGE_PATH="$cann" -DCMAKE_PREFIX_PATH="$cann"
cmake --build "$build" --target binary package --parallel "$(nproc)"

installer=$output/basalt_npu-ascend950-$(uname -m).run
mkdir -p "$output"
cat "$root/op_package/installer.sh" "$build"/custom_opp_*.run >"$installer.partial"
chmod +x "$installer.partial"
mv "$installer.partial" "$installer"
rm -rf "$build"
echo "Built $installer"

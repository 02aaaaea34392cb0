#!/usr/bin/env bash
# Compiles the GE proto, the GE example and the torch_npu bindings against the real headers in the
# torch-npu wheel. The wheel is only unpacked: installed without CANN, it breaks `import torch`.
set -euo pipefail
cd "$(dirname "$0")/.."

version=2.13.0
work=$PWD/build/npu-headers
torch_npu=$work/$version/torch_npu
cxx=${CXX:-g++}

if [[ ! -d $torch_npu ]]; then
  # The headers are the same for every Python, and not every Python has a wheel.
  python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
    --dest "$work" "torch-npu==$version"
  rm -rf "$work/partial"
  python -m zipfile --extract "$work/torch_npu-$version-"*"$(uname -m).whl" "$work/partial"
  mv "$work/partial" "$work/$version"
fi

ge=(-std=c++17 -D_GLIBCXX_USE_CXX11_ABI=0 -Wall -Wextra -Werror -Iop_host
  -isystem "$torch_npu/include/third_party/acl/inc")
echo "The GE proto and example"
# Beside a stand-in for CANN's header of the same operator, included after ours and before it.
ours='#include "apply_came_part4_proto.h"'
theirs='#include "graph/operator_reg.h"
#ifndef OPS_PROTO_DEF_APPLYCAMEPART4
#define OPS_PROTO_DEF_APPLYCAMEPART4
namespace ge { REG_OP(ApplyCamePart4).OP_END_FACTORY_REG(ApplyCamePart4) }
#endif'
printf '%s\n' "$ours" "$theirs" | "$cxx" "${ge[@]}" -fsyntax-only -x c++ -
printf '%s\n' "$theirs" "$ours" | "$cxx" "${ge[@]}" -fsyntax-only -x c++ -
"$cxx" "${ge[@]}" -c examples/geir/test_geir_apply_came_part4.cpp -o "$work/example.o"

# With the command that the package itself builds them with, but without optimising. Linking finds
# what the headers declare and the library does not export. Its own needs, from CANN, stay open.
echo "The torch_npu bindings"
python - "$torch_npu" "$work" <<'EOF'
import subprocess
import sys
import typing
from pathlib import Path

from basalt_npu._npu import binding

torch_npu, work = map(Path, sys.argv[1:])
for name in typing.get_args(binding.Name):
    checks = ["-O0", "-Wall", "-Werror", "-Wl,--no-undefined", "-o", work / f"{name}.so"]
    subprocess.run([*binding.compile_command(name, torch_npu), *checks], check=True)
EOF

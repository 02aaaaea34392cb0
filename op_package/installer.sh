#!/usr/bin/env bash
# Installs basalt-npu's ApplyCamePart4, on an Ascend 950 only. Arguments go to CANN's installer,
# which follows the last line of this script and never looks at the SoC itself.
set -euo pipefail

refuse() {
  cat >&2 <<EOF
Nothing was installed: $1.
This package is for the Ascend 950PR and 950DT only. It registers ApplyCamePart4 for every SoC,
so on Atlas A2 or A3 it would shadow the built-in operator and break it. Those need no package.
EOF
  exit 1
}

# The values of the lines "<name> : <value>" on standard input, without blanks.
field() {
  sed -n "s/^[[:space:]|]*$1[[:space:]]*:\([^|]*\).*/\1/p" | tr -d ' \t\r'
}

# Some SoCs give their name only when they are asked about a chip.
soc_of() {
  local board chip name
  board=$(npu-smi info -t board -i "$1" 2>/dev/null) || true
  if [[ -z $(field 'Chip Name' <<<"$board") ]]; then
    board=$(npu-smi info -t board -i "$1" -c 0 2>/dev/null) || true
  fi
  chip=$(field 'Chip Name' <<<"$board" | sed -n 1p)
  name=$(field 'NPU Name' <<<"$board" | sed -n 1p)
  echo "${chip:+$chip${name:+_$name}}"
}

run_payload() {
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  tail -n "+$(awk '/^# PAYLOAD$/ { print NR + 1; exit }' "$0")" "$0" >"$unpacked/custom_opp.run"
  bash "$unpacked/custom_opp.run" "$@"
}

# Help needs no NPU. No other argument goes with it, so nothing can be installed on this path.
for argument in "$@"; do
  if [[ $argument == --help || $argument == -h ]]; then
    echo "Installs basalt-npu's ApplyCamePart4 if npu-smi shows that every NPU is an Ascend 950."
    echo "Give --install-for-all if other users will run it. The options are those of CANN's installer:"
    run_payload --help
    exit
  fi
done

command -v npu-smi >/dev/null || refuse "the SoC is unknown, because npu-smi is not on the PATH"
listing=$(npu-smi info -l) || refuse "the SoC is unknown, because 'npu-smi info -l' failed"
ids=$(field 'NPU ID' <<<"$listing")
[[ -n $ids ]] || refuse "the SoC is unknown, because npu-smi lists no NPU"
for id in $ids; do
  soc=$(soc_of "$id")
  [[ -n $soc ]] || refuse "the SoC of NPU $id is unknown, because npu-smi gives no chip name"
  # Ascend910_95 is the former name of the Ascend 950.
  [[ ${soc,,} =~ ^(ascend)?(950($|pr|dt|_)|910_95) ]] || refuse "NPU $id is $soc"
done

run_payload "$@"
exit
# PAYLOAD

"""scripts/package.sh and the installer, with stand-ins for CANN and for npu-smi."""

import os
import shutil
import subprocess

import pytest

from support.ascend import CXX, ROOT

PACKAGE = ROOT / "scripts/package.sh"

# It insists on the environment, the SoC, the sources and the order of calls, as CANN's does, and
# packs a script in place of CANN's.
ASC_CONFIG = r"""
if(NOT EXISTS "$ENV{ASCEND_HOME_PATH}/tools/opbuild")
  message(FATAL_ERROR "ASCEND_HOME_PATH is not set")
endif()
if(NOT ASCEND_COMPUTE_UNIT STREQUAL ascend950)
  message(FATAL_ERROR "wrong SoC")
endif()
set(ASCEND_AUTOGEN_PATH ${CMAKE_BINARY_DIR}/autogen)
function(require)
  foreach(path ${ARGN})
    if(NOT EXISTS ${path} OR path MATCHES " ")
      message(FATAL_ERROR "cannot use ${path}")
    endif()
  endforeach()
endfunction()
function(npu_op_package name)
endfunction()
function(npu_op_code_gen)
  cmake_parse_arguments(A "" "PACKAGE;OUT_DIR" SRC ${ARGN})
  require(${A_SRC})
  execute_process(COMMAND asc_opc ${A_SRC} COMMAND_ERROR_IS_FATAL ANY)
  file(WRITE ${A_OUT_DIR}/op_proto.cc "")
  file(WRITE ${A_OUT_DIR}/aclnn_apply_came_part4.cpp "")
endfunction()
function(npu_op_library name type first)
  require(${first} ${ARGN})
  add_custom_target(${name})
endfunction()
function(npu_op_kernel_options)
  require(${ASCEND_AUTOGEN_PATH}/op_proto.cc)
endfunction()
function(npu_op_kernel_sources name)
  cmake_parse_arguments(A "" "OP_TYPE;KERNEL_DIR;KERNEL_FILE" "" ${ARGN})
  set(entry ${A_KERNEL_DIR}/${A_KERNEL_FILE} PARENT_SCOPE)
endfunction()
function(npu_op_kernel_library name)
  cmake_parse_arguments(A "" "SRC_BASE;TILING_LIBRARY" "" ${ARGN})
  require(${A_SRC_BASE}/${entry})
  file(GLOB whole_step ${A_SRC_BASE}/came_step*)
  if(whole_step)
    message(FATAL_ERROR "would ship ${whole_step}")
  endif()
  add_custom_target(${name} COMMAND asc_opc ${A_SRC_BASE}/${entry} DEPENDS ${A_TILING_LIBRARY})
endfunction()
function(npu_op_package_add name keyword)
  add_custom_target(binary)
  add_dependencies(binary ${ARGN})
  add_custom_target(package COMMAND cp ${ASCEND_CANN_PACKAGE_PATH}/payload custom_opp_linux.run)
endfunction()
"""
PAYLOAD = b'echo "installed $*"\nexit ${INSTALL_STATUS:-0}\n\0\xff binary data\n# PAYLOAD\n'

# One line of SOCS is one NPU: its chip name, its NPU name, and whether it needs the option -c.
NPU_SMI = r"""#!/bin/bash
mapfile -t socs < <(printf '%s' "$SOCS")
if [[ $* == "info -l" ]]; then
  echo "        Total Count                    : ${#socs[@]}"
  for id in "${!socs[@]}"; do printf '\n\tNPU ID      : %s\n\tChip Count  : 1\n' "$id"; done
  exit "${SMI_STATUS:-0}"
fi
IFS=, read -r chip name per_chip <<<"${socs[$5]}"
printf '\tNPU ID      : %s\n\tProduct Name : Atlas 950\n' "$5"
if [[ $per_chip && $6 != -c ]]; then exit; fi
[[ -z $name ]] || printf '\tNPU Name    : %s\n' "$name"
[[ -z $chip ]] || printf '\tChip Name   : %s\n' "$chip"
"""


def run(command, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "ASCEND_HOME_PATH"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    if not (shutil.which("cmake") and shutil.which("make")):
        pytest.skip("needs cmake and make")
    cann = tmp_path_factory.mktemp("cann")
    write_program(cann / "tools/opbuild/op_build", "")
    # This compiler only looks for every header that its sources include.
    flags = f"-MM -D__NPU_ARCH__=3510 -I'{ROOT}/simulator/emulator/include'"
    write_program(cann / "compiler/bin/asc_opc", f'#!/bin/sh\nexec {CXX} {flags} "$@"\n')
    write_program(cann / "set_env.sh", f"export PATH={cann}/compiler/bin:$PATH$NOT_SET\n")
    write_program(cann / "compiler/tikcpp/ascendc_kernel_cmake/ASCConfig.cmake", ASC_CONFIG)
    (cann / "payload").write_bytes(PAYLOAD)
    return cann


def copy_checkout(checkout):
    for folder in ("scripts", "op_package", "op_host", "op_kernel"):
        shutil.copytree(ROOT / folder, checkout / folder)
    return checkout


@pytest.fixture(scope="module")
def installer(cann, tmp_path_factory):
    """Built from a checkout with a blank in its path, and with nothing of CANN's environment."""
    checkout = copy_checkout(tmp_path_factory.mktemp("home") / "my checkout")
    output = checkout / "dist"
    built = run([checkout / "scripts/package.sh", "--cann", cann])
    assert built.returncode == 0, built.stderr
    (path,) = output.iterdir()
    return path


@pytest.fixture
def install(installer, tmp_path):
    """Runs the installer with a PATH on which the only npu-smi is the stand-in, or none is."""
    for tool in ("bash", "cat", "sed", "tr", "awk", "tail", "mktemp", "rm"):
        (tmp_path / tool).symlink_to(shutil.which(tool))

    def install(socs, *arguments, **variables):
        if socs is not None:
            write_program(tmp_path / "npu-smi", NPU_SMI)
        socs = "\n".join(socs or [])
        return run([installer, *arguments], PATH=str(tmp_path), SOCS=socs, **variables)

    return install


@pytest.mark.parametrize(
    "socs",
    [
        ["Ascend950PR,9579"],
        ["Ascend950DT,9582"] * 8,
        ["950PR,9599,per chip"],
        ["Ascend 950PR"],
        ["Ascend910,9599"],
    ],
)
def test_a_950_gets_the_package(install, socs):
    result = install(socs, "--install-path=/opt/a b", "--quiet")
    assert (result.returncode, result.stdout) == (0, "installed --install-path=/opt/a b --quiet\n")


def test_the_environment_names_cann_by_default(cann, tmp_path):
    built = run([PACKAGE, "--output", tmp_path], ASCEND_HOME_PATH=str(cann))
    assert built.returncode == 0, built.stderr
    assert len(list(tmp_path.glob("basalt_npu-ascend950-*.run"))) == 1


def test_the_operator_cannot_lean_on_a_header_of_the_whole_step(cann, tmp_path):
    header = copy_checkout(tmp_path) / "op_kernel/apply_came_part4_scalars.h"
    header.write_text(header.read_text() + '#include "came_step_table.h"\n')
    built = run([tmp_path / "scripts/package.sh", "--cann", cann], TMPDIR=str(tmp_path))
    assert built.returncode != 0
    assert "came_step_table.h" in built.stderr
    assert not (tmp_path / "dist").exists()


def test_a_blank_that_cannot_be_avoided_is_named(cann, tmp_path):
    built = run([PACKAGE, "--cann", cann, "--output", tmp_path], TMPDIR=f"{tmp_path}/a b")
    assert built.returncode == 1
    assert f"blank in its own path or in TMPDIR, got '{tmp_path}/a b'" in built.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["-h"], ["--force", "--help"]])
def test_help_needs_no_npu_and_passes_nothing_else_on(install, arguments):
    result = install(None, *arguments)
    assert result.returncode == 0
    assert "--install-for-all" in result.stdout
    assert result.stdout.endswith("\ninstalled --help\n")


def test_a_failure_of_canns_installer_is_passed_on(install):
    assert install(["Ascend950PR,9579"], INSTALL_STATUS="7").returncode == 7


@pytest.mark.parametrize(
    ("socs", "reason"),
    [
        (["910B3,,per chip"], "NPU 0 is 910B3"),
        (["Ascend910,9391,per chip"], "NPU 0 is Ascend910_9391"),
        (["Ascend350,3550"], "NPU 0 is Ascend350_3550"),
        (["Ascend9500"], "NPU 0 is Ascend9500"),
        (["Ascend950PR,9579", "910B1"], "NPU 1 is 910B1"),
        ([",9579"], "the SoC of NPU 0 is unknown"),
        ([], "npu-smi lists no NPU"),
        (None, "npu-smi is not on the PATH"),
    ],
)
def test_any_other_soc_is_refused_with_the_reason(install, socs, reason):
    result = install(socs, "--force")
    assert (result.returncode, result.stdout) == (1, "")
    assert reason in result.stderr
    assert "shadow the built-in operator" in result.stderr


def test_a_failing_npu_smi_is_not_believed(install):
    result = install(["Ascend950PR,9579"], SMI_STATUS="1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "'npu-smi info -l' failed" in result.stderr


def test_without_cann_the_build_says_what_is_missing(tmp_path):
    for arguments, message in (
        ([], "ASCEND_HOME_PATH is not set"),
        (["--cann", tmp_path], "has no tools/opbuild/op_build"),
        (["--cann"], "package: --cann needs a folder"),
        (["--soc"], "unknown argument '--soc'"),
    ):
        result = run([PACKAGE, "--output", tmp_path / "dist", *arguments])
        assert result.returncode != 0
        assert message in result.stderr
    assert not (tmp_path / "dist").exists()

"""The cache of libraries that are compiled on first use, with a stand-in for the compiler."""

import multiprocessing
import os
import signal
import time

import pytest

from basalt_npu._npu import cache

# It logs each build, and writes the library in two halves. While the file `hold` exists, it waits
# between them.
COMPILER = r"""#!/bin/bash
here=$(dirname "$0")
if [[ $1 == --version ]]; then exec cat "$here/version"; fi
echo "$*" >>"$here/builds"
printf 'first half, ' >"${@: -1}"
while [[ -e $here/hold ]]; do sleep 0.01; done
if [[ -e $here/broken ]]; then
  printf 'In file included from a.h:1:\nb.h:7: error: no such call \xff\nb.h:9: error: more\n' >&2
  exit 1
fi
printf 'second half' >>"${@: -1}"
"""
WHOLE = "first half, second half"
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The folder of the compiler and of the files that steer it."""
    (tmp_path / "cc").write_text(COMPILER)
    (tmp_path / "cc").chmod(0o755)
    (tmp_path / "version").write_text("1")
    (tmp_path / "builds").touch()
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources/a.h").write_text("int a;")
    monkeypatch.setattr(cache, "SOURCES", tmp_path / "sources")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "the cache"))
    return tmp_path


def build(tools, flag="-O2", cann="9.0"):
    return cache.compiled_library("kernel", [str(tools / "cc"), flag], {"CANN": cann})


def builds(tools):
    return len((tools / "builds").read_text().splitlines())


def start_ranks(tools, count):
    """Start processes that each need the library, and wait until the compiler is half done."""

    def rank():
        os.setsid()  # So that a rank can be killed together with its compiler.
        assert build(tools).read_text() == WHOLE

    (tools / "hold").touch()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, daemon=True) for _ in range(count)]
    for process in ranks:
        process.start()
    while not builds(tools):
        assert all(process.is_alive() for process in ranks)
        time.sleep(0.01)
    return ranks


def test_ranks_that_start_together_compile_once_and_never_see_half_a_library(tools):
    ranks = start_ranks(tools, 4)
    time.sleep(0.5)  # For the others to reach the lock.
    assert not list(cache.folder().glob("*.so"))
    (tools / "hold").unlink()
    for process in ranks:
        process.join(60)
    assert ([process.exitcode for process in ranks], builds(tools)) == ([0] * 4, 1)


def test_a_job_that_is_killed_while_it_compiles_leaves_nothing_in_the_way(tools, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tools))
    (rank,) = start_ranks(tools, 1)
    os.killpg(rank.pid, signal.SIGKILL)
    rank.join()
    (tools / "hold").unlink()
    assert build(tools).read_text() == WHOLE


def test_only_a_change_of_source_flags_compiler_or_versions_compiles_again(tools):
    libraries = [build(tools), build(tools, flag="-O3"), build(tools, cann="9.1")]
    for changed in ("sources/a.h", "sources/new.h", "version"):
        (tools / changed).write_text("2")
        libraries.append(build(tools))
    assert build(tools) == libraries[-1]
    assert len(set(libraries)) == builds(tools) == 6
    assert libraries[0].parent == tools / "the cache/basalt_npu"


def test_a_failure_gives_the_first_error_and_the_log_and_is_not_cached(tools):
    (tools / "broken").touch()
    with pytest.raises(RuntimeError, match=r"compile kernel: b.h:7: error: no such call") as raised:
        build(tools)
    (log,) = cache.folder().glob("*.log")
    assert str(log) in str(raised.value)
    assert b"b.h:9: error: more" in log.read_bytes()
    (tools / "broken").unlink()
    assert build(tools).read_text() == WHOLE

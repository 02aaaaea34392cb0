import codecs
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from basalt_npu import _cpu
from basalt_npu._cli import main
from basalt_npu._demo import corpus

TEXT = topics["assignment"]


def test_info_says_what_runs_and_why_not(tmp_path):
    command = [sys.executable, "-m", "basalt_npu", "info"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert re.search(rf"instruction set +{_cpu.instruction_set()}", output)
    assert re.search(r"back end cpu +can run", output)
    assert re.search(r"back end npu +cannot run: .*torch.npu", output)


@pytest.mark.parametrize("command", ["info", "demo", "plan", "verify", "inspect"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert f"usage: basalt-npu {command}" in capsys.readouterr().out


def test_the_demo_learns_with_half_the_state(tmp_path, capsys):
    assert main(["demo", "--steps=25", f"--plot={tmp_path / 'loss.png'}"]) == 0
    output = capsys.readouterr()
    rows = re.findall(r"(\w+) +(\S+) nats/byte +\S+ ms/step +(\S+) MiB", output.out)
    (came, came_loss, came_state), (adamw, adamw_loss, adamw_state) = rows
    assert (came, adamw) == ("CAME", "AdamW")
    assert max(float(came_loss), float(adamw_loss)) < 3.3  # Guessing gives 5.5.
    assert 0.5 < float(came_state) / float(adamw_state) < 0.53
    assert "25/25" in output.err
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
    ],
    ids=["utf-8-sig", "utf-16", "utf-32", "utf-16-be", "crlf"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    assert corpus.read(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["short.txt"], "at least 2000 bytes of text, got 5"),
        (["binary"], "NUL bytes"),
        (["--steps=0"], "--steps must be at least 1"),
        (["--plot=nowhere/loss.png"], "folder that exists"),
        (["--plot=loss.doc"], "image type"),
    ],
)
def test_the_demo_refuses_bad_input_in_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 20)
    assert main(["demo", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

import codecs
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

from basalt_npu._cli import main
from basalt_npu._demo import corpus, training

TEXT = topics["assignment"]
ROW = re.compile(r"^(\S.*?) +(\S+) nats/byte +\S+ ms/step +\S+ MiB +(\S+)$", re.MULTILINE)


def test_the_demo_learns_with_a_half_and_a_sixth_of_the_state(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    assert main(["demo", str(tmp_path / "text"), "--steps=12", f"--plot={tmp_path}/loss.png"]) == 0
    output = capsys.readouterr()
    rows = ROW.findall(output.out)
    assert [name for name, _, _ in rows] == ["CAME", "CAME int8", "AdamW"]
    came, int8, adamw = (float(loss) for _, loss, _ in rows)
    assert max(came, int8, adamw) < 3.3  # Guessing gives 5.5.
    assert int8 == pytest.approx(came, abs=0.02)
    assert [float(size) for _, _, size in rows] == pytest.approx([4.1, 1.15, 8], abs=0.05)
    assert "12/12" in output.err
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_every_optimizer_gets_the_same_weights_batches_and_rate():
    runs = training.compare(TEXT.encode()[:2000], steps=2, seed=3)
    assert len({run.losses[0] for run in runs}) == 1
    assert len({run.optimizer.param_groups[0]["lr"] for run in runs}) == 1
    # Without the correction, the first step is 11 times AdamW's and the losses part at once.
    assert runs[0].losses[1] == pytest.approx(runs[2].losses[1], rel=0.05)


def test_no_held_out_byte_is_trained_on():
    trained, held_out = training.split(torch.arange(2000))
    assert (trained.min(), trained.max(), held_out.min()) == (0, 1799, 1800)


def test_the_demo_skips_the_plot_without_matplotlib(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode()[:2000])
    program = (
        "import sys; sys.modules['matplotlib'] = None; from basalt_npu._cli import main;"
        "sys.exit(main(['demo', 'text', '--steps=1']))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert len(ROW.findall(output)) == 3
    assert "Skipped the plot, which needs matplotlib" in output
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


CHINESE = "优化器在每一步更新参数。\n它还保存动量和二阶矩的估计。\n" * 40
COLOURED = "\x1b[31mfailed\x1b[0m\n" * 200
SAVED = {
    "utf-8-sig": (TEXT.encode("utf-8-sig"), TEXT),
    "utf-16": (TEXT.encode("utf-16"), TEXT),
    "utf-16-be": (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT),
    "utf-32": (TEXT.encode("utf-32"), TEXT),
    "cp1252": (TEXT.encode("cp1252"), TEXT),
    "gbk": (CHINESE.encode("gbk"), CHINESE),
    "crlf": (TEXT.replace("\n", "\r\n").encode(), TEXT),
    "cr": (TEXT.replace("\n", "\r").encode(), TEXT),
    "ascii at first": ((300_000 * "a" + CHINESE).encode(), 300_000 * "a" + CHINESE),
    "cut in a character": (CHINESE.encode()[:-2], CHINESE[:-2] + "\N{REPLACEMENT CHARACTER}"),
    "control characters": (COLOURED.encode(), COLOURED),
}


@pytest.mark.parametrize("how", SAVED)
def test_text_reads_the_same_however_it_was_saved(tmp_path, how):
    saved, text = SAVED[how]
    (tmp_path / "text").write_bytes(saved)
    assert corpus.read(tmp_path / "text") == text.encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["short.txt"], "at least 2000 bytes of text, got 5"),
        (["binary"], "NUL bytes"),
        (["--steps=0"], "--steps must be at least 1"),
        ([f"--seed={2**64}"], "--seed must be from"),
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

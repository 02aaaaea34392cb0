import math

import gpu_step


def test_the_benchmark_runs_on_tiny_shapes(device, capsys):
    gpu_step.main(["--tiny", "--work", "int8"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert {"fused AdamW", "came-pytorch", "the memory's limit"} <= {row[1] for row in rows}
    assert all(float(row[2]) > 0 for row in rows)


def test_its_models_are_the_ones_that_it_names():
    llama, adapters = (gpu_step.CASES[at].work.shapes for at in (1, 4))
    assert sum(map(math.prod, llama)) == 1_235_814_400
    assert len(adapters) == 1444

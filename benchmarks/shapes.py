"""The parameter shapes of the models that the benchmarks stand for."""

Shapes = list[tuple[int, ...]]


def gpt2_blocks(count: int = 12) -> Shapes:
    """GPT-2 small's transformer blocks, each of 7 million weights in 12 tensors."""
    width = 768
    block: Shapes = 4 * [(width,)]
    for rows, cols in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(rows * width, cols * width), (cols * width,)]
    return count * block


def gpt2_small() -> Shapes:
    """124 million weights in 148 tensors."""
    return [(50257, 768), (1024, 768), *gpt2_blocks(), (768,), (768,)]


def llama_1b() -> Shapes:
    """Llama 3.2 1B: 1.24 billion weights in 146 tensors."""
    attention: Shapes = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    block = [*attention, (8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    return [(128256, 2048), *16 * block, (2048,)]


def large_lora() -> Shapes:
    """722 rank-32 adapters, as on all linear layers of a diffusion model of SDXL's widths."""
    layers = 80 * [(640, 640)] + 402 * [(1280, 1280)] + 120 * [(2048, 1280)]
    layers += 60 * [(1280, 10240), (5120, 1280)]
    return [each for inputs, outputs in layers for each in ((32, inputs), (outputs, 32))]


def lora() -> Shapes:
    """200 rank-16 adapters of width 768."""
    return 200 * [(16, 768), (768, 16)]


def resnet18() -> Shapes:
    """11.7 million weights in 62 tensors, nearly all of them 3×3 filters."""
    convolutions: Shapes = [(64, 3, 7, 7), *4 * [(64, 64, 3, 3)]]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1)]
        convolutions += 3 * [(width, width, 3, 3)]
    shapes = [each for conv in convolutions for each in (conv, conv[:1], conv[:1])]
    return [*shapes, (1000, 512), (1000,)]

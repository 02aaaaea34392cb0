"""Layers on [batch, channels, height, width]. A size is one integer, or (height, width)."""

from basalt_sim.common import scalars

from ...core import BC, BCHW
from .. import _checks as check
from .._checks import Pair
from .._context import NativeContext
from .._ops import layers
from .._random import layer_seed, part_seed
from .._tensor import Tensor, run
from .dense import glorot, weight_and_bias
from .layer import Layer, call_text


class _Window(Layer[BCHW, BCHW]):
    def __init__(self, kernel_size: Pair, stride: Pair) -> None:
        self._kernel = check.pair("kernel_size", kernel_size, 1)
        self._stride = check.pair("stride", stride, 1)

    @property
    def kernel_height(self) -> int:
        return self._kernel[0]

    @property
    def kernel_width(self) -> int:
        return self._kernel[1]

    @property
    def stride_height(self) -> int:
        return self._stride[0]

    @property
    def stride_width(self) -> int:
        return self._stride[1]


class Conv2d(_Window):
    """Convolution, with zero padding.

    ``weight`` is [output_channels, input_channels / groups, kernel_height, kernel_width]; ``bias``
    is [1, output_channels, 1, 1], or None.

    With one group and no dilation, the Java runtime stores its output in NHWC order under the NCHW
    shape. ``java_layout=True`` does the same in that case alone, for weights that Java trained.
    """

    _java_layout = False  # Pickles from before this option lack the attribute.

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: Pair,
        *,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        use_bias: bool = True,
        java_layout: bool = False,
        seed: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        super().__init__(kernel_size, stride)
        self._inputs = inputs = scalars.count("input_channels", input_channels)
        self._outputs = outputs = scalars.count("output_channels", output_channels)
        self._padding = check.pair("padding", padding, 0)
        self._dilation = check.pair("dilation", dilation, 1)
        self._groups = groups = scalars.count("groups", groups)
        self._java_layout = bool(java_layout)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"groups must divide input_channels ({inputs}) and output_channels ({outputs}), "
                f"got {groups}"
            )
        fans = (inputs + outputs) // groups * self.kernel_height * self.kernel_width
        seed = layer_seed(seed, 31 * inputs + outputs)
        self.weight = glorot((outputs, inputs // groups, *self._kernel), fans, seed, context)
        self.bias = Tensor.parameter(1, outputs, 1, 1, context=context) if use_bias else None

    def forward(self, input: Tensor) -> Tensor:
        return run(
            layers.conv2d,
            input,
            weight_and_bias(self.weight, self.bias),
            stride=self._stride,
            padding=self._padding,
            dilation=self._dilation,
            groups=self._groups,
            java_layout=self._java_layout,
        )

    def _arguments(self) -> str:
        return call_text(
            self._inputs,
            self._outputs,
            self._kernel,
            stride=(self._stride, (1, 1)),
            padding=(self._padding, (0, 0)),
            dilation=(self._dilation, (1, 1)),
            groups=(self._groups, 1),
            use_bias=(self.bias is not None, True),
            java_layout=(self._java_layout, False),
        )

    @property
    def input_channels(self) -> int:
        return self._inputs

    @property
    def output_channels(self) -> int:
        return self._outputs

    @property
    def padding_height(self) -> int:
        return self._padding[0]

    @property
    def padding_width(self) -> int:
        return self._padding[1]

    @property
    def dilation_height(self) -> int:
        return self._dilation[0]

    @property
    def dilation_width(self) -> int:
        return self._dilation[1]

    @property
    def groups(self) -> int:
        return self._groups


class DepthwiseSeparableConv2d(Layer[BCHW, BCHW]):
    """``depthwise``, a convolution of each channel alone, then ``pointwise``, a 1 × 1 one.

    The geometry is that of ``depthwise``, and the bias and ``java_layout`` belong to ``pointwise``.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: Pair,
        *,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        use_bias: bool = True,
        java_layout: bool = False,
        seed: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        self.depthwise = Conv2d(
            input_channels,
            input_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=input_channels,
            use_bias=False,
            seed=part_seed(seed, 17),
            context=context,
        )
        self.pointwise = Conv2d(
            input_channels,
            output_channels,
            1,
            use_bias=use_bias,
            java_layout=java_layout,
            seed=part_seed(seed, 53),
            context=context,
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.pointwise.forward(self.depthwise.forward(input))


class MaxPool2d(_Window):
    """The maximum of each whole window, with no padding. The stride defaults to the window."""

    def __init__(self, kernel_size: Pair, *, stride: Pair | None = None) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride)

    def forward(self, input: Tensor) -> Tensor:
        return input.max_pool2d(self._kernel, stride=self._stride)

    def _arguments(self) -> str:
        return call_text(self._kernel, stride=(self._stride, self._kernel))


class Flatten(Layer[BCHW, BC]):
    """[N, C, H, W] to [N, C·H·W]."""

    def forward(self, input: Tensor) -> Tensor:
        return run(layers.flatten, input)

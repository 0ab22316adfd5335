"""Faster ways for a CPU to compute the layers of a frozen model. Each gives what the layer gives, up to rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from traso.torch_internals import operators_allowed

# Below so many weights, a call from Python costs more than it saves.
_LEAST_WEIGHTS = 1 << 15
_IMAGE_CHANNELS, _VECTOR = 4, 12
# The same holds for a batch with fewer images and pixels than these.
_LEAST_IMAGES, _LEAST_PIXELS = 4, 1 << 13
# Multiply-adds in one call, below which setting oneDNN up takes longer than the convolution.
_LEAST_WORK = 1e6
_suspended = ContextVar("kernels_suspended", default=False)


def has_kernels(device: torch.device) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available() and operators_allowed()


def use_kernels(model: nn.Module) -> None:
    """Switch layers to the kernels, with their names, hooks and weights. Call it again when the weights change."""
    for layer in model.modules():
        if not isinstance(getattr(layer, "weight", None), nn.Parameter):
            continue
        if type(layer) in (nn.Linear, _PackedLinear) and layer.weight.numel() >= _LEAST_WEIGHTS:  # type: ignore[operator]
            layer.__class__ = _PackedLinear
        elif type(layer) in (nn.Conv2d, _Convolution, _Stem) and _is_plain(layer):
            layer.__class__ = _Stem if _is_stem(layer) else _Convolution
        else:
            continue
        vars(layer)["prepared"] = _Prepared()


@contextmanager
def without_kernels() -> Iterator[None]:
    """Have the layers call torch's own operations, for code that watches or replaces those."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@contextmanager
def plain_attention() -> Iterator[None]:
    """Use two matrix products and a softmax, which in bfloat16 are several times as fast as the CPU's fused kernel."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    # Despite its name, this is also what keeps a CPU from computing them in float32.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


class _Prepared(dict[Any, Tensor]):
    """Prepared weights. A copy starts empty, since oneDNN's tensors cannot be copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prepared, ()


def _is_transformed() -> bool:
    """Whether it runs under torch.compile, torch.func or BPDA, which need torch's own operations."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or _suspended.get()


class _PackedLinear(nn.Linear):
    """A oneDNN linear layer, with weights laid out once. On AMD's processors, torch's float32 has half the speed."""

    prepared: _Prepared

    def forward(self, x: Tensor) -> Tensor:
        if _is_transformed() or x.is_nested or not x.numel():
            return super().forward(x)
        return _Product.apply(x.to(self.weight.dtype), self, False, self.bias)

    def product(self, x: Tensor, backwards: bool, bias: Tensor | None) -> Tensor:
        if backwards not in self.prepared:
            weight = self.weight.T.contiguous() if backwards else self.weight
            self.prepared[backwards] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _VECTOR**2)
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.prepared[backwards], bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: _PackedLinear, backwards: bool, bias: Tensor | None) -> Tensor:
        context.layer, context.backwards = layer, backwards
        # Not a view, so that the model may change it in place.
        return layer.product(x, backwards, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Product.apply(gradient, context.layer, not context.backwards, None), None, None, None


class _Convolution(nn.Conv2d):
    """A convolution that, when very small, is a single matrix product of torch's own."""

    prepared: _Prepared

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        is_tiny = 0 < x.numel() * weight.numel() < _LEAST_WORK * self.in_channels * self.stride[0] ** 2
        if _is_transformed() or x.ndim != 4 or not (is_tiny and x.dtype == weight.dtype == torch.float32):
            return self.by_onednn(x)
        if "contiguous" not in self.prepared:
            self.prepared["contiguous"] = weight.clone(memory_format=torch.contiguous_format)
        output = torch._C._nn.thnn_conv2d(  # type: ignore[attr-defined]
            x.contiguous(), self.prepared["contiguous"], self.kernel_size, self.bias, self.stride, self.padding
        )
        # As for a larger batch, so that a model which cannot take this layout fails the runtime's check.
        return output.contiguous(memory_format=torch.channels_last)

    def by_onednn(self, x: Tensor) -> Tensor:
        return super().forward(x)


class _Stem(_Convolution):
    """A first convolution. An image's gradient has one channel or three, which leaves a vector register nearly empty.

    So it is computed a block of pixels at a time, by a convolution that has a channel for each pixel of the block.
    """

    def by_onednn(self, x: Tensor) -> Tensor:
        is_small = x.ndim != 4 or (len(x) < _LEAST_IMAGES and x.numel() < _LEAST_PIXELS)
        if is_small or _is_transformed() or not x.requires_grad:
            return super().by_onednn(x)
        return _ThroughBlocks.apply(x.to(self.weight.dtype), self)

    def image_gradient(self, gradient: Tensor, height: int, width: int) -> Tensor:
        size, stride, padding = self.kernel_size[0], self.stride[0], int(self.padding[0])
        block = next(n * stride for n in (1, 2, 4) if self.in_channels * (n * stride) ** 2 >= _VECTOR)
        # How many outputs before a block's own still see it, and how many see it in all.
        before = (size - 1 - padding) // stride
        span = before + (block - 1 + padding) // stride + 1
        if "responses" not in self.prepared:
            responses = self._responses(block, padding + before * stride)[:, :, :span, :span]
            self.prepared["responses"] = responses.contiguous(memory_format=torch.channels_last)
        needed = [(-(-side // block) - 1) * (block // stride) + span for side in (height, width)]
        margin = max(0, *(own - before - has for own, has in zip(needed, gradient.shape[2:], strict=True)))
        # The convolution's own padding is the same on both sides, so any more than `before` is in whole blocks.
        extra = -(-max(0, margin - before) * stride // block)
        blocks = F.conv2d(gradient, self.prepared["responses"], None, block // stride, before + extra * block // stride)
        return F.pixel_shuffle(blocks[:, :, extra:, extra:].contiguous(), block)[:, :, :height, :width]

    def _responses(self, block: int, before: int) -> Tensor:
        """The outputs that each pixel of a block gives by itself."""
        if (self.kernel_size[0], self.stride[0], before) == (block, block, 0):
            return self.weight.flatten(1).T[:, :, None, None]
        shape = (-1, self.in_channels, block, block)
        pixels = torch.eye(self.in_channels * block**2, dtype=self.weight.dtype).view(shape)
        return F.conv2d(F.pad(pixels, (before, self.kernel_size[0]) * 2), self.weight, None, self.stride)


class _ThroughBlocks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: _Stem) -> Tensor:
        context.layer, context.size = layer, x.shape[2:]
        return nn.Conv2d.forward(layer, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.image_gradient(gradient, *context.size), None


def _is_plain(layer: Any) -> bool:
    # People set these by hand after the layer is made, to a number or without the weight's new shape.
    pairs = (layer.kernel_size, layer.stride, layer.padding)
    square = all(isinstance(pair, tuple) and len(set(pair)) == 1 for pair in pairs)
    if not square or layer.weight.shape[1:] != (layer.in_channels, *layer.kernel_size):
        return False
    return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")


def _is_stem(layer: Any) -> bool:
    return layer.in_channels <= _IMAGE_CHANNELS and layer.padding[0] < layer.kernel_size[0]

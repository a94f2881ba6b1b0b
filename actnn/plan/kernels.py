"""What PyTorch's backward of a kernel saves and allocates. An unknown kernel gets the most."""

from __future__ import annotations

from actnn.plan.trace import Buffer, Kernel


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("mm bmm addmm baddbmm")
_SAVES_NO_FLOATS = _names(
    "add sub rsub neg to_copy clone copy cat stack sum mean embedding constant_pad_nd roll flip "
    "repeat index index_select index_put index_add scatter scatter_add masked_fill where fill "
    "zero native_dropout tril triu cumsum upsample_nearest2d upsample_bilinear2d im2col col2im"
)
_SAVES_RESULT = _names("relu softmax safe_softmax log_softmax tanh sigmoid exp rsqrt sqrt")
_SAVES_INPUTS = _names(
    "gelu silu pow log erf softplus hardswish hardtanh clamp convolution avg_pool2d gather "
    "max_pool2d_with_indices native_layer_norm native_group_norm native_batch_norm "
    "cudnn_batch_norm fused_rms_norm nll_loss_forward mse_loss"
)
_KNOWN = PRODUCTS | _SAVES_NO_FLOATS | _SAVES_RESULT | _SAVES_INPUTS | {"mul"}
_PASS_GRADIENTS_ON = _names("add clone cat")
_TEMPORARIES = {"pow": 2, "div": 2, "rsqrt": 2, "erf": 3}  # each as large as the result
# A lean replay does not hold their results, if it holds what a few of them make those from.
CHEAP = _names("to_copy clone add sub mul div pow gelu silu sigmoid tanh relu native_layer_norm")
LONGEST_CHEAP_CHAIN = 4
SLICES = 4  # of a row-wise backward, which then needs less than its own forward
# A little noise before these changes their backward by much.
KINKS = _names("relu leaky_relu hardtanh threshold max_pool2d_with_indices round floor sign")


def replays_flags(name: str) -> bool:
    """Any other kernel's are kept. These are large, and route nothing."""
    return any(word in name for word in ("dropout", "pool", "rnn"))


def is_costly(name: str) -> bool:
    """Beside the product or the convolution that reads its result."""
    is_algebra = name.startswith("linalg") and name != "linalg_vector_norm"
    return is_algebra or any(word in name for word in ("convolution", "attention", "rnn", "solve"))


def is_attention(kernel: Kernel) -> bool:
    return kernel.name.startswith("scaled_dot_product")


def saved_by(kernel: Kernel) -> list[Buffer]:
    name, inputs = kernel.name, [each for each, _ in kernel.inputs]
    found = [each for each in inputs if not each.itemsize] + kernel.outputs[1:]
    if kernel.is_ours:  # a ReLU
        return [each for each in kernel.outputs if each.itemsize]
    if name in PRODUCTS or name in ("mul", "div"):
        factors = inputs[-2:]
        pairs = zip(factors, factors[::-1], strict=True)
        found += [x for x, other in pairs if len(factors) == 2 and other.needs_gradient]
        return found + (factors[1:] if name == "div" else [])
    if name not in _SAVES_NO_FLOATS and name not in _SAVES_RESULT:
        found += inputs
    if name not in _SAVES_NO_FLOATS and name not in _SAVES_INPUTS:
        found += kernel.outputs[:1]
    return found


def backward_seconds(kernel: Kernel) -> float:
    """About as long as the kernel itself, for each gradient."""
    if kernel.name in _PASS_GRADIENTS_ON:
        return 0.0
    inputs = kernel.inputs[-2:] if kernel.name in PRODUCTS else kernel.inputs[:2]
    gradients = 2.5 if is_attention(kernel) else sum(x.needs_gradient for x, _ in inputs)
    return gradients * kernel.seconds


def backward_bytes(kernel: Kernel, copies_operands: bool) -> int:
    """The gradients that it makes, and its temporaries.

    With `copies_operands`, a convolution first brings them into a layout of its own, as on a CPU,
    and sums the weight's gradient in float32.
    """
    name, result = "relu" if kernel.is_ours else kernel.name, kernel.outputs[0].nbytes
    sizes = [size for each, size in kernel.inputs if each.needs_gradient]
    if name in _PASS_GRADIENTS_ON:
        return 0
    if name in ("mul", "div"):  # a broadcast is summed afterwards
        sizes = [result] * len(sizes)
    if name == "convolution" and copies_operands:
        weight, nbytes = kernel.inputs[1]
        wider = nbytes if weight.needs_gradient and weight.itemsize == 2 else 0
        sizes += [result, wider, *(size for _, size in kernel.inputs)]
    return sum(sizes) + result * _TEMPORARIES.get(name, name not in _KNOWN)

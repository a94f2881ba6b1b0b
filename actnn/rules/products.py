"""Linear layers and matrix products."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.compiler import hint
from actnn._torch.dispatch import GROUPED_MM, without_dispatch_modes
from actnn.rules import styles
from actnn.rules.registry import rule_for
from actnn.rules.rerun import Blank, replace_by_rerun
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading
from actnn.tape import Form, Need


def _linear_backward(
    x: int | None, weight: int | None, transposed: bool, grad: Tensor, saved: Reading
) -> Gradients:
    grad_x = grad_weight = None
    needs = saved.needs
    if x is not None and needs[1]:  # first, so that x is gone before its gradient is made
        is_shared = (kept := saved.holdings.reads[x]) and (kept.rebuilt or kept.next_reader)
        # Slices lower no peak if that gradient is to come, which is as large as x.
        for part in (None,) if needs[0] else saved.parts(x, (-1,)):
            left = grad if part is None else part.of(grad)
            right = (
                saved.load_shared(x, grad.dtype)
                if is_shared and not part
                else saved.load(x, part, grad.dtype)
            )
            if left.dim() > 2:
                left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
            left, right = (left.t(), right) if transposed else (right.t(), left)
            grad_weight = left.mm(right) if grad_weight is None else grad_weight.addmm_(left, right)
            del left, right
    if weight is not None and needs[0]:
        matrix = saved.load(weight, dtype=grad.dtype)
        grad_x = grad.matmul(matrix if transposed else matrix.t())
    return grad_x, grad_weight, grad if needs[2] else None  # autograd sums a broadcast


def _is_idle(rule: Rule, x: Operand, weight: Operand) -> bool:
    """A frozen layer keeps no input, but under autocast it would keep a copy of its weight."""
    keeps_copy = rule.setting.has_autocast and x.requires_grad
    may_be_computed = not (weight.is_parameter or rule.setting.is_traced)
    return not (x.is_packable and (weight.requires_grad or keeps_copy or may_be_computed))


@rule_for(F.linear)
def linear(rule: Rule, input: Operand, weight: Operand, bias: Operand | None = None) -> None:
    rule.release(input)
    if weight.ndim == 2 and input.ndim >= 2 and not _is_idle(rule, input, weight):
        x = rule.lossy(input, styles.features, may_project=True) if weight.requires_grad else None
        matrix = rule.exact(weight) if input.requires_grad else None
        rule.replace(partial(_linear_backward, x, matrix, True), input, weight, bias)
        rule.shares_rebuild = x is not None and not rule.setting.is_traced
        rule.needs_no_graph = input.geometry.is_contiguous  # else gradients decide how it folds


def _style(x: Operand) -> styles.Style:
    if x.ndim != 4:
        return styles.features
    return styles.heads(x.shape[0], x.shape[-2 if x.geometry.strides[-1] == 1 else -1])


def _product_backward(
    a: int | None, b: int | None, alpha: float, beta: float, grad: Tensor, saved: Reading
) -> Gradients:
    scaled = grad if alpha == 1 else grad * alpha
    grad_b = None if a is None else saved.load(a, dtype=grad.dtype).mT @ scaled
    grad_a = None if b is None else scaled @ saved.load(b, dtype=grad.dtype).mT
    return grad_a, grad_b, (grad if beta == 1 else grad * beta) if saved.needs[2] else None


def _scores(alpha: float, beta: float, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = a @ b.to(a.dtype)
    product = product if alpha == 1 else product.mul_(alpha)
    return product if bias is None else product.add_(bias, alpha=beta)


def _derive_scores(
    rule: Rule, recipe: Recipe, elements: int, depth: int, a: Operand, b: Operand, *bias: Operand
) -> None:
    """Attention's scores are rebuilt from queries and keys, if the product is quick enough."""
    if not (a.is_parameter or b.is_parameter):
        size, flops = elements * a.dtype.itemsize, 2 * hint(depth) / a.dtype.itemsize
        rule.derive(
            recipe, a, (b, Need.STORED), *bias, nbytes=size, flops=flops, is_elementwise=False
        )


def _product(
    rule: Rule,
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> None:
    if a.ndim < 2 or b.ndim < 2:
        return
    rule.release(a, b)
    is_linear = b.ndim == 2 and alpha == beta == 1
    if is_linear and b.is_parameter and _is_idle(rule, a, b):
        return
    style = styles.features if is_linear else _style(a)
    left = rule.factor(a, style, may_project=is_linear) if b.requires_grad else None
    right = rule.factor(b, _style(b)) if a.requires_grad else None
    if is_linear:
        rule.replace(partial(_linear_backward, left, right, False), a, b, bias)
    else:
        rule.replace(partial(_product_backward, left, right, alpha, beta), a, b, bias)
    batch = max(hint(math.prod(x.shape[:-2])) for x in (a, b))
    recipe = Recipe(partial(_scores, alpha, beta), False, (-2, -1), form=Form.SCORES)
    added = [bias] if bias is not None and beta else []
    _derive_scores(rule, recipe, batch * a.shape[-2] * b.shape[-1], a.shape[-1], a, b, *added)


@rule_for("matmul", "__matmul__")
def matmul(rule: Rule, input: Operand, other: Operand) -> None:
    if isinstance(other, Operand):
        _product(rule, input, other)


@rule_for("mm", "bmm")
def mm(rule: Rule, input: Operand, mat2: Operand) -> None:
    _product(rule, input, mat2)


@rule_for("addmm")
def addmm(
    rule: Rule, input: Operand, mat1: Operand, mat2: Operand, *, beta: float = 1, alpha: float = 1
) -> None:
    _product(rule, mat1, mat2, input, alpha, beta)


@rule_for("baddbmm")
def baddbmm(
    rule: Rule,
    input: Operand,
    batch1: Operand,
    batch2: Operand,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    _product(rule, batch1, batch2, input, alpha, beta)


def _grouped_backward(x: int, weights: int, ends: int, grad: Tensor, saved: Reading) -> Gradients:
    product = partial(GROUPED_MM, offs=saved.load(ends))
    grad, matrices = grad.contiguous(), saved.load(weights)
    if matrices.stride(-1) == 1:  # in the layout of the weights, or it would be copied into that
        grad_weights = product(saved.load(x).T, grad)
    else:
        grad_weights = product(grad.T, saved.load(x)).mT
    return product(grad, matrices.mT) if saved.needs[0] else None, grad_weights


@rule_for(GROUPED_MM)
def grouped(
    rule: Rule,
    input: Operand,
    mat2: Operand,
    offs: Operand | None = None,
    bias: None = None,
    out_dtype: None = None,
) -> None:
    """The experts of a mixture: each stretch of rows has a weight matrix of its own."""
    is_usual = bias is None and out_dtype is None and input.geometry.is_contiguous
    if offs is not None and is_usual and (input.ndim, mat2.ndim) == (2, 3) and mat2.requires_grad:
        x = rule.lossy(input, styles.features)
        reads = x, rule.exact(mat2), rule.exact(offs, "indices or flags")
        rule.replace(partial(_grouped_backward, *reads), input, mat2)


def _einsum_scores(equation: str, a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum(equation, a, b.to(a.dtype))


@rule_for(torch.einsum, takes_sequences=True)
def einsum(rule: Rule, equation: str, *operands: Operand) -> None:
    if len(operands) == 1 and isinstance(operands[0], tuple):
        operands = operands[0]
    if not isinstance(equation, str) or len(operands) < 2:
        return
    rule.release(*operands)
    wanting = sum(x.requires_grad for x in operands)
    # An operand is read only for the gradients of the others.
    pairs = [
        (x, rule.factor(x, styles.features) if wanting > x.requires_grad else Blank.like(x))
        for x in operands
    ]
    replace_by_rerun(rule, partial(torch.einsum, equation), *pairs)
    if len(operands) == 2:
        with without_dispatch_modes():
            blanks = [torch.empty([*map(hint, x.shape)], device="meta") for x in operands]
            shape = torch.einsum(equation, *blanks).shape
        recipe = Recipe(
            partial(_einsum_scores, equation), False, tuple(range(len(shape))), 4, Form.SCORES
        )
        _derive_scores(rule, recipe, shape.numel(), 0, *operands)

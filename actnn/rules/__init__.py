"""The rules, a file for each family of operators. Importing a file registers its rules."""

from actnn.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    copies,
    cross_entropy,
    indexing,
    log_softmax,
    masking,
    max_pooling,
    normalization,
    products,
    resampling,
    softmax,
    squares,
)

"""Lazy logits: a wide head's result as a formula, which is computed a slice at a time.

`finder` recognises a head, and `head` defers its product. `tensor` is the subclass that stands for
the result, as a view of a matrix (`formulas`). Below autograd, `operators` extends the formula with
every operator that treats each token alone, so PyTorch's own derivatives make the gradient a
formula too. `functions` takes the few calls whose derivative would allocate it whole, `log_probs`
is the tuned path, and `sweeps` sizes and runs the slices.
"""

from actnn.logits import functions, operators  # noqa: F401  (they register their rules)
from actnn.logits.finder import READERS, HeadFinder, widest_hidden_layer
from actnn.logits.host import Host
from actnn.logits.tensor import LazyLogits, materialize

__all__ = ["READERS", "HeadFinder", "Host", "LazyLogits", "materialize", "widest_hidden_layer"]

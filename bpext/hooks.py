"""The forward hooks of an extended module.

A pickled model refers to these two functions by name and holds the attributes
`_bpext_batch_dim`, `_bpext_root` and `_backpack_extend`. All five names must stay as they are, and
so must `BlockProduct`, which stands in a pickle for a matrix product.
"""

from bpext.core.recording.recorder import after_forward, before_forward

__all__ = ["after_forward", "before_forward"]

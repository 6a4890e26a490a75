"""Per-sample gradients in structured, lazy forms, and the statistics that are read off them.

One axis vocabulary serves all forms: `v` counts columns (one for gradients, many for curvature),
`n` samples, `t` the positions of a sample, `o` output features and `i` input features.
"""

from bpext.core.forms.base import Dense, Form
from bpext.core.forms.composite import Stacked, Sum
from bpext.core.forms.convolution import Convolution, Geometry
from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize
from bpext.core.forms.uses import add_uses
from bpext.core.kernels.needs import Need

__all__ = [
    "Convolution",
    "Dense",
    "Form",
    "Geometry",
    "Need",
    "Product",
    "Rows",
    "Stacked",
    "Sum",
    "add_uses",
    "summarize",
]

"""Each model of the zoo under torch.compile. A wrong result raises.

Usage: python -m test.core.compiled.whole_zoo [BACKEND]
"""

import copy
import sys
import warnings
from collections import Counter

import torch

import bpext
from test import reference, zoo
from test.core.compiled.models import assert_exact


def zoo_outcome(name, backend="aot_eager"):
    torch.compiler.reset()
    case = zoo.CASES[name]
    model, inputs = case.build().double(), case.data(zoo.WIDTH, zoo.WIDTH)
    plain, inputs = (
        copy.deepcopy(model),
        [x.double() if x.is_floating_point() else x for x in inputs],
    )
    torch.manual_seed(1)
    expected = reference.gradients_of_terms(plain, case.terms(plain, *inputs))
    torch.manual_seed(1)
    case.extend(model)
    call = torch.compile(model, backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with zoo.first_order():
                (case.objective or case.terms)(call, *inputs).sum().backward()
        except (bpext.SampleLayoutError, bpext.UnsupportedError):
            return "refused"
    assert_exact(model, expected)
    return "slow" if any(x.category is bpext.SlowPathWarning for x in caught) else "exact"


if __name__ == "__main__":
    print(dict(Counter(zoo_outcome(name, *sys.argv[1:]) for name in zoo.CASES)))

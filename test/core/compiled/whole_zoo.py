"""Each model of the zoo under torch.compile. A wrong result raises.

Usage: python -m test.core.compiled.whole_zoo [BACKEND]
"""

import copy
import sys
import warnings
from collections import Counter
from unittest import mock

import torch

import bpext
from bpext.core.compiled import holding
from bpext.extensions import ClippedGrad
from test import reference, zoo
from test.core.compiled.models import assert_exact
from test.extensions.test_clipping import clipped


def zoo_outcome(name, backend="aot_eager", clips=False):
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
    if clips:
        torch.manual_seed(1)
        with mock.patch.object(holding, "MOST_HELD", 0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with bpext.backpack(ClippedGrad(0.5)):
                (case.objective or case.terms)(call, *inputs).sum().backward()
        reference.assert_results(model, {"clipped_grad": clipped(expected, 0.5)})
    return "slow" if any(x.category is bpext.SlowPathWarning for x in caught) else "exact"


if __name__ == "__main__":
    print(dict(Counter(zoo_outcome(name, *sys.argv[1:], clips=True) for name in zoo.CASES)))

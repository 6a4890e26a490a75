"""What programs and stored models rely on: the names that the manual or BackPACK shows."""

import importlib
import inspect
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bpext
from bpext.extensions import BatchGrad
from test.reference import assert_first_order, per_sample_gradients

DATA = Path(__file__).with_name("data")
PINNED = (DATA / "public_interface.txt").read_text().splitlines()


def resolve(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters_of(function):
    """Its parameters and their defaults, as the pinned lines spell them."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


@pytest.mark.parametrize("line", PINNED, ids=lambda line: line.split()[0])
def test_name_and_signature_are_unchanged(line):
    """A line is `module:name`, alone or with a constant's value or a signature."""
    path, _, pinned = line.partition(" ")
    found = resolve(path)
    if pinned.startswith("="):
        assert pinned == f"= {found!r}"
    elif pinned:
        assert pinned == parameters_of(found)


@pytest.mark.parametrize(
    "path",
    [
        "bpext.hooks:before_forward",
        "bpext.hooks:after_forward",
        "bpext.extensions.secondorder.products:BlockProduct",
    ],
)
def test_what_stored_models_refer_to_stays_in_place(path):
    assert callable(resolve(path))


def test_every_exported_name_is_pinned():
    exported = {f"{m.__name__}:{name}" for m in (bpext, bpext.extensions) for name in m.__all__}
    assert exported <= {line.split()[0] for line in PINNED}


@pytest.mark.parametrize("path", sorted(DATA.glob("extended_model_v*.pt")), ids=lambda p: p.stem)
def test_stored_extended_model_still_works(path):
    """Each file is `torch.save` of an extended, sequence-first model after a backward pass."""
    model = torch.load(path, weights_only=False)
    assert model[0].weight.grad_batch.shape == (3, 4, 2)
    assert [len(factor) for factor in model[0].weight.kfac] == [4, 2]
    x = torch.randn(3, 3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    reference = bpext.unextend(torch.load(path, weights_only=False))
    out = reference(x)
    expected = per_sample_gradients(reference, out, out.square().sum(), batch_dim=1)
    with bpext.backpack(BatchGrad()):
        model(x).square().sum().backward()
    assert_first_order(model, expected, ["grad_batch"])


def test_stored_results_need_no_class_of_ours():
    model = bpext.extend(torch.nn.Linear(2, 2))
    with bpext.backpack(bpext.extensions.KFLR(), bpext.extensions.Variance()):
        bpext.extend(torch.nn.MSELoss())(model(torch.ones(3, 2)), torch.ones(3, 2)).backward()
    file = io.BytesIO()
    torch.save([model.weight.kflr, model.weight.variance], file)
    file.seek(0)
    factors, _ = torch.load(file, weights_only=True)
    assert all(map(torch.equal, factors, model.weight.kflr))


IMPORT = """
import sys
import torch
import torch.utils.checkpoint

owners = [torch, torch.autograd, torch.autograd.graph, torch.Tensor, torch.nn.Module,
          torch.nn.functional, torch.nn.modules.module, torch.autograd.Variable, torch.nn.Linear]
before, loaded = [dict(vars(owner)) for owner in owners], set(sys.modules)

def changed():
    return [name for owner, old in zip(owners, before) for name in old
            if vars(owner)[name] is not old[name]]

import bpext
added = {name.split(".")[0] for name in set(sys.modules) - loaded}
print(sorted(added - sys.stdlib_module_names - {"bpext", "torch", "einops"}), changed())
model = bpext.extend(torch.nn.Linear(2, 2))
with bpext.backpack(bpext.extensions.BatchGrad()):
    model(torch.ones(3, 2)).sum().backward()
print(changed(), dict(torch.nn.modules.module._global_forward_hooks))
# A hook that is taken for a user's keeps `R_op` from its faster way for the rest of the process.
print(bpext.core.torch_api.users_hook_count())
"""


def test_import_loads_nothing_optional_and_patches_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[] []", "[] {}", "0"], done.stderr

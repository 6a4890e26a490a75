"""Pieces of a model that compute something ordinary, but bear only one plain backward pass."""

import functools
import itertools

import torch
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


class Net(torch.nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.body(self, *args)


def sine(name, keep, slope):
    """A sine whose forward calls `keep(ctx, x)`, and whose backward is `slope(ctx, grad)`."""

    def forward(ctx, x):
        keep(ctx, x)
        return x.sin()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(slope)}
    return type(name, (Function,), methods).apply


def save(ctx, x):
    ctx.save_for_backward(x.clone())


def hold(ctx, x):
    ctx.state = {"inputs": [x.detach().clone()]}


def overwrite_unseen(ctx, grad):
    return ctx.saved_tensors[0].data.cos_().mul_(grad)


def overwrite_by_numpy(ctx, grad):
    (x,) = ctx.saved_tensors
    result = grad * x.cos()
    x.detach().numpy()[...] = 0
    return result


def free_storage(ctx, grad):
    (x,) = ctx.saved_tensors
    result = grad * x.cos()
    x.untyped_storage().resize_(0)
    return result


def delete_state(ctx, grad):
    x = ctx.state["inputs"].pop()
    del ctx.state
    return x.cos_().mul_(grad)


def write_into_gradient(ctx, grad):
    grad.data.mul_(ctx.saved_tensors[0].cos())
    return grad


def keep_graph(ctx, x):
    with torch.enable_grad():
        ctx.start = x.detach().requires_grad_()
        ctx.end = ctx.start.sin()


def clear_saved(ctx, grad):
    (x,) = ctx.saved_tensors
    getattr(ctx, "maybe_clear_saved_tensors", lambda: None)()
    return grad * x.cos()


SINES = {
    name: sine(name, keep, slope)
    for name, keep, slope in [
        ("Overwrites", save, overwrite_unseen),
        ("CountsAVersion", save, lambda ctx, grad: ctx.saved_tensors[0].cos_().mul_(grad)),
        ("OverwritesByNumpy", save, overwrite_by_numpy),
        ("FreesStorage", save, free_storage),
        ("DeletesState", hold, delete_state),
        ("WritesIntoGradient", save, write_into_gradient),
        ("ClearsSaved", save, clear_saved),
        ("HasAGraph", keep_graph, lambda ctx, g: torch.autograd.grad(ctx.end, ctx.start, g)[0]),
    ]
}
_stash = {}
_put, _take = _stash.__setitem__, _stash.pop
#: Its state is out of reach, and a second run is silently zero.
stashing_sine = sine(
    "Stashes", lambda ctx, x: _put(id(ctx), x.cos()), lambda ctx, grad: grad * _take(id(ctx), 0)
)


def offloading():
    """Hooks that give each saved tensor out once."""
    store, keys = {}, itertools.count()

    def pack(tensor):
        store[key := next(keys)] = tensor.detach().clone()
        return key

    return saved_tensors_hooks(pack, store.pop)


def offloaded(function, x):
    with offloading():
        return function(x)


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


def selectively_checkpointed(function, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.tanh.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


WRAPPERS = {one.__name__: one for one in (offloaded, checkpointed, selectively_checkpointed)}

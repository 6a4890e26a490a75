"""Follow the data through each operator, and fail closed: what has no rule is mixed."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import STATED
from bpext.core.samples.layout import Groups, Layout
from bpext.core.samples.stated import layout_or_groups
from bpext.core.torch_api import Operator, Schema
from bpext.core.watch.memory import nobody
from bpext.core.watch.tape import has_memory
from bpext.privacy import knowledge, numbers, ownership, places
from bpext.privacy.knowledge import CACHED, UNSCALED, Known, Owners, Piece, interned, refuse
from bpext.privacy.ownership import Seen

_SUMS = frozenset(
    ["add", "sub", "rsub", "neg", "sum", "mean", "clone", "to_copy", "copy", "cat", "stack"]
)
_SCALINGS = frozenset(["mul", "div"])
_MOVES = frozenset(
    ["index", "index_select", "masked_select", "gather", "where", "masked_fill", "flip"]
)
_SAMPLERS = frozenset(
    [
        "rand",
        "randn",
        "randint",
        "rand_like",
        "randn_like",
        "randint_like",
        "uniform",
        "normal",
        "bernoulli",
        "exponential",
        "random",
        "multinomial",
        "poisson",
        "standard_gamma",
        "sample_dirichlet",
        "native_dropout",
    ]
)
_SELECTIONS = frozenset(["index", "nonzero", "masked_select", "index_put", "index_put_impl"])
_HOST_READS = frozenset(["local_scalar_dense", "equal", "allclose"])
_SHAPES_ALONE = frozenset(["resize", "resize_as", "record_stream", "is_same_size", "arange"])
_ANSWERS_ON_NO_DATA = {"any": False, "is_any_true": False, "all": True, "is_all_true": True}
_BY_SIZE = "makes an example's numbers depend on the batch's size"
#: These read a mask only to warn, or to choose between kernels that give the same result.
_TRUSTED_MODULES = frozenset(
    ["transformers.masking_utils", "transformers.modeling_attn_mask_utils"]
)
_TRUSTED_FUNCTIONS = frozenset(["warn_if_padding_and_no_attention_mask"])


class Follower:
    """Sees the operators of a thread while pieces are open.

    Attributes:
        piece: The one that was received or computed with last.
        is_hidden: Our own work is going on, or a function that is followed as a whole.
        is_in_loss: One of PyTorch's loss functions is running.
    """

    def __init__(self) -> None:
        self.piece: Any = lambda: None
        self.is_hidden = self.is_in_loss = False
        #: After `if mask.any():` came out true: the piece, the mask's storage, and the place.
        self._asked: tuple[Piece, int, str] | None = None

    def observe(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = torch_api.schema_of(operator)
        if schema.only_views or self.is_hidden or schema.name in _SHAPES_ALONE:
            if schema.name == "slice" and not self.is_in_loss and (piece := self.piece()):
                piece.is_logged = False
            return operator(*args, **kwargs)
        self.is_hidden = True
        try:
            return self._run(operator, schema, args, kwargs)
        finally:
            self.is_hidden = False

    def _run(self, operator: Operator, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip(schema.arguments or map(str, range(len(args))), args), **kwargs)
        tensors = torch_api.tensors_in(list(given.values()))
        if any([type(x) is not Tensor and torch_api.holds_other_tensors(x) for x in tensors]):
            return NotImplemented  # It comes back as operations on its parts.
        written = torch_api.tensors_in([given.get(name) for name in schema.written])
        reads = _read_operands(schema, tensors, written)
        private = [known for known in reads if known is not None]
        if not private:
            result = operator(*args, **kwargs)
            self._note_public(schema, given, tensors, written, torch_api.tensors_in(result))
            return result
        piece = next((x.piece for x in private if not x.piece.is_spent), private[0].piece)
        self.piece = weakref.ref(piece)
        self._settle_question(schema, tensors)
        if "training" in given or "use_input_stats" in given:
            is_updated = given.get("training") and given.get("running_mean") is not None
            written += [given["running_mean"]] * bool(is_updated)
        for x in written:
            if not knowledge.is_private(x) and has_memory(x):
                refuse_record(piece, piece.state_names.get(id(x.untyped_storage())))
        call = _Call(schema, given, tensors, reads, piece)
        result = operator(*args, **kwargs)
        if schema.name in _HOST_READS:
            self._note_read(private[0], result)
            return result
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        outputs += [x for x in written if not any([x is y for y in outputs])]
        for x, known in zip(outputs, call.outcome(outputs, self.is_in_loss)):
            if isinstance(x, Tensor) and not has_memory(x):
                escape(piece, f"`{schema.name}`, whose result is sparse or nested,")
            elif isinstance(x, Tensor) and known is not None:
                knowledge.write(x, known, any([x is y for y in written]))
        return result

    def _note_public(
        self,
        schema: Schema,
        given: dict[str, Any],
        tensors: list[Tensor],
        written: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        """Note whether the outputs are random, or were computed from the batch's size."""
        piece = self.piece()
        if piece is None or not outputs:
            return
        outputs = [x for x in outputs if has_memory(x) and not isinstance(x, nn.Parameter)]
        if not piece.is_spent and any(0 not in x for x in _powers(schema, given, piece)):
            for x in outputs:
                knowledge.write(x, Known(piece, cause=_located(schema, _BY_SIZE)), bool(written))
            return
        is_random = schema.name in _SAMPLERS or (
            not _takes_shape_alone(schema) and any(map(knowledge.is_random, tensors))
        )
        if is_random and schema.is_pointwise:
            fixed = [x for x in tensors if x.ndim == outputs[0].ndim and not knowledge.is_random(x)]
            axis = piece.run.batch_dim
            rows = [x for x in fixed if x.shape[axis : axis + 1] == (piece.size,)]
            is_random = all(places.is_constant(x, axis) for x in rows)
        for x in outputs:
            if (is_random and not written) or (written and knowledge.fills_storage(x)):
                knowledge.note_public(x, is_random)

    def _note_read(self, known: Known, answer: Any) -> None:
        """Note a value that goes to Python. An answer that no data gives too decides nothing."""
        if known.question is not None and bool(answer) == known.question[0]:
            return
        if known.question is not None and answer and not is_trusted():
            self._asked = known.piece, known.question[1], f"`.any()` at {_place()}"
        else:
            escape(known.piece, "a read", is_logged=not isinstance(answer, bool))

    def _settle_question(self, schema: Schema, tensors: list[Tensor]) -> None:
        """Let `if mask.any():` pass if the next thing is to take the rows of that mask."""
        if self._asked is not None:
            (piece, mask, place), self._asked = self._asked, None
            masks = [id(x.untyped_storage()) for x in tensors if has_memory(x)]
            if schema.name not in _SELECTIONS or mask not in masks:
                piece.escape, piece.is_logged = piece.escape or place, False


def escape(piece: Piece, how: str, is_logged: bool = False) -> None:
    """Note that values have reached Python. One example alone has no others to learn of."""
    if piece.size > 1 and not is_trusted():
        piece.is_logged = is_logged and (piece.is_logged or not piece.escape)
        piece.escape = piece.escape or f"{how} at {_place()}"


def is_trusted() -> bool:
    frame = numbers.users_frame()
    module = frame.f_globals.get("__name__", "")
    is_listed = module.startswith("transformers.") and frame.f_code.co_name in _TRUSTED_FUNCTIONS
    return is_listed or module in _TRUSTED_MODULES


def refuse_record(piece: Piece, name: str | None) -> None:
    if name is not None:
        refuse(f"'{name}' would record the data at {_place()}", "Turn its update off.")


def _place() -> str:
    frame = numbers.users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _located(schema: Schema, what: str) -> str:
    return f"`{schema.name}` at {_place()} {what}"


def _takes_shape_alone(schema: Schema) -> bool:
    return schema.name.endswith("_like") or schema.name.startswith("new_")


def _read_operands(
    schema: Schema, tensors: list[Tensor], written: list[Tensor]
) -> list[Known | None]:
    """Return what is known of each tensor whose numbers the operation reads."""
    if _takes_shape_alone(schema):
        return [None] * len(tensors)
    reads = list(map(knowledge.read, tensors))
    if schema.name in ("copy", "fill", "zero") and written and reads[0] is not None:
        # Constants that are written into an example's rows stay that example's.
        if knowledge.fills_storage(tensors[0]) or any(reads[1:]):
            reads[0] = None
    if schema.name.startswith("grouped_mm") or schema.name.endswith("grouped_mm_fallback"):
        reads[2:3] = [None] * len(reads[2:3])  # The offsets only say where each expert's rows end.
    return reads


def _powers(schema: Schema, given: dict[str, Any], piece: Piece) -> list[frozenset[float]]:
    """Return the possible powers of N in each Python number that the operation computes with."""
    return [numbers.powers_of(piece, x) for x in _numbers(schema, given)]


def _numbers(schema: Schema, given: dict[str, Any]) -> list[float]:
    values = [x for name, x in given.items() if name in schema.numbers and type(x) in (int, float)]
    return [x for x in values if x not in (0, 1, -1) and math.isfinite(x)]


class _Call:
    """One operation on private data."""

    def __init__(
        self,
        schema: Schema,
        given: dict[str, Any],
        tensors: list[Tensor],
        reads: list[Known | None],
        piece: Piece,
    ) -> None:
        self.schema, self.given, self.tensors, self.reads = schema, given, tensors, reads
        self.piece, self.private = piece, [known for known in reads if known is not None]
        # An operation in place may change the shapes.
        seen = iter([_seen(x, known) for x, known in zip(tensors, reads)])
        self.arguments = tuple([(name, _described(x, seen)) for name, x in given.items()])

    def outcome(self, outputs: list[Any], is_in_loss: bool) -> list[Known | None]:
        """Return what is known of each output."""
        piece, name, first = self.piece, self.schema.name, outputs[0]
        if any([known.piece is not piece for known in self.private]):
            found = self._mixed("combines the data of two batches")
        elif mixed := [known for known in self.private if known.cause]:
            found = mixed[0]._replace(question=None)
        elif piece.size == 1:
            self._mark_terms(first)
            return [
                Known(piece, _whole(1, x.ndim)) if isinstance(x, Tensor) else x for x in outputs
            ]
        elif piece.escape and not self._survives_escape(is_in_loss):
            cause = (
                f"{piece.escape} hands values of the batch to Python before the loss is complete"
            )
            found = Known(piece, cause=cause)
        elif not (powers := self._output_powers(first)):
            found = self._mixed(_BY_SIZE)
        elif any([known.is_total for known in self.private]):
            found = self._of_totals(first, powers)
        else:
            return self._by_owners(outputs, powers)
        if name in _ANSWERS_ON_NO_DATA and self.private[0].owners is None:
            found = found._replace(question=self.private[0].question)
        return [found] * len(outputs)

    def _mixed(self, what: str) -> Known:
        return Known(self.piece, cause=_located(self.schema, what))

    def _survives_escape(self, is_in_loss: bool) -> bool:
        """Tell whether the operation cannot bring back what was logged."""
        adds_up = self.schema.name in _SUMS and not _numbers(self.schema, self.given)
        return self.piece.is_logged and (is_in_loss or (adds_up and all(self.reads)))

    def _is_linear(self, output: Any) -> bool:
        name = self.schema.name
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return False
        if name == "div":
            return not any(self.reads[1:]) and not self.given.get("rounding_mode")
        return name in _SUMS or (name == "mul" and len(self.private) == 1)

    def _output_powers(self, output: Any) -> frozenset[float]:
        name, factors = self.schema.name, _powers(self.schema, self.given, self.piece)
        if not factors and all([known.powers is UNSCALED for known in self.private]):
            return UNSCALED
        if name in _SCALINGS and not self.given.get("rounding_mode"):
            left, right = [*(x.powers if x else UNSCALED for x in self.reads), *factors, UNSCALED][
                :2
            ]
            sign = 1 if name == "mul" else -1
            return frozenset(a + sign * b for a in left for b in right)
        if any(0 not in powers for powers in factors):
            return frozenset()
        operands = [
            x.powers for x, t in zip(self.reads, self.tensors) if x and t.is_floating_point()
        ]
        if operands and (self._is_linear(output) or name in _MOVES):
            return frozenset.intersection(*operands)
        return UNSCALED if all(0 in known.powers for known in self.private) else frozenset()

    def _of_totals(self, output: Tensor, powers: frozenset[float]) -> Known:
        """Follow sums of the examples' terms, which may be scaled and added to but not spread."""
        name = self.schema.name
        if not self._is_linear(output):
            return self._mixed("computes with a total of the batch")
        for x, known in zip(self.tensors, self.reads):
            is_spread = name not in ("cat", "stack", "sum", "mean") and x.numel() != output.numel()
            if known and (is_spread or (known.owners and len(known.owners.present) > 1)):
                return self._mixed("hands a total of the batch to its rows")
        counts = set(_numbers(self.schema, self.given)) & self.piece.uneven_sizes
        if name == "div" and counts and self.private[0].powers == powers != UNSCALED | {-1}:
            return self._mixed("divides by a count that depends on the other examples")
        return self._total(output, powers)

    def _total(self, output: Tensor, powers: frozenset[float]) -> Known:
        self._mark_terms(None)
        return Known(self.piece, is_total=True, powers=powers, steps=self._steps("term"))

    def _by_owners(self, outputs: list[Any], powers: frozenset[float]) -> list[Known | None]:
        piece, schema, first = self.piece, self.schema, outputs[0]
        result = self._lone_result(outputs) or ownership.of_outputs(
            schema, self.arguments, self.tensors, outputs, piece.size
        )
        if result.failure:
            return [self._after_failure(result.failure, first, powers)] * len(outputs)
        public = [number for number, known in enumerate(self.reads) if known is None]
        if schema.name == "copy" and self.reads[1]:
            public = []
        axis = self.given.get("dim") or 0
        if (owners := result.owners[0]) and public and owners.axes:
            if places.depends_on_place(schema, self.tensors, public, first, owners, axis):
                cause = "gives each example other numbers, by its place in the batch or from a "
                return [self._mixed(cause + "source that is not the private loader")] * len(outputs)
        self._mark_terms(first)
        steps = self._steps(self._key())
        known = Known(piece, None, False, "", powers, self._is_routed(result), steps)
        found = [owners and known._replace(owners=owners) for owners in result.owners]
        # These are kept for the backward pass, as a normalisation's statistics are.
        unused = Known(piece, cause=f"a later output of `{schema.name}` cannot be followed")
        return [*found, *[unused] * len(outputs)]

    def _lone_result(self, outputs: list[Any]) -> ownership.Result | None:
        """Give an example all that is computed from it alone, unless it joins other rows."""
        lone = {known.owners.present for known in self.private if known.owners}
        if len(lone) > 1 or any(known.owners and known.owners.axes for known in self.private):
            return None
        if self.schema.name in ("cat", "stack") or "index" in self.given or "indices" in self.given:
            if not all(self.reads) and self.schema.name not in ("embedding", "gather", "index"):
                return None
        (owner,) = lone.pop()
        return ownership.Result([_whole(owner, getattr(x, "ndim", 0)) for x in outputs])

    def _is_routed(self, result: ownership.Result) -> bool:
        if self.schema.name.startswith(("index_add", "index_put", "index_copy", "scatter")):
            base = self.reads[0]
            return base is not None and base.is_routed
        is_chosen = self.schema.name in ("nonzero", "sort") or any(self.reads[1:])
        return (result.read_values and is_chosen) or any([x.is_routed for x in self.private])

    def _after_failure(self, failure: str, output: Any, powers: frozenset[float]) -> Known:
        """Tell a sum over the examples from any other mixture."""
        name, owners = self.schema.name, self.private[0].owners
        assert owners is not None
        if name in _ANSWERS_ON_NO_DATA and output.numel() == 1:
            question = _ANSWERS_ON_NO_DATA[name], id(self.tensors[0].untyped_storage())
            return self._mixed(ownership.MIXES)._replace(question=question)
        if failure != ownership.MIXES or not self._is_linear(output):
            return self._mixed(failure)
        if name == "sum" or all(x.owners and len(x.owners.present) == 1 for x in self.private):
            return self._total(output, powers)
        if name != "mean":
            return self._mixed(failure)
        if not owners.is_even(self.piece.size) or (len(owners.axes) > 1 and output.numel() > 1):
            return self._mixed("divides by a count that depends on the other examples")
        return self._total(output, frozenset(power - 1 for power in powers))

    def _key(self) -> Hashable:
        """Return what tells this operation from those that other examples may go through."""
        if self.schema.name in ("cat", "stack"):
            return None
        bases = [
            torch_api.base_of(x) if torch_api.base_of(x) is not None else x for x in self.tensors
        ]
        weights = [id(x) for x in bases if isinstance(x, nn.Parameter)]
        return self.schema.name, *_numbers(self.schema, self.given), *weights

    def _steps(self, key: Hashable) -> frozenset[tuple[Hashable, frozenset[int]]]:
        steps = self.private[0].steps
        for known in self.private:
            steps = steps | known.steps if known.steps else steps
            is_part = known.owners is not None and len(known.owners.present) < self.piece.size
            if key and is_part and known.owners and not known.is_routed:
                steps |= {(key, known.owners.present)}
        return steps

    def _mark_terms(self, output: Any) -> None:
        """State the owners of what is added up, or reduced to a number, for the backward pass."""
        if output is not None and not (isinstance(output, Tensor) and output.ndim == 0):
            return
        for x, known in zip(self.tensors, self.reads):
            if not x.ndim and (base := torch_api.base_of(x)) is not None:
                x, known = base, knowledge.read(base)
            if known and known.owners and x.ndim and x.grad_fn is not None:
                layout = _layout(known.owners, x.shape, self.piece.size)
                x.grad_fn.metadata.setdefault(STATED, {})[x.output_nr] = layout


def _seen(x: Tensor, known: Known | None) -> Seen:
    shape = () if x.is_nested else x.shape
    return Seen(shape, known and known.owners, x.element_size() == 1)


def _described(value: Any, seen: Any) -> Hashable:
    if isinstance(value, Tensor):
        described: Seen = next(seen)
        return described
    if isinstance(value, (tuple, list)):
        return tuple([_described(item, seen) for item in value])
    return value if isinstance(value, (int, str)) else None


@functools.lru_cache(CACHED)
def _whole(owner: int, rank: int) -> Owners | None:
    return interned(nobody(*[1] * rank).reshape([1] * rank) + owner)


@functools.lru_cache(CACHED)
def _layout(owners: Owners, shape: Sequence[int], examples: int) -> Layout | Groups:
    return layout_or_groups(owners.ids, tuple(shape), examples)

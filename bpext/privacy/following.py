"""Follow the data through each operator, and fail closed: what has no rule is mixed."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph.kinds import names
from bpext.core.torch_api import Operator, Schema, has_memory
from bpext.core.watch.rules import pointwise
from bpext.privacy import knowledge, numbers, places
from bpext.privacy.knowledge import Known, Piece, refuse
from bpext.privacy.outcomes import BY_SIZE, Call, located, powers_in
from bpext.privacy.ownership import rule_for

_SAMPLERS = names(
    "rand randn randint rand_like randn_like randint_like uniform normal bernoulli exponential "
    "random multinomial poisson standard_gamma sample_dirichlet native_dropout"
)
_SELECTIONS = frozenset(["index", "nonzero", "masked_select", "index_put", "index_put_impl"])
_CUTS = frozenset(["slice", "split", "split_with_sizes"])
_HOST_READS = frozenset(["local_scalar_dense", "equal", "allclose"])
_SHAPES_ALONE = frozenset(["resize", "resize_as", "record_stream", "is_same_size", "arange"])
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
        measured: The example whose length Python has read since the last operator, with that.
    """

    def __init__(self) -> None:
        self.piece: Any = lambda: None
        self.is_hidden = self.is_in_loss = False
        self.measured: tuple[frozenset[int], Any] | None = None
        #: After `if mask.any():` came out true: the piece, the mask's storage, and the place.
        self._asked: tuple[Piece, int, str] | None = None

    def observe(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = torch_api.schema_of(operator)
        if self.is_hidden or schema.name in _SHAPES_ALONE:
            return operator(*args, **kwargs)
        self.measured = None
        if schema.only_views:
            self._note_view(schema.name)
            return operator(*args, **kwargs)
        self.is_hidden = True
        try:
            return self._run(operator, schema, args, kwargs)
        finally:
            self.is_hidden = False

    def _note_view(self, name: str) -> None:
        if name == "view" and (piece := self.piece()):
            piece.last_sizes.clear()
        elif name in _CUTS and not self.is_in_loss and (piece := self.piece()):
            piece.is_logged = False  # Its end may be a number that was read.

    def _run(self, operator: Operator, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        given = schema.named(args, kwargs)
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
        if given.get("training") and given.get("running_mean") is not None:
            for x in given["running_mean"], given["running_var"]:  # The schema is silent on them.
                self._refuse_record(piece, x)
                knowledge.write(x, knowledge.lasting(piece, "it reads the batches' statistics"))
        for x in written:
            self._refuse_record(piece, x)
        call = Call(schema, given, tensors, reads, piece)
        is_changed = bool(written) and reads[0] is None and rule_for(schema) is pointwise
        if is_changed and not knowledge.is_random(tensors[0]):
            call.tensors = [tensors[0].clone(), *tensors[1:]]  # Its rows are compared afterwards.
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

    def _refuse_record(self, piece: Piece, x: Tensor) -> None:
        if has_memory(x) and not knowledge.is_private(x):
            refuse_record(piece.state_names.get(id(x.untyped_storage())))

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
        if not piece.is_spent and any(0 not in x for x in powers_in(schema, given, piece)):
            for x in outputs:
                knowledge.write(x, Known(piece, cause=located(schema, BY_SIZE)), bool(written))
            return
        is_random = schema.name in _SAMPLERS or (
            not schema.takes_shape and any(map(knowledge.is_random, tensors))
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
            self._asked = known.piece, known.question[1], f"`.any()` at {numbers.users_line()}"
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
        piece.escape = piece.escape or f"{how} at {numbers.users_line()}"


def is_trusted() -> bool:
    frame = numbers.users_frame()
    module = frame.f_globals.get("__name__", "")
    is_listed = module.startswith("transformers.") and frame.f_code.co_name in _TRUSTED_FUNCTIONS
    return is_listed or module in _TRUSTED_MODULES


def refuse_record(name: str | None) -> None:
    if name is not None:
        refuse(f"'{name}' would record the data at {numbers.users_line()}", "Turn its update off.")


def _read_operands(
    schema: Schema, tensors: list[Tensor], written: list[Tensor]
) -> list[Known | None]:
    """Return what is known of each tensor whose numbers the operation reads."""
    if schema.takes_shape:
        return [None] * len(tensors)
    reads = list(map(knowledge.read, tensors))
    overwrites = schema.name in ("copy", "fill", "zero") and written and reads[0] is not None
    # Constants that are written into a part of an example's rows stay that example's.
    if overwrites and (knowledge.fills_storage(tensors[0]) or any(reads[1:])):
        reads[0] = None
    if schema.name.startswith("grouped_mm") or schema.name.endswith("grouped_mm_fallback"):
        reads[2:3] = [None] * len(reads[2:3])  # The offsets only say where each expert's rows end.
    if schema.name == "nll_loss_backward" and tensors[0].ndim:
        reads[-1] = None  # Only a mean divides by the total weight.
    return reads

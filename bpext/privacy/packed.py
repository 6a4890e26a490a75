"""Follow the functions on packed sequences as wholes. Inside, they cut the rows step by step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bpext.core.torch_api import tensors_in
from bpext.core.watch.rules import Mixed, pooled, union
from bpext.privacy import knowledge
from bpext.privacy.knowledge import UNSCALED, Known, interned

_torch: Any = torch
PACK, UNPACK = _torch._pack_padded_sequence, _torch._pad_packed_sequence
PAD = _torch._C._nn.pad_sequence
LAYERS = _torch.lstm, _torch.gru, _torch.rnn_tanh, _torch.rnn_relu


def follow(function: Any, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    """Note the owners of the outputs. The first arguments are the rows and `batch_sizes`."""
    reads = [(x, known) for x in tensors_in(args) if (known := knowledge.read(x))]
    piece = reads[0][1].piece
    # Without `total_length`, PyTorch's own wrapper passes the longest length.
    is_cut_by_longest = function is UNPACK and piece.size > 1 and args[4] == len(args[1])
    is_cut_by_longest &= len(args[1]) < piece.packed_length and not piece.run.padding_is_masked
    try:
        if is_cut_by_longest or piece.escape or reads[0][0] is not args[0]:
            raise Mixed
        if any(x.piece is not piece or not x.owners or x.powers != UNSCALED for _, x in reads):
            raise Mixed
        found = [reads[0][1]._replace(owners=interned(x)) for x in _owners(function, args, reads)]
    except Mixed:
        cause = (
            f"`{function.__name__}` gets what mixes examples, or pads to the longest one. If that "
            "padding changes nothing, pass padding_is_masked=True"
        )
        found = [next((x for _, x in reads if x.cause), Known(piece, cause=cause))] * 3
    for output, known in zip(outputs, found):
        knowledge.write(output, known)


def _owners(function: Any, args: tuple[Any, ...], reads: list[Any]) -> list[Tensor]:
    (data, known), *others = reads
    rows = pooled(known.owners.ids, range(1, data.ndim))
    assert rows is not None
    rows = rows.flatten().expand(len(data))
    sequences = rows[: int(args[1][0])]
    places = torch.cat([torch.arange(size) for size in args[1].tolist()])
    union([rows, sequences[places]])  # All steps of a sequence must have one owner.
    if function is UNPACK:
        padded = sequences.view(-1, 1, *[1] * (data.ndim - 1))
        return [padded if args[2] else padded.transpose(0, 1), sequences]
    states = sequences.view(1, -1, 1)
    for x, other in others:
        if x.ndim != 3:
            raise Mixed  # The weights were computed from the data.
        union([states, other.owners.ids])
    return [rows[:, None], states, states]

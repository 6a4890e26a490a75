"""The Triton kernels. `fused` launches them, and is the only module that may import this one.

Triton would compile again whenever an integer becomes 1 or a multiple of 16, as lengths do. So no
integer is specialised, and widths and strides come in units of a constant alignment instead.
A result whose pointer is `None` is compiled away.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest. Tensor cores would cut the digits off, and so shrink every gradient."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _along_axis(
    position: tl.tensor, tap: tl.tensor, outputs: tl.tensor, size: tl.tensor,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, GAP: tl.constexpr, PAD: tl.constexpr,
    OUTERMOST: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Peel the innermost axis off a position and a tap: what they read there, and what is left."""
    outer = position // outputs
    if not OUTERMOST:
        position -= outer * outputs
    at = position * STRIDE + (tap % KERNEL) * GAP - PAD
    return at, (at >= 0) & (at < size), outer, tap // KERNEL


@triton.jit(
    do_not_specialize=[
        "columns", "samples", "per_part", "positions", "height", "channels",
        "left_v", "left_n", "left_t", "right_v", "right_n", "right_t",
        "outputs0", "size0", "outputs1", "size1", "outputs2", "size2",
    ]
)  # fmt: skip
def sweep(
    left: tl.tensor, right: tl.tensor, known: tl.tensor,
    dense: tl.tensor, norms: tl.tensor, sums: tl.tensor, squares: tl.tensor,
    columns: tl.tensor, samples: tl.tensor, per_part: tl.tensor, positions: tl.tensor,
    height: tl.tensor, left_v: tl.tensor, left_n: tl.tensor, left_t: tl.tensor,
    LEFT_UNIT: tl.constexpr,
    channels: tl.tensor, right_v: tl.tensor, right_n: tl.tensor, right_t: tl.tensor,
    RIGHT_UNIT: tl.constexpr,
    outputs0: tl.tensor, size0: tl.tensor,
    KERNEL0: tl.constexpr, STRIDE0: tl.constexpr, GAP0: tl.constexpr, PAD0: tl.constexpr,
    outputs1: tl.tensor, size1: tl.tensor,
    KERNEL1: tl.constexpr, STRIDE1: tl.constexpr, GAP1: tl.constexpr, PAD1: tl.constexpr,
    outputs2: tl.tensor, size2: tl.tensor,
    KERNEL2: tl.constexpr, STRIDE2: tl.constexpr, GAP2: tl.constexpr, PAD2: tl.constexpr,
    AXES: tl.constexpr, CENTRED: tl.constexpr, TF32: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr, MIXES_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Form one gradient's tile after another in registers, and fold each into the statistics.

    A program owns a tile of HIGH x WIDE entries and a part of the (sample, column) pairs. Spatial
    axes come innermost first, and a fourth counts a sample's images.

    The results are `dense` [V, N, height, channels, taps], `norms` [N, tiles, HIGH], and `sums`
    and `squares` [parts, height, taps, channels]. With CENTRED, the squares are those around the
    part's mean, divided by `samples`. With `known`, only the samples for which that is negative
    are computed, and `norms` is [N, tiles].
    """
    TAPS: tl.constexpr = KERNEL0 * KERNEL1 * KERNEL2
    tile = tl.program_id(0)
    part = tl.program_id(1)
    height *= LEFT_UNIT
    channels *= RIGHT_UNIT
    if MIXES_TAPS:  # Too few channels to fill a tile.
        across = tl.cdiv(TAPS * channels, WIDE)
        entry = (tile % across) * WIDE + tl.arange(0, WIDE)[None, :]
        tap = entry // channels
        channel = entry % channels
        in_width = entry < TAPS * channels
    else:
        per_tap = tl.cdiv(channels, WIDE)
        across = TAPS * per_tap
        tap = (tile % across) // per_tap
        channel = (tile % per_tap) * WIDE + tl.arange(0, WIDE)[None, :]
        in_width = channel < channels
    row = (tile // across) * HIGH + tl.arange(0, HIGH)[:, None]
    in_height = row < height

    total = tl.zeros((HIGH, WIDE), tl.float32)  # With CENTRED, the running mean.
    spread = tl.zeros((HIGH, WIDE), tl.float32)
    first = part * per_part
    count = tl.minimum(per_part, columns * samples - first)
    for seen in range(count):
        n = ((first + seen) // columns).to(tl.int64)
        v = ((first + seen) % columns).to(tl.int64)
        lefts = left + (v * left_v + n * left_n) * LEFT_UNIT + row
        rights = right + (v * right_v + n * right_n) * RIGHT_UNIT + channel
        length = positions
        if known is not None:
            given = tl.load(known + n)
            length = tl.where(given < 0, positions, 0)
        one = tl.zeros((HIGH, WIDE), tl.float32)
        for start in range(0, length, DEEP):
            t = start + tl.arange(0, DEEP)
            offsets = t[None, :].to(tl.int64) * left_t * LEFT_UNIT
            a = tl.load(lefts + offsets, in_height & (t[None, :] < positions), 0.0)
            pixel = t[:, None]
            there = pixel < positions
            if AXES > 0:
                pixel, inside, rest, taps = _along_axis(
                    pixel, tap, outputs0, size0, KERNEL0, STRIDE0, GAP0, PAD0, AXES == 1
                )
                there = there & inside
            if AXES > 1:
                at, inside, rest, taps = _along_axis(
                    rest, taps, outputs1, size1, KERNEL1, STRIDE1, GAP1, PAD1, AXES == 2
                )
                pixel += at * size0
                there = there & inside
            if AXES > 2:
                at, inside, rest, taps = _along_axis(
                    rest, taps, outputs2, size2, KERNEL2, STRIDE2, GAP2, PAD2, AXES == 3
                )
                pixel += at * (size0 * size1)
                there = there & inside
            if AXES > 3:
                pixel += rest * (size0 * size1 * size2)
            b = tl.load(rights + pixel.to(tl.int64) * right_t * RIGHT_UNIT, there & in_width, 0.0)
            if TF32:
                one = tl.dot(_to_tf32(a), _to_tf32(b), one, input_precision="tf32")
            elif a.dtype == tl.float32:
                one = tl.dot(a, b, one, input_precision="ieee")
            else:
                one = tl.dot(a, b, one)
        if dense is not None:
            entries = (((v * samples + n) * height + row) * channels + channel) * TAPS
            if TAPS > 1:
                entries += tap
            tl.store(dense + entries, one, in_height & in_width)
        if known is not None:
            # Hardly any sample is repaired, so a sum for each row would be a waste of memory.
            norm = tl.where(tile == 0, given, 0.0)
            if length > 0:
                norm = tl.sum(one * one)
            tl.store(norms + n * tl.num_programs(0) + tile, norm)
        elif norms is not None:
            # One sum for each row: a sum over the tile would make the warps wait for each other.
            rows = (n * tl.num_programs(0) + tile) * HIGH + tl.arange(0, HIGH)
            tl.store(norms + rows, tl.sum(one * one, 1))
        if CENTRED:
            share = 1.0 / (seen + 1)
            step = one - total
            total += step * share
            spread += step * (step * (seen * share))
        else:
            total += one
            spread += one * one

    if CENTRED:
        total *= count.to(tl.float32)
        spread *= 1.0 / samples
    place = ((part.to(tl.int64) * height + row) * TAPS + tap) * channels + channel
    if sums is not None:
        tl.store(sums + place, total, in_height & in_width)
    if squares is not None:
        tl.store(squares + place, spread, in_height & in_width)


@triton.jit(do_not_specialize=["gradients", "per_part", "samples", "pieces"])
def pool(
    sums: tl.tensor, squares: tl.tensor, norms: tl.tensor,
    total: tl.tensor, spreads: tl.tensor, squared_norms: tl.tensor,
    gradients: tl.tensor, per_part: tl.tensor, samples: tl.tensor, pieces: tl.tensor,
    numel: tl.tensor, channels: tl.tensor,
    TAPS: tl.constexpr, CENTRED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the parts of a `sweep` in their order, and put the taps last.

    The first `samples` programs each add up the `pieces` of one sample's norm instead.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < samples:
        if norms is not None:
            lanes = tl.zeros((8 * BLOCK,), tl.float32)
            for done in range(0, pieces, 8 * BLOCK):
                piece = done + tl.arange(0, 8 * BLOCK)
                lanes += tl.load(norms + program * pieces + piece, piece < pieces, 0.0)
            tl.store(squared_norms + program, tl.sum(lanes))
    else:
        entry = (program - samples) * BLOCK + tl.arange(0, BLOCK)
        inside = entry < numel
        place = entry
        added = tl.zeros((BLOCK,), tl.float32)  # With CENTRED, the running mean.
        spread = tl.zeros((BLOCK,), tl.float32)
        for seen in range(0, gradients, per_part):
            if CENTRED:
                count = tl.minimum(per_part, gradients - seen).to(tl.float32)
                share = count / (seen + count)
                step = tl.load(sums + place, inside, 0.0) / count - added
                added += step * share
                spread += step * (step * (seen * share / gradients))
            elif sums is not None:
                added += tl.load(sums + place, inside, 0.0)
            if squares is not None:
                spread += tl.load(squares + place, inside, 0.0)
            place += numel
        if CENTRED:
            added *= gradients.to(tl.float32)
        if TAPS > 1:
            window = entry // channels
            entry = ((window // TAPS) * channels + entry % channels) * TAPS + window % TAPS
        if sums is not None:
            tl.store(total + entry, added, inside)
        if squares is not None:
            tl.store(spreads + entry, spread, inside)


@triton.jit(do_not_specialize=["positions"])
def gram_norms(
    first: tl.tensor, second: tl.tensor, norms: tl.tensor, positions: tl.tensor,
    CANCELLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the products of each sample's two Gram matrices; -1 where that has lost its digits."""
    area = positions * positions
    start = tl.program_id(0).to(tl.int64) * area
    total = tl.zeros((BLOCK,), tl.float32)
    trace = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, area, BLOCK):
        entry = done + tl.arange(0, BLOCK)
        terms = tl.load(first + start + entry, entry < area, 0.0)
        terms *= tl.load(second + start + entry, entry < area, 0.0)
        total += terms
        trace += tl.where(entry % (positions + 1) == 0, terms, 0.0)
    norm = tl.sum(total)
    is_sound = norm - CANCELLED * tl.sum(trace) >= 0  # It is false for a NaN too.
    tl.store(norms + tl.program_id(0), tl.where(is_sound, norm, -1.0))


@triton.jit(
    do_not_specialize=[
        "samples", "positions", "width", "grads_v", "grads_n", "grads_t", "inputs_n", "inputs_t"
    ]
)  # fmt: skip
def layer_norm_sums(
    grads: tl.tensor, inputs: tl.tensor, means: tl.tensor, rstds: tl.tensor, sums: tl.tensor,
    samples: tl.tensor, positions: tl.tensor,
    width: tl.tensor, grads_v: tl.tensor, grads_n: tl.tensor, grads_t: tl.tensor,
    GRADS_UNIT: tl.constexpr,
    inputs_n: tl.tensor, inputs_t: tl.tensor, INPUTS_UNIT: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the weight's and the bias's gradients in chunks of positions: [V, N, chunks, 2, D]."""
    width *= GRADS_UNIT
    across = tl.cdiv(width, WIDE)
    chunks = tl.cdiv(positions, HIGH)
    feature = (tl.program_id(0) % across) * WIDE + tl.arange(0, WIDE)
    chunk = (tl.program_id(0) // across).to(tl.int64)
    t = (chunk % chunks) * HIGH + tl.arange(0, HIGH)[:, None]
    n = (chunk // chunks) % samples
    v = (chunk // chunks) // samples
    inside = (t < positions) & (feature[None, :] < width)
    rows = grads + (v * grads_v + n * grads_n + t * grads_t) * GRADS_UNIT
    g = tl.load(rows + feature[None, :], inside, 0.0).to(tl.float32)
    offsets = (n * inputs_n + t * inputs_t) * INPUTS_UNIT
    x = tl.load(inputs + offsets + feature[None, :], inside, 0.0).to(tl.float32)
    if means is not None:
        x -= tl.load(means + n * positions + t, t < positions, 0.0).to(tl.float32)
    x *= tl.load(rstds + n * positions + t, t < positions, 0.0).to(tl.float32)
    place = sums + chunk * 2 * width + feature
    tl.store(place, tl.sum(g * x, 0), feature < width)
    tl.store(place + width, tl.sum(g, 0), feature < width)

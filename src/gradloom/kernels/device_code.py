"""The Triton kernels. Their launchers and PyTorch references are in the modules named after them.

This is the one module here that imports Triton at the top, so launchers load it through `runtime.device_code()`. Row
and block numbers become 64-bit before they are multiplied, since buffers pass 2^31 elements. Arithmetic is fp32.
"""

# mypy: disable-error-code="no-untyped-def"
# (Triton reads a kernel's annotations as its own types.)

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)


@triton.jit
def _tanh(x):
    # Neither Triton's core language nor its interpreter has one. Near zero, the series avoids a cancellation.
    e = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - e) / (1.0 + e)
    s = x * x
    near = x * (1.0 + s * (-1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * (62.0 / 2835)))))
    return tl.where(s < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def _transform(x, scale, cap, CAPPED: tl.constexpr):
    z = x.to(tl.float32) * scale
    if CAPPED:
        z = cap * _tanh(z)
    return z


@triton.jit
def _logits(logits, column, inside, scale, cap, CAPPED: tl.constexpr):
    x = tl.load(logits + column) if inside is None else tl.load(logits + column, mask=inside, other=0.0)
    return _transform(x, scale, cap, CAPPED)


@triton.jit
def _add_exponentials(top, total, z):
    """Take one step of an online log-sum-exp. `top` is the maximum so far, and `total` the sum of exp(z - top)."""
    new_top = tl.maximum(top, tl.max(z, axis=0))
    return new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), axis=0)


@triton.jit
def _store_gradient(logits, column, inside, target, lse, factor, scale, cap, CAPPED: tl.constexpr):
    z = _logits(logits, column, inside, scale, cap, CAPPED)
    grad = (tl.exp(tl.minimum(z - lse, 0.0, tl.PropagateNan.ALL)) - (column == target).to(tl.float32)) * factor
    if CAPPED:
        grad *= cap - z * z / cap
    tl.store(logits + column, grad, mask=inside)


@triton.jit
def cross_entropy(
    logits,
    targets,
    weights,
    stats,
    rows,
    columns,
    row_stride,
    scale,
    cap,
    CAPPED: tl.constexpr,
    STATISTICS: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program takes one row. `stats` is [2, rows]: the log-sum-exps, then the targets' logits.

    Only the last, incomplete block is masked. With an odd vocabulary, a mask would make every load two bytes wide.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    target = tl.load(targets + row)
    lanes = tl.arange(0, BLOCK)
    full = columns // BLOCK * BLOCK
    tail = full + lanes
    if STATISTICS:
        top = tl.full((), -3.0e38, tl.float32)  # finite, so that a block of -inf gives no NaN
        total = tl.zeros((), tl.float32)
        for start in range(0, full, BLOCK):
            top, total = _add_exponentials(top, total, _logits(logits, start + lanes, None, scale, cap, CAPPED))
        last = _logits(logits, tail, tail < columns, scale, cap, CAPPED)
        top, total = _add_exponentials(top, total, tl.where(tail < columns, last, float("-inf")))
        lse = top + tl.log(total)
        here = (target >= 0) & (target < columns)
        tl.store(stats + row, lse)
        tl.store(stats + rows + row, _transform(tl.load(logits + target, mask=here, other=0.0), scale, cap, CAPPED))
    else:
        lse = tl.load(stats + row)
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        factor = tl.load(weights + row) * scale
        # Backwards, so that what was read last is still in the cache.
        _store_gradient(logits, tail, tail < columns, target, lse, factor, scale, cap, CAPPED)
        for done in range(0, full, BLOCK):
            _store_gradient(logits, full - BLOCK - done + lanes, None, target, lse, factor, scale, cap, CAPPED)


@triton.jit
def rms_norm_forward(x, weight, y, width, eps, offset, BLOCK: tl.constexpr):
    """Each program takes one row."""
    lanes = tl.arange(0, BLOCK)
    inside = lanes < width
    at = tl.program_id(0).to(tl.int64) * width + lanes
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + lanes, mask=inside, other=0.0).to(tl.float32) + offset
    tl.store(y + at, values * tl.rsqrt(tl.sum(values * values, axis=0) / width + eps) * gain, mask=inside)


@triton.jit
def rms_norm_backward(dy, x, weight, dx, partial_dw, rows, width, eps, offset, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Each program takes every n-th tile of rows, and writes its own partial weight gradient, so none needs atomics."""
    program = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    gain = tl.load(weight + lanes, mask=lanes < width, other=0.0).to(tl.float32) + offset
    dw = tl.zeros((TILE, BLOCK), tl.float32)
    for first in range(program * TILE, rows, tl.num_programs(0) * TILE):
        row = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        inside = (row < rows) & (lanes < width)[None, :]
        at = row * width + lanes[None, :]
        values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
        upstream = tl.load(dy + at, mask=inside, other=0.0).to(tl.float32)
        variance = tl.sum(values * values, axis=1)[:, None] / width + eps
        inverse = tl.rsqrt(tl.where(row < rows, variance, 1.0))
        normed = values * inverse
        dw += upstream * normed
        upstream *= gain[None, :]
        tl.store(dx + at, (upstream - normed * (tl.sum(upstream * normed, axis=1)[:, None] / width)) * inverse, inside)
    tl.store(partial_dw + program * width + lanes, tl.sum(dw, axis=0), mask=lanes < width)


@triton.jit
def swiglu_forward(gate, up, y, width, gate_stride, up_stride, BLOCK: tl.constexpr):
    """The grid is rows by blocks of a row. The inputs may be columns of a wider matrix."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    g = tl.load(gate + row * gate_stride + column, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(y + row * width + column, g * tl.sigmoid(g) * u, mask=inside)


@triton.jit
def swiglu_backward(dy, gate, up, both, y, width, gate_stride, up_stride, BLOCK: tl.constexpr, RESULT: tl.constexpr):
    """Each row of `both` gets the gradient of `gate`, then that of `up`. With `RESULT`, `y` gets forward's output."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    at = row * width + column
    g = tl.load(gate + row * gate_stride + column, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + column, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(dy + at, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    dgate = both + at + row * width
    tl.store(dgate, upstream * u * sigmoid * (1.0 + g * (1.0 - sigmoid)), mask=inside)
    tl.store(dgate + width, upstream * g * sigmoid, mask=inside)
    if RESULT:
        tl.store(y + at, g * sigmoid * u, mask=inside)


@triton.jit
def _one_minus_exp(x):
    # Adam's bias correction is 1 - 0.999 at first, so subtracting in fp32 would keep only four digits.
    near = -x * (1.0 + x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720))))))
    return tl.where(x > -0.25, near, 1.0 - tl.exp(x))


@triton.jit
def _address(entry, start, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(dtype)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _bf16_bits(x):
    # Round to nearest even by hand: the interpreter's cast truncates, and tests should see the GPU's bits.
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.uint32)


@triton.jit
def _adamw_block(row, start, lanes, inside, numbers, WEIGHT: tl.constexpr, ALIGNED: tl.constexpr):
    scale, decay, step_size, correction, rest1, beta2, rest2, eps = numbers
    master = _address(row, start, tl.float32, ALIGNED) + lanes
    first = _address(row + 2, start, tl.float32, ALIGNED) + lanes
    second = _address(row + 3, start, tl.float32, ALIGNED) + lanes
    grad = tl.load(_address(row + 1, start, tl.float32, ALIGNED) + lanes, inside) * scale
    m = tl.load(first, inside)
    v = tl.load(second, inside)
    weight = tl.load(master, inside)
    if WEIGHT:
        bf16_weight = _address(row + 4, start, tl.uint16, ALIGNED) + lanes
        stored = tl.load(bf16_weight, inside).to(tl.uint32)
        # Where the bf16 weight is no longer the rounded master, the user has edited it, and the edit wins.
        weight = tl.where(stored == _bf16_bits(weight), weight, (stored << 16).to(tl.float32, bitcast=True))
    m += (grad - m) * rest1
    v = v * beta2 + grad * grad * rest2
    weight = weight * decay - step_size * tl.div_rn(m, tl.sqrt_rn(v) * correction + eps)
    tl.store(first, m, inside)
    tl.store(second, v, inside)
    tl.store(master, weight, inside)
    if WEIGHT:
        tl.store(bf16_weight, _bf16_bits(weight).to(tl.uint16), inside)


@triton.jit
def adamw(
    table,
    owners,
    scale,
    skip,
    lr,
    weight_decay,
    rest1,
    beta2,
    rest2,
    log_beta1,
    log_beta2,
    eps,
    LR_ON_DEVICE: tl.constexpr,
    WEIGHT: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program updates one block of one tensor.

    `owners` gives each program its row of `table`. A row has eight entries: the addresses of the master weight, the
    gradient, the two moments, the bf16 weight and the step, then the tensor's size and its first program.
    """
    if tl.load(skip) == 0:
        row = table + tl.load(owners + tl.program_id(0)) * 8
        start = (tl.program_id(0).to(tl.int64) - tl.load(row + 7)) * BLOCK
        left = tl.load(row + 6) - start
        step = tl.load(tl.load(row + 5).to(tl.pointer_type(tl.float32))) + 1.0
        rate = tl.load(lr).to(tl.float32) if LR_ON_DEVICE else lr
        step_size = tl.div_rn(rate, _one_minus_exp(step * log_beta1))
        correction = tl.div_rn(1.0, tl.sqrt_rn(_one_minus_exp(step * log_beta2)))
        factor = tl.load(scale).to(tl.float32)
        numbers = (factor, 1.0 - rate * weight_decay, step_size, correction, rest1, beta2, rest2, eps)
        lanes = tl.arange(0, BLOCK)
        if left >= BLOCK:  # without a mask, loads and stores are 16 bytes wide
            _adamw_block(row, start, lanes, None, numbers, WEIGHT, ALIGNED)
        else:
            _adamw_block(row, start, lanes, lanes < left, numbers, WEIGHT, ALIGNED)


@triton.jit
def grouped_wgrad(
    a,
    b,
    ends,
    out,
    height,
    width,
    OVERWRITE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each program takes one tile of one group's `a.T @ b`. A group's tiles run together, and share its rows in L2."""
    tile = tl.program_id(0)
    group = tl.program_id(1)
    across = tl.cdiv(width, COLUMNS)
    rows = tile // across * ROWS + tl.arange(0, ROWS)
    columns = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.load(ends + group - 1, mask=group > 0, other=0)
    end = tl.load(ends + group)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        tokens = (first + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        left = tl.load(a + tokens * height + rows[None, :], mask=(tokens < end) & (rows < height)[None, :], other=0.0)
        right = tl.load(b + tokens * width + columns[None, :], (tokens < end) & (columns < width)[None, :], other=0.0)
        total = tl.dot(tl.trans(left), right, total)
    places = out + (group.to(tl.int64) * height + rows[:, None]) * width + columns[None, :]
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    if not OVERWRITE:
        total += tl.load(places, mask=inside, other=0.0)
    tl.store(places, total, mask=inside)


@triton.jit
def dequantize(
    words,
    scales,
    table,
    scale_table,
    out,
    blocks,
    ROW_BLOCKS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES_START: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    ZERO_POINTS_START: tl.constexpr,
    FACTOR: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILE: tl.constexpr,
):
    """Decode TILE blocks. `words` and `scales` are the same bytes. Each row of the tile is one word of codes."""
    CODES: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = BLOCK // CODES
    index = tl.arange(0, TILE * WORDS)[:, None]
    block = tl.program_id(0) * TILE + index // WORDS
    word = index % WORDS
    inside = block < blocks
    first_word = block.to(tl.int64) * (BLOCK_BYTES // 4)
    group = word * CODES // GROUP
    place = tl.arange(0, CODES)[None, :]
    codes = (tl.load(words + first_word + word, mask=inside, other=0) >> (place * BITS)) & ((1 << BITS) - 1)
    values = tl.load(table + codes)
    scale = tl.load(scales + (first_word * 4 + SCALES_START) // SCALE_BYTES + group, mask=inside, other=0)
    scale = tl.load(scale_table + scale.to(tl.int32)) if SCALE_BYTES == 1 else scale.to(tl.float32)
    if FACTOR != 0:
        factor = tl.load(words + first_word + WORDS, mask=inside, other=0).to(tl.float32, bitcast=True)
        scale = scale * factor if FACTOR == 1 else tl.div_rn(scale, tl.where(factor != 0, factor, 1.0))
    if ZERO_POINTS_START != 0:
        byte = ZERO_POINTS_START + group
        zero_points = tl.load(words + first_word + byte // 4, mask=inside, other=0)
        values -= ((zero_points << (24 - byte % 4 * 8)) >> 24).to(tl.float32)
    values *= scale
    if ROUNDING == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    if ROUNDING == "float16":
        values = values.to(tl.float16).to(tl.float32)
    column = block % ROW_BLOCKS * BLOCK + word * CODES + place
    row = (block // ROW_BLOCKS).to(tl.int64)
    tl.store(out + row * INPUTS + column, values.to(out.dtype.element_ty), mask=inside & (column < INPUTS))

# mypy: ignore-errors
# Triton reads a kernel's annotations as types of its own, so only constants carry one.
"""The kernels. Each program walks a row, column or diagonal of square tiles, N queries by N keys.

**Positions.** Let `d` be the distance from a tile's first query to its first key. Score (i, j) has
distance `d + i - j`, so a tile needs two bands of `r`: the far one, for distances d to d + N - 1,
and the near one, for the N before. One tile's near band is the next one's far band, so each tile
costs one new product. In row i, column c = (i - j) mod N serves key j, from the far band if c <= i
and from the near one otherwise. With N = 4, for i = 1:

    key j       0      1      2       3
    column      1      0      3       2
    band       far    far    near    near

That map is its own inverse, so one gather goes either way.

**The backward pass** recomputes no score. The forward pass keeps `exp(score - running maximum)`
in 16 bits, negated where dropout struck, and each tile's maximum. Every sum then has one owner, so
there are no atomics and the result is deterministic. Tiles that no query sees are neither written
nor read, so no buffer has to be zeroed.

**Memory and segment** are separate tensors. Keys are numbered as if PAD absent rows came before
the memory, so that the segment starts at a tile's edge, SEGMENT, and each tile reads one of the
two. K counts those rows too.

**Registers** are scarce. So offsets are 64-bit only up to a tile's first row, row strides are
compile-time constants, and loop-invariant code stays in the loops (`disable_licm`).

Scores are in units of log 2.
"""

import triton
import triton.language as tl

from txl_dist.attention.dropout import MULTIPLIERS

_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])

# Triton would compile again whenever one of these became 1 or a multiple of 16.
_SIZES = ["B", "T", "K", "P", "PAD", "BANDS", "GROUPS", "threshold"]


@triton.jit
def _rows(base, row, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr):
    """Pointers to N rows of a head from `row` on, and which exist. WIDTH is D rounded up."""
    side = tl.arange(0, N)
    columns = tl.arange(0, WIDTH)
    base += tl.cast(row, tl.int64) * row_stride
    pointers = base + (side[:, None] * row_stride + columns[None, :])
    # Unsigned, so that one comparison also excludes negative rows.
    exists = ((row + side).to(tl.uint32) < tl.cast(count, tl.uint32))[:, None]
    if D != WIDTH:
        exists = exists & (columns < D)[None, :]
    return pointers, exists


@triton.jit
def _load(base, row, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr):
    pointers, exists = _rows(base, row, row_stride, count, D, WIDTH, N)
    return tl.load(pointers, mask=exists, other=0.0)


@triton.jit
def _store(
    values, base, row, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr
):
    pointers, exists = _rows(base, row, row_stride, count, D, WIDTH, N)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=exists)


@triton.jit
def _locate(key, PAD, SEGMENT, K):
    """Whether a tile is in the memory, its first row in its tensor, and that tensor's rows."""
    in_memory = key < SEGMENT
    row = key - tl.where(in_memory, PAD, SEGMENT)
    count = tl.where(in_memory, SEGMENT - PAD, K - SEGMENT)
    return in_memory, row, count


@triton.jit
def _load_keys(
    Memory, memory_row, Segment, segment_row, key, PAD, SEGMENT, K,
    D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A tile of keys or of values, from the memory or the segment."""
    in_memory, row, count = _locate(key, PAD, SEGMENT, K)
    base = tl.where(in_memory, Memory, Segment)
    return _load(base, row, tl.where(in_memory, memory_row, segment_row), count, D, WIDTH, N)


@triton.jit
def _first_keys(FirstKey, queries, T, PAD, K_PADDED):
    """Each query's first key. Queries past the last get one that no tile holds."""
    first = tl.load(FirstKey + queries, mask=queries < T, other=K_PADDED)
    return tl.maximum(first, 0) + PAD


@triton.jit
def _biased(q, Bias, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    bias = tl.load(Bias + columns, mask=columns < D, other=0.0)
    return (q.to(tl.float32) + bias.to(tl.float32)[None, :]).to(q.dtype)


@triton.jit
def _band(R, distance, r_row, P, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr):
    """`r` for N distances from this one up; zeros for those that it lacks."""
    return _load(R + tl.cast(P - 1, tl.int64) * r_row, distance, -r_row, P, D, WIDTH, N)


@triton.jit
def _distance_map(key, N: tl.constexpr):
    """Two [N, N] tiles: whether a column is in the far band, and the gather's indices."""
    columns = tl.arange(0, N)[None, :]
    # `key >> 31` is 0, which the compiler cannot know. Otherwise it would compute both tiles once
    # and hold them in registers throughout the loop, and the kernel would spill.
    rows = (tl.arange(0, N) + (key >> 31))[:, None]
    return columns <= rows, (rows - columns) & (N - 1)


@triton.jit
def _mix(bits):
    """`dropout._mix`."""
    bits *= _FIRST_MULTIPLIER
    bits ^= (bits >> 15) & 0x1FFFF
    return bits * _SECOND_MULTIPLIER


@triton.jit
def _derive(seed, numbers):
    """`dropout.derive`."""
    bits = _mix(seed ^ numbers)
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _place(heads, TILES):
    """This program's tile, lane and head. A grid's first axis alone is long enough for all."""
    program = tl.program_id(0)
    pair = program // TILES
    lane = pair // heads
    head = pair % heads
    return program % TILES, pair.to(tl.int64), lane.to(tl.int64), head.to(tl.int64)


@triton.jit
def _kept_tile(Kept, TileMax, pair, query, key, T_PADDED, K_PADDED, N: tl.constexpr):
    """Pointers to a tile's kept weights and its rows' maxima. Each tile is contiguous."""
    side = tl.arange(0, N)
    first_row = (pair * (K_PADDED // N) + key // N) * T_PADDED + query
    return Kept + first_row * N + (side[:, None] * N + side[None, :]), TileMax + first_row + side


@triton.jit
def _band_tile(DBands, pair, query, key, T_PADDED, K_PADDED, N: tl.constexpr):
    """Pointers to the scores' gradient in a tile's far band. One more tile follows the last."""
    return _kept_tile(DBands, DBands, pair, query, key, T_PADDED, K_PADDED + N, N)[0]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["Seeds"])
def forward(
    Q, K_, V, KMemory, VMemory, R, U, VBias, FirstKey, Seeds,
    Out, Kept, TileMax, LogSum, QContent, QPosition,
    q_lane, q_head, q_row: tl.constexpr,
    k_lane, k_head, k_row: tl.constexpr, v_lane, v_head, v_row: tl.constexpr,
    km_lane, km_head, km_row: tl.constexpr, vm_lane, vm_head, vm_row: tl.constexpr,
    r_head, r_row: tl.constexpr,
    T, K, P, PAD, SEGMENT, T_PADDED, K_PADDED, score_scale, threshold, dropout_scale,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
    DROPOUT: tl.constexpr, KEEP: tl.constexpr,
):  # fmt: skip
    """The output, and if KEEP what the backward pass needs."""
    tile, pair, lane, head = _place(H, T_PADDED // N)
    K_ += lane * k_lane + head * k_head
    V += lane * v_lane + head * v_head
    KMemory += lane * km_lane + head * km_head
    VMemory += lane * vm_lane + head * vm_head
    R += head * r_head
    side = tl.arange(0, N)
    query = tile * N
    queries = query + side
    own_key = K - T + query
    first = _first_keys(FirstKey + lane * T, queries, T, PAD, K_PADDED)
    start = tl.min(first) // N * N
    stop = tl.minimum(own_key + N, K)

    q = _load(Q + lane * q_lane + head * q_head, query, q_row, T, D, WIDTH, N)
    # Triton holds a computed operand in registers for the whole loop, and a loaded one in shared
    # memory. So the biased queries are stored and loaded again.
    own = (lane * T * H + head) * D
    _store(_biased(q, U + head * D, D, WIDTH), QContent + own, query, H * D, T, D, WIDTH, N)
    _store(_biased(q, VBias + head * D, D, WIDTH), QPosition + own, query, H * D, T, D, WIDTH, N)
    tl.debug_barrier()
    q_content = _load(QContent + own, query, H * D, T, D, WIDTH, N)
    q_position = _load(QPosition + own, query, H * D, T, D, WIDTH, N)
    far = tl.dot(q_position, tl.trans(_band(R, own_key - start, r_row, P, D, WIDTH, N)))
    if DROPOUT:
        row_seeds = _derive(tl.load(Seeds + lane), head.to(tl.int32) * T + queries)[:, None]
    # Finite, because a row may see nothing in its first tiles.
    largest = tl.full([N], -1e30, tl.float32)
    total = tl.zeros([N], tl.float32)
    out = tl.zeros([N, WIDTH], tl.float32)

    for key in tl.range(start, stop, N, disable_licm=True):
        near = tl.dot(q_position, tl.trans(_band(R, own_key - key - N, r_row, P, D, WIDTH, N)))
        in_far_band, swap = _distance_map(key, N)
        position = tl.gather(tl.where(in_far_band, far, near), swap, axis=1)
        far = near
        keys = _load_keys(KMemory, km_row, K_, k_row, key, PAD, SEGMENT, K, D, WIDTH, N)
        scores = tl.dot(q_content, tl.trans(keys), position) * score_scale
        columns = key + side[None, :]
        visible = (columns >= first[:, None]) & (columns <= (own_key + side)[:, None])
        scores = tl.where(visible, scores, float("-inf"))

        before = largest
        largest = tl.maximum(largest, tl.max(scores, 1))
        rescale = tl.exp2(before - largest)
        weights = tl.exp2(scores - largest[:, None])
        total = total * rescale + tl.sum(weights, 1)
        if DROPOUT:  # `dropout.keep_mask`
            hashes = _mix(row_seeds ^ (columns - PAD)) ^ row_seeds
            weights = tl.where(hashes >= threshold, weights, -weights)
        if KEEP:
            kept, maxima = _kept_tile(Kept, TileMax, pair, query, key, T_PADDED, K_PADDED, N)
            tl.store(kept, weights.to(q.dtype))
            tl.store(maxima, largest)
        if DROPOUT:
            weights = tl.maximum(weights, 0.0, propagate_nan=tl.PropagateNan.ALL)
        values = _load_keys(VMemory, vm_row, V, v_row, key, PAD, SEGMENT, K, D, WIDTH, N)
        out = tl.dot(weights.to(q.dtype), values, out * rescale[:, None])

    total = tl.where(queries < T, total, 1.0)
    out *= (dropout_scale / total)[:, None]
    _store(out, Out + own, query, H * D, T, D, WIDTH, N)
    if KEEP:
        tl.store(LogSum + pair * T_PADDED + queries, largest + tl.log2(total))


@triton.jit
def _score_gradients(
    Kept, TileMax, LogSum, Mean, pair, query, key, first, d_out, values,
    T_PADDED, K_PADDED, scale, dropout_scale, N: tl.constexpr,
):  # fmt: skip
    """A tile's weights after dropout, and the gradient of its unscaled scores."""
    side = tl.arange(0, N)
    row = pair * T_PADDED + query
    written = first < key + N  # the forward pass skipped tiles that no query sees
    kept, maxima = _kept_tile(Kept, TileMax, pair, query, key, T_PADDED, K_PADDED, N)
    signed = tl.load(kept, mask=written[:, None], other=0.0).to(tl.float32)
    largest = tl.load(maxima, mask=written, other=float("-inf"))
    normaliser = tl.exp2(largest - tl.load(LogSum + row + side))
    weights = tl.maximum(signed, 0.0) * (normaliser * dropout_scale)[:, None]
    mean = normaliser * tl.load(Mean + row + side)
    d_scores = weights * tl.dot(d_out, tl.trans(values)) - tl.abs(signed) * mean[:, None]
    return weights.to(values.dtype), (d_scores * scale).to(values.dtype)


@triton.jit(do_not_specialize=_SIZES)
def backward_queries(
    K_, V, KMemory, VMemory, R, FirstKey, Out, DOut, Kept, TileMax, LogSum, Mean,
    DQ, DBands,
    k_lane, k_head, k_row: tl.constexpr, v_lane, v_head, v_row: tl.constexpr,
    km_lane, km_head, km_row: tl.constexpr, vm_lane, vm_head, vm_row: tl.constexpr,
    r_head, r_row: tl.constexpr,
    T, K, P, PAD, SEGMENT, T_PADDED, K_PADDED, scale, dropout_scale,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The gradient of q, and that of the scores by distance."""
    tile, pair, lane, head = _place(H, T_PADDED // N)
    K_ += lane * k_lane + head * k_head
    V += lane * v_lane + head * v_head
    KMemory += lane * km_lane + head * km_head
    VMemory += lane * vm_lane + head * vm_head
    R += head * r_head
    side = tl.arange(0, N)
    query = tile * N
    queries = query + side
    own_key = K - T + query
    own = (lane * T * H + head) * D
    first = _first_keys(FirstKey + lane * T, queries, T, PAD, K_PADDED)
    start = tl.min(first) // N * N
    stop = tl.minimum(own_key + N, K)

    d_out = _load(DOut + own, query, H * D, T, D, WIDTH, N)
    out = _load(Out + own, query, H * D, T, D, WIDTH, N)
    tl.store(Mean + pair * T_PADDED + queries, tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1))
    tl.debug_barrier()  # other threads read it back

    d_q = tl.zeros([N, WIDTH], tl.float32)
    earlier = tl.zeros([N, N], d_out.dtype)

    for key in tl.range(start, stop, N, disable_licm=True):
        values = _load_keys(VMemory, vm_row, V, v_row, key, PAD, SEGMENT, K, D, WIDTH, N)
        _, d_scores = _score_gradients(
            Kept, TileMax, LogSum, Mean, pair, query, key, first, d_out, values,
            T_PADDED, K_PADDED, scale, dropout_scale, N,
        )  # fmt: skip
        keys = _load_keys(KMemory, km_row, K_, k_row, key, PAD, SEGMENT, K, D, WIDTH, N)
        d_q = tl.dot(d_scores, keys, d_q)
        in_far_band, swap = _distance_map(key, N)
        by_distance = tl.gather(d_scores, swap, axis=1)
        d_band = tl.where(in_far_band, by_distance, earlier)
        earlier = by_distance
        d_q = tl.dot(d_band, _band(R, own_key - key, r_row, P, D, WIDTH, N), d_q)
        tl.store(_band_tile(DBands, pair, query, key, T_PADDED, K_PADDED, N), d_band)

    # The last tile's near band.
    d_last = tl.where(side[None, :] <= side[:, None], tl.zeros_like(earlier), earlier)
    end = tl.cdiv(stop, N) * N
    d_q = tl.dot(d_last, _band(R, own_key - end, r_row, P, D, WIDTH, N), d_q)
    tl.store(_band_tile(DBands, pair, query, end, T_PADDED, K_PADDED, N), d_last)
    _store(d_q, DQ + own, query, H * D, T, D, WIDTH, N)


@triton.jit(do_not_specialize=_SIZES)
def backward_keys(
    QContent, K_, V, KMemory, VMemory, FirstKey, DOut, Kept, TileMax, LogSum, Mean,
    DK, DV, DKMemory, DVMemory, DUSums,
    k_lane, k_head, k_row: tl.constexpr, v_lane, v_head, v_row: tl.constexpr,
    km_lane, km_head, km_row: tl.constexpr, vm_lane, vm_head, vm_row: tl.constexpr,
    T, K, PAD, SEGMENT, T_PADDED, K_PADDED, scale, dropout_scale,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The gradients of k, v and u. It runs after `backward_queries`, whose `Mean` it reads."""
    tile, pair, lane, head = _place(H, K_PADDED // N)
    K_ += lane * k_lane + head * k_head
    V += lane * v_lane + head * v_head
    KMemory += lane * km_lane + head * km_head
    VMemory += lane * vm_lane + head * vm_head
    key = tile * N
    own = (lane * T * H + head) * D
    values = _load_keys(VMemory, vm_row, V, v_row, key, PAD, SEGMENT, K, D, WIDTH, N)
    d_k = tl.zeros([N, WIDTH], tl.float32)
    d_v = tl.zeros([N, WIDTH], tl.float32)
    d_by_key = tl.zeros([N], tl.float32)

    for query in tl.range(tl.maximum(key - (K - T), 0) // N * N, T, N, disable_licm=True):
        first = _first_keys(FirstKey + lane * T, query + tl.arange(0, N), T, PAD, K_PADDED)
        d_out = _load(DOut + own, query, H * D, T, D, WIDTH, N)
        weights, d_scores = _score_gradients(
            Kept, TileMax, LogSum, Mean, pair, query, key, first, d_out, values,
            T_PADDED, K_PADDED, scale, dropout_scale, N,
        )  # fmt: skip
        d_by_key += tl.sum(d_scores.to(tl.float32), 0)
        d_v = tl.dot(tl.trans(weights), d_out, d_v)
        q_content = _load(QContent + own, query, H * D, T, D, WIDTH, N)
        d_k = tl.dot(tl.trans(d_scores), q_content, d_k)

    in_memory, row, count = _locate(key, PAD, SEGMENT, K)
    own_keys = (lane * count * H + head) * D
    _store(d_k, tl.where(in_memory, DKMemory, DK) + own_keys, row, H * D, count, D, WIDTH, N)
    _store(d_v, tl.where(in_memory, DVMemory, DV) + own_keys, row, H * D, count, D, WIDTH, N)

    keys = _load_keys(KMemory, km_row, K_, k_row, key, PAD, SEGMENT, K, D, WIDTH, N)
    sums = DUSums + (pair * (K_PADDED // N) + tile) * WIDTH + tl.arange(0, WIDTH)
    tl.store(sums, tl.sum(d_by_key[:, None] * keys.to(tl.float32), 0))


@triton.jit(do_not_specialize=_SIZES)
def backward_positions(
    QPosition, R, FirstKey, DBands, DR, DVBiasSums, r_head, r_row: tl.constexpr,
    B, T, K, P, PAD, T_PADDED, K_PADDED, BANDS, GROUPS,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The gradients of r and v_bias in one band, summed over every GROUPS-th lane.

    It runs after `backward_queries`, whose `DBands` it reads.
    """
    band, pair, group, head = _place(H, BANDS)
    # Bands start at distances equal to K - T modulo N, and the first holds distance 0.
    distance = (K - T + N - 1) % N - (N - 1) + band * N
    first_query = tl.maximum(distance - (K - T), 0)
    tiles = tl.maximum(T_PADDED - first_query, 0) // N
    d_r = tl.zeros([N, WIDTH], tl.float32)
    d_by_distance = tl.zeros([N], tl.float32)

    # One loop over lanes and tiles, since Triton overlaps loads only within the innermost.
    for i in tl.range(tl.cdiv(B - group.to(tl.int32), GROUPS) * tiles, disable_licm=True):
        lane = group + i // tiles * GROUPS
        query = first_query + i % tiles * N
        key = K - T + query - distance
        first = _first_keys(FirstKey + lane * T, query + tl.arange(0, N), T, PAD, K_PADDED)
        pointers = _band_tile(DBands, lane * H + head, query, key, T_PADDED, K_PADDED, N)
        d_band = tl.load(pointers, mask=(first < key + N)[:, None], other=0.0)
        d_by_distance += tl.sum(d_band.to(tl.float32), 0)
        q_position = _load(QPosition + (lane * T * H + head) * D, query, H * D, T, D, WIDTH, N)
        d_r = tl.dot(tl.trans(d_band), q_position, d_r)

    last_row = DR + ((group * P + P - 1) * H + head) * D
    _store(d_r, last_row, distance, -H * D, P, D, WIDTH, N)
    r = _band(R + head * r_head, distance, r_row, P, D, WIDTH, N)
    sums = DVBiasSums + (pair * BANDS + band) * WIDTH + tl.arange(0, WIDTH)
    tl.store(sums, tl.sum(d_by_distance[:, None] * r.to(tl.float32), 0))

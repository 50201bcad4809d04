# mypy: ignore-errors
# Triton reads a kernel's annotations as types of its own, so only constants carry one.
"""The kernels. Each program walks one row or one column of square tiles, N queries by N keys.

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
there are no atomics and the result is deterministic.

Offsets are 64-bit throughout. Scores are in units of log 2.
"""

import triton
import triton.language as tl


@triton.jit
def _rows(base, rows, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to some rows of a head, and which of them exist. WIDTH is D rounded up."""
    columns = tl.arange(0, WIDTH)
    pointers = base + rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
    exists = ((rows >= 0) & (rows < count))[:, None]
    if D != WIDTH:
        exists = exists & (columns < D)[None, :]
    return pointers, exists


@triton.jit
def _load(base, rows, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr):
    pointers, exists = _rows(base, rows, row_stride, count, D, WIDTH)
    return tl.load(pointers, mask=exists, other=0.0)


@triton.jit
def _store(values, base, rows, row_stride, count, D: tl.constexpr, WIDTH: tl.constexpr):
    pointers, exists = _rows(base, rows, row_stride, count, D, WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=exists)


@triton.jit
def _biased(q, Bias, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    bias = tl.load(Bias + columns, mask=columns < D, other=0.0)
    return (q.to(tl.float32) + bias.to(tl.float32)[None, :]).to(q.dtype)


@triton.jit
def _band(R, distance, r_row, P, D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr):
    """`r` for N distances from this one up; zeros for those that it lacks."""
    return _load(R, P - 1 - distance - tl.arange(0, N), r_row, P, D, WIDTH)


@triton.jit
def _swap_keys_and_distances(tile, N: tl.constexpr):
    side = tl.arange(0, N)
    return tl.gather(tile, (side[:, None] - side[None, :]) & (N - 1), axis=1)


@triton.jit
def _random_16_bits(seed, rows, first_key, K_PADDED, N: tl.constexpr):
    """[N, N]. One Philox call serves eight scores."""
    counters = (rows[:, None] * K_PADDED + first_key) // 8 + tl.arange(0, N // 8)[None, :]
    a, b, c, d = tl.randint4x(seed, counters)
    words = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)).to(tl.uint32)
    return tl.interleave(words & 0xFFFF, words >> 16).to(tl.int32)


@triton.jit
def _place(heads, TILES):
    """This program's tile, lane and head. A grid's first axis alone is long enough for all."""
    program = tl.program_id(0)
    pair = (program // TILES).to(tl.int64)
    return program % TILES, pair, pair // heads, pair % heads


@triton.jit
def forward(
    Q, K_, V, R, U, VBias, FirstKey, Seed, Out, Kept, TileMax, LogSum,
    q_lane, q_head, q_row, k_lane, k_head, k_row, v_lane, v_head, v_row, r_head, r_row,
    H, T, K, P, T_PADDED, K_PADDED, score_scale, drop_below, dropout_scale,
    D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
    DROPOUT: tl.constexpr, KEEP: tl.constexpr,
):  # fmt: skip
    tile, pair, lane, head = _place(H, T_PADDED // N)
    K_ += lane * k_lane + head * k_head
    V += lane * v_lane + head * v_head
    R += head * r_head
    side = tl.arange(0, N)
    queries = tile * N + side
    own_key, kept_rows = K - T + queries, pair * T_PADDED + queries
    first = tl.load(FirstKey + lane * T + queries, mask=queries < T, other=K)
    start, stop = tl.min(first) // N * N, tl.minimum(K - T + tile * N + N, K)

    q = _load(Q + lane * q_lane + head * q_head, queries, q_row, T, D, WIDTH)
    q_content, q_position = (
        _biased(q, U + head * D, D, WIDTH),
        _biased(q, VBias + head * D, D, WIDTH),
    )
    band = _band(R, K - T + tile * N - start, r_row, P, D, WIDTH, N)
    far = tl.dot(q_position, tl.trans(band))
    seed = tl.load(Seed) if DROPOUT else 0
    # Finite, because a row may see nothing in its first tiles.
    largest = tl.full([N], -1e30, tl.float32)
    total, out = tl.zeros([N], tl.float32), tl.zeros([N, WIDTH], tl.float32)

    for key in range(start, stop, N):
        keys = key + side
        band = _band(R, K - T + tile * N - key - N, r_row, P, D, WIDTH, N)
        near = tl.dot(q_position, tl.trans(band))
        position = _swap_keys_and_distances(tl.where(side[None, :] <= side[:, None], far, near), N)
        far = near
        content = tl.dot(q_content, tl.trans(_load(K_, keys, k_row, K, D, WIDTH)))
        visible = (keys[None, :] >= first[:, None]) & (keys[None, :] <= own_key[:, None])
        scores = tl.where(visible, (content + position) * score_scale, float("-inf"))

        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        rescale, weights = tl.exp2(before - largest), tl.exp2(scores - largest[:, None])
        total = total * rescale + tl.sum(weights, 1)
        if DROPOUT:
            dropped = _random_16_bits(seed, kept_rows, key, K_PADDED, N) < drop_below
            weights = tl.where(dropped, -weights, weights)
        if KEEP:
            tl.store(Kept + kept_rows[:, None] * K_PADDED + keys[None, :], weights.to(q.dtype))
            tl.store(TileMax + (pair * (K_PADDED // N) + key // N) * T_PADDED + queries, largest)
        if DROPOUT:
            weights = tl.maximum(weights, 0.0, propagate_nan=tl.PropagateNan.ALL)
        values = _load(V, keys, v_row, K, D, WIDTH)
        out = tl.dot(weights.to(q.dtype), values, out * rescale[:, None])

    total = tl.where(queries < T, total, 1.0)
    out *= (dropout_scale / total)[:, None]
    _store(out, Out + (lane * T * H + head) * D, queries, H * D, T, D, WIDTH)
    if KEEP:
        tl.store(LogSum + kept_rows, largest + tl.log2(total))


@triton.jit
def _score_gradients(
    Kept, TileMax, LogSum, Mean, pair, queries, key, first, d_out, values,
    T_PADDED, K_PADDED, scale, dropout_scale, N: tl.constexpr,
):  # fmt: skip
    """A tile's weights after dropout, and the gradient of its unscaled scores."""
    rows = pair * T_PADDED + queries
    written = first < key + N  # the forward pass skipped tiles that no query sees
    pointers = Kept + rows[:, None] * K_PADDED + (key + tl.arange(0, N))[None, :]
    signed = tl.load(pointers, mask=written[:, None], other=0.0).to(tl.float32)
    maxima = TileMax + (pair * (K_PADDED // N) + key // N) * T_PADDED + queries
    largest = tl.load(maxima, mask=written, other=float("-inf"))
    signed *= tl.exp2(largest - tl.load(LogSum + rows))[:, None]
    weights = tl.maximum(signed, 0.0) * dropout_scale
    mean = tl.load(Mean + rows)
    d_scores = weights * tl.dot(d_out, tl.trans(values)) - tl.abs(signed) * mean[:, None]
    return weights.to(values.dtype), (d_scores * scale).to(values.dtype)


@triton.jit
def backward_queries(
    K_, V, R, FirstKey, Out, DOut, Kept, TileMax, LogSum, Mean, DQ, DBiases, DByDistance,
    k_lane, k_head, k_row, v_lane, v_head, v_row, r_head, r_row,
    B, H, T, K, P, T_PADDED, K_PADDED, DISTANCES, scale, dropout_scale,
    D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The gradients of q, u and v_bias; and of the scores by distance, from which r's follows."""
    tile, pair, lane, head = _place(H, T_PADDED // N)
    K_ += lane * k_lane + head * k_head
    V += lane * v_lane + head * v_head
    R += head * r_head
    side = tl.arange(0, N)
    queries, own = tile * N + side, (lane * T * H + head) * D
    first = tl.load(FirstKey + lane * T + queries, mask=queries < T, other=K_PADDED + N)
    start, stop = tl.min(first) // N * N, tl.minimum(K - T + tile * N + N, K)

    d_out = _load(DOut + own, queries, H * D, T, D, WIDTH)
    out = _load(Out + own, queries, H * D, T, D, WIDTH)
    tl.store(Mean + pair * T_PADDED + queries, tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1))
    tl.debug_barrier()  # other threads read it back

    # Bands start at distances equal to K - T modulo N. This shift aligns them, and fits the last.
    shift = 2 * N - (K - T) % N
    DByDistance += ((head * B + lane) * T + queries)[:, None] * DISTANCES + side[None, :]
    in_far_band, real = side[None, :] <= side[:, None], (queries < T)[:, None]
    d_content, d_position = tl.zeros([N, WIDTH], tl.float32), tl.zeros([N, WIDTH], tl.float32)
    earlier = tl.zeros([N, N], d_out.dtype)

    for key in range(start, stop, N):
        _, d_scores = _score_gradients(
            Kept, TileMax, LogSum, Mean, pair, queries, key, first, d_out,
            _load(V, key + side, v_row, K, D, WIDTH), T_PADDED, K_PADDED, scale, dropout_scale, N,
        )  # fmt: skip
        d_content = tl.dot(d_scores, _load(K_, key + side, k_row, K, D, WIDTH), d_content)
        by_distance = _swap_keys_and_distances(d_scores, N)
        d_band, earlier = tl.where(in_far_band, by_distance, earlier), by_distance
        distance = K - T + tile * N - key
        d_position = tl.dot(d_band, _band(R, distance, r_row, P, D, WIDTH, N), d_position)
        tl.store(DByDistance + tl.multiple_of(distance + shift, N), d_band, mask=real)

    d_last = tl.where(in_far_band, tl.zeros_like(earlier), earlier)  # the last tile's near band
    nearest = K - T + tile * N - tl.cdiv(stop, N) * N
    d_position = tl.dot(d_last, _band(R, nearest, r_row, P, D, WIDTH, N), d_position)
    tl.store(DByDistance + tl.multiple_of(nearest + shift, N), d_last, mask=real)

    _store(d_content + d_position, DQ + own, queries, H * D, T, D, WIDTH)
    sums = DBiases + (pair * (T_PADDED // N) + tile) * 2 * WIDTH + tl.arange(0, WIDTH)
    tl.store(sums, tl.sum(d_content, 0))
    tl.store(sums + WIDTH, tl.sum(d_position, 0))


@triton.jit
def backward_keys(
    QContent, V, FirstKey, DOut, Kept, TileMax, LogSum, Mean, DK, DV,
    v_lane, v_head, v_row, H, T, K, T_PADDED, K_PADDED, scale, dropout_scale,
    D: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The gradients of k and v. It runs after `backward_queries`, whose `Mean` it reads."""
    tile, pair, lane, head = _place(H, K_PADDED // N)
    side, key, own = tl.arange(0, N), tile * N, (lane * T * H + head) * D
    values = _load(V + lane * v_lane + head * v_head, key + side, v_row, K, D, WIDTH)
    d_k, d_v = tl.zeros([N, WIDTH], tl.float32), tl.zeros([N, WIDTH], tl.float32)

    for query in range(tl.maximum(key - (K - T), 0) // N * N, T, N):
        queries = query + side
        first = tl.load(FirstKey + lane * T + queries, mask=queries < T, other=K_PADDED + N)
        d_out = _load(DOut + own, queries, H * D, T, D, WIDTH)
        weights, d_scores = _score_gradients(
            Kept, TileMax, LogSum, Mean, pair, queries, key, first, d_out, values,
            T_PADDED, K_PADDED, scale, dropout_scale, N,
        )  # fmt: skip
        d_v = tl.dot(tl.trans(weights), d_out, d_v)
        d_k = tl.dot(tl.trans(d_scores), _load(QContent + own, queries, H * D, T, D, WIDTH), d_k)

    own_keys = (lane * K * H + head) * D
    _store(d_k, DK + own_keys, key + side, H * D, K, D, WIDTH)
    _store(d_v, DV + own_keys, key + side, H * D, K, D, WIDTH)

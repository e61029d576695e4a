"""Calls of the layers and functions of Paddle 2 and 3, which `export_api.py` saves as models.

`P` is `paddle`, `F` is `paddle.nn.functional` and `A` is `paddle.linalg`. Each call reads some of
`INPUTS`, whose lengths `N`, `H` and `W` are free where Paddle allows that.
"""

import numpy as np

#: In the first run and in the second.
LENGTHS = {"N": (3, 5), "H": (6, 10), "W": (8, 6)}


def _real(*shape):
    return shape, "float32", lambda random, shape: random.standard_normal(shape)


def _between(low, high, *shape, dtype="float32"):
    return shape, dtype, lambda random, shape: random.uniform(low, high, shape)


def _whole(low, high, *shape, dtype="int64"):
    return shape, dtype, lambda random, shape: random.randint(low, high, shape)


def _odd(random, shape):
    return random.choice([0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan], shape)


def _definite(random, shape):
    root = random.standard_normal(shape)
    return root @ root.swapaxes(-1, -2) + np.eye(shape[-1])


INPUTS = {
    **dict.fromkeys(("x", "y"), _real("N", 4, "H", "W")),  # images
    **dict.fromkeys(("a", "b", "c"), _real("N", 4)),  # rows
    **dict.fromkeys(("u", "w"), _real("N")),
    "s": _real("N", 4, "W"),  # signals
    "t": _real("N", "H", 4),  # tokens
    "v": _real("N", 4, 4, "H", "W"),  # volumes
    "m": _real("N", 4, 4),
    "sq": _real(4, 4),
    "pd": (("N", 4, 4), "float32", _definite),
    "p": _between(0.05, 0.95, "N", 4),
    "q": _between(0.05, 0.95, "N", 4),
    "grid": _between(-1.3, 1.3, "N", 3, 2, 5, 3),
    "label": _whole(0, 4, "N"),
    "ids": _whole(0, 4, "N", 4),
    "ints": _whole(-99, 99, "N", 4, dtype="int32"),
    "lens": _whole(1, 6, "N"),
    "ties": _whole(-2, 3, "N", 4, "W", dtype="float32"),
    **dict.fromkeys(("odd", "odder"), (("N", 40), "float32", _odd)),
}

_LAYERS = """
nn.CELU(0.7)(a) | nn.ELU()(a) | nn.GELU()(a) | nn.GLU()(a) | nn.Hardshrink()(a)
nn.Hardsigmoid()(a) | nn.Hardswish()(a) | nn.Hardtanh()(a) | nn.LeakyReLU()(a) | nn.LogSigmoid()(a)
nn.LogSoftmax()(a) | nn.Maxout(2)(x) | nn.Mish()(a) | nn.PReLU(4)(x) | nn.RReLU()(a) | nn.ReLU()(a)
nn.ReLU6()(a * 9) | nn.SELU()(a) | nn.Sigmoid()(a) | nn.Silu()(a) | nn.Softmax()(a)
nn.Softmax2D()(x) | nn.Softplus()(a) | nn.Softshrink()(a) | nn.Softsign()(a) | nn.Swish()(a)
nn.Tanh()(a) | nn.Tanhshrink()(a) | nn.ThresholdedReLU()(a) | nn.Identity()(a) + 1
nn.AdaptiveAvgPool1D(3)(s) | nn.AdaptiveAvgPool2D([3, 5])(x) | nn.AdaptiveAvgPool3D(3)(v)
nn.AdaptiveMaxPool1D(3, True)(s) | nn.AdaptiveMaxPool2D(4, True)(x) | nn.AdaptiveMaxPool3D(3)(v)
nn.AvgPool1D(3, 2, 1)(s) | nn.AvgPool2D(3, 2, 1, divisor_override=2)(x) | nn.AvgPool3D(2)(v)
nn.MaxPool1D(3, 2, 1, True)(s) | nn.MaxPool2D(3, 2, return_mask=True, ceil_mode=True)(x)
nn.MaxPool3D(2)(v) | nn.LPPool1D(2, 3, 2)(s) | nn.LPPool2D(4.0, 3, 2, 1, True)(x)
nn.LPPool2D(float('inf'), 2)(x) | nn.LPPool2D(1, 2, data_format='NHWC')(x)
nn.FractionalMaxPool2D(3, random_u=0.3)(x) | nn.FractionalMaxPool3D(3, 2, random_u=0.6)(v)
nn.MaxUnPool1D(2)(*nn.MaxPool1D(2, return_mask=True)(s))
nn.MaxUnPool2D(2)(*nn.MaxPool2D(2, return_mask=True)(x))
nn.MaxUnPool2D(3, 2, 1, output_size=[6, 8])(*F.max_pool2d(x, 3, 2, 1, True))
nn.MaxUnPool3D(2)(*nn.MaxPool3D(2, return_mask=True)(v)) | nn.Conv1D(4, 6, 3, 2, 1, groups=2)(s)
nn.Conv1DTranspose(4, 3, 3, 2, 1, 1)(s)
nn.Conv1D(4, 4, 3, padding=1, padding_mode='circular', data_format='NLC')(t)
nn.Conv2D(4, 3, 3, padding=2, dilation=2, padding_mode='reflect')(x)
nn.Conv2D(4, 8, 3, groups=4)(x) | nn.Conv2DTranspose(4, 3, 3, 2)(x)
nn.Conv3D(4, 2, 3, padding='SAME')(v) | nn.Conv3D(4, 4, 3, groups=4)(v)
nn.Conv3DTranspose(4, 2, 2, 2)(v) | nn.BatchNorm(4, 'relu', is_test=True)(x) | nn.BatchNorm1D(4)(s)
nn.BatchNorm2D(4)(x) | nn.BatchNorm3D(4)(v) | nn.SyncBatchNorm(4)(x) | nn.GroupNorm(2, 4)(s)
nn.InstanceNorm1D(4)(s) | nn.InstanceNorm2D(4)(x) | nn.InstanceNorm3D(4)(v) | nn.LayerNorm(4)(t)
nn.LocalResponseNorm(3)(x) | nn.SpectralNorm([4, 4], power_iters=0)(sq) | nn.AlphaDropout()(a) + 1
nn.Dropout()(a) + 1 | nn.Dropout2D()(x) + 1 | nn.Dropout3D()(v) + 1
nn.FeatureAlphaDropout()(x) + 1 | nn.Bilinear(4, 4, 3)(a, b) | nn.Linear(4, 3)(t)
nn.ChannelShuffle(2)(x) | nn.PixelShuffle(2)(x) | nn.PixelUnshuffle(2)(x) | nn.Flatten()(x)
nn.Unflatten(1, [2, 2])(x) | nn.CosineSimilarity()(x, y) | nn.PairwiseDistance(3.0)(a, b)
nn.Embedding(4, 3, 1)(ids) | nn.Unfold(3, paddings=1)(x)
nn.Fold([6, 8], 2, strides=2)(F.unfold(x, 2, 2))
nn.Fold([6, 8], [3, 2], [1, 2], [1, 2], [2, 1])(F.unfold(x, [3, 2], [2, 1], [1, 2], [1, 2]))
nn.Pad1D([1, 2], 'reflect')(s) | nn.Pad2D(1, 'replicate')(x) | nn.Pad3D(1, value=2.0)(v)
nn.ZeroPad1D(1)(s) | nn.ZeroPad2D([1, 0, 2, 1])(x) | nn.ZeroPad3D(1)(v) | nn.CircularPad1D(1)(s)
nn.CircularPad2D(1)(x) | nn.CircularPad3D(1)(v) | nn.ConstantPad1D(1, 2.0)(s)
nn.ConstantPad2D(1, 2.0)(x) | nn.ConstantPad3D(1, 2.0)(v) | nn.ReflectionPad1D(1)(s)
nn.ReflectionPad2D(1)(x) | nn.ReflectionPad3D(1)(v) | nn.ReplicationPad1D(1)(s)
nn.ReplicationPad2D(1)(x) | nn.ReplicationPad3D(1)(v) | nn.Upsample([3, 5], mode='area')(x)
nn.UpsamplingBilinear2D(scale_factor=2)(x) | nn.UpsamplingNearest2D([7, 9])(x)
nn.Sequential(nn.Linear(4, 3), nn.ReLU())(a) | nn.LayerList([nn.Tanh()])[0](a)
nn.LayerDict({'k': nn.Tanh()})['k'](a) | nn.SimpleRNN(4, 3)(t) | nn.GRU(4, 3, 2)(t)
nn.LSTM(4, 3, direction='bidirect')(t, None, lens) | nn.LSTM(4, 3, proj_size=2)(t)
nn.SimpleRNNCell(4, 3)(a) | nn.GRUCell(4, 3)(a) | nn.LSTMCell(4, 3)(a) | nn.RNN(nn.GRUCell(4, 3))(t)
nn.RNN(nn.LSTMCell(4, 3), True)(t, None, lens)
nn.BiRNN(nn.SimpleRNNCell(4, 3), nn.SimpleRNNCell(4, 3))(t) | nn.MultiHeadAttention(4, 2)(t)
nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 1)(t)
nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 1)(t, m)
nn.Transformer(4, 2, 1, 1, 8)(t, m) | nn.BCELoss()(p, q) | nn.BCEWithLogitsLoss()(a, q)
nn.CosineEmbeddingLoss()(a, b, label % 2 * 2 - 1) | nn.CrossEntropyLoss()(a, label)
nn.CrossEntropyLoss(sq[0].abs(), 1)(a, label) | nn.CrossEntropyLoss(label_smoothing=0.1)(a, label)
nn.GaussianNLLLoss()(a, b, p)
nn.CTCLoss()(t.transpose([1, 0, 2]), (ids % 3 + 1).astype('int32'), lens * 0 + 6, lens % 3 + 1)
nn.RNNTLoss()(x[:, :, :5, :6], (ids + 1).astype('int32'), *[(lens * 0 + 4).astype('int32')] * 2)
nn.HingeEmbeddingLoss()(a, b.sign()) | nn.HSigmoidLoss(4, 4)(a, label.unsqueeze(1))
nn.KLDivLoss()(a, p) | nn.KLDivLoss('batchmean')(a, p) | nn.KLDivLoss('none', True)(a, b)
nn.L1Loss()(a, b) | nn.MSELoss()(a, b) | nn.MarginRankingLoss()(a, b, c.sign())
nn.MultiLabelSoftMarginLoss()(a, p.round()) | nn.MultiMarginLoss()(a, label)
nn.NLLLoss()(a, label) | nn.MultiLabelMarginLoss()(a, ids - 1) | nn.PoissonNLLLoss()(a, p)
nn.SmoothL1Loss()(a, b) | nn.SoftMarginLoss()(a, b.sign()) | nn.TripletMarginLoss()(a, b, c)
nn.TripletMarginWithDistanceLoss()(a, b, c)
nn.AdaptiveLogSoftmaxWithLoss(4, 4, [3], div_value=2.0).log_prob(a)
P.text.ViterbiDecoder(sq)(t, lens) | P.text.ViterbiDecoder(sq, False)(t, lens - 1)
"""

_FUNCTIONAL = """
F.affine_grid(m[:, :3], [3, 1, 2, 3, 4]) | F.affine_grid(m[:, :3], [3, 1, 2, 3, 4], False)
F.grid_sample(v, grid) | F.grid_sample(v, grid, 'nearest', 'border', False)
F.grid_sample(v, grid, 'bilinear', 'reflection', False)
F.grid_sample(v, grid, 'bilinear', 'border') | F.interpolate(v, scale_factor=2, data_format='NCDHW')
F.interpolate(v, [3, 7, 5], data_format='NCDHW')
F.interpolate(x, scale_factor=P.full([2], 2.0), mode='bilinear') | F.normalize(x, 1, -1)
F.adaptive_avg_pool2d(x, [None, 1]) | F.one_hot(ids, 5) | F.sequence_mask(lens, 7)
F.dice_loss(p, label.unsqueeze(1)) | F.npair_loss(a, b, label) | F.sigmoid_focal_loss(a, p.round())
F.square_error_cost(a, b) | F.softmax_with_cross_entropy(a, label.unsqueeze(1))
F.softmax(a, dtype='float64') | F.scaled_dot_product_attention(x, y, y, training=False)
F.linear(t, sq, sq[0]) | P.incubate.nn.functional.swiglu(a, b) | P.incubate.nn.functional.swiglu(a)
P.signal.frame(s, 4, 2) | P.signal.frame(t[0], 3, 1, 0) | P.signal.overlap_add(s, 3)
P.signal.overlap_add(t, 2, 0) | P.signal.stft(s[0], 4, 2).abs() | P.fft.rfft(s).abs()
P.fft.irfft2(P.fft.rfft2(x, norm='ortho') * P.as_complex(x[0, 0, 0, :2]), norm='ortho')
P.as_real(P.fft.fftshift(P.fft.fft2(x), [2, 3])) | P.fft.ifft(s, 5, 1, 'forward').imag()
P.fft.hfft(s, 7) | P.fft.ihfft(s).conj().real() | P.signal.istft(P.signal.stft(s[0], 4, 1), 4, 1)
P.angle(P.complex(a, b)) | P.as_real(P.complex(a, b) / P.complex(p, c) + a)
P.as_real(P.complex(a, b).sum(0) @ P.complex(sq, -sq))
P.signal.stft(s[0], 4, 2, normalized=True, onesided=False).abs()
P.fft.fft(a) | P.geometric.segment_sum(a, label.sort()) | P.geometric.segment_mean(a, label.sort())
P.geometric.segment_max(a, label.sort()) | P.geometric.segment_min(a, label.sort())
P.geometric.send_u_recv(a, label % 3, lens % 3)
P.geometric.send_u_recv(a, label % 3, lens, 'max', 7)
P.geometric.send_ue_recv(a, b, label % 3, lens % 3, 'mul', 'mean')
P.geometric.send_uv(a, b, label % 3, lens % 3, 'sub') | P.static.Print(a, 1) + 1
[P.static.nn.control_flow.Assert(p.min() > 0, [p]), p * 2][1]
"""

_MATHEMATICS = """
P.acosh(1 / p) | P.asinh(a * 1e-4) | P.asinh(odd * 1e30) | P.atanh(p - q) | P.atan2(a, b)
P.atan2(odd, odder) | P.angle(a) | P.deg2rad(a) | P.rad2deg(a) | P.frac(a * 3) | P.neg(a) | P.sgn(a)
P.digamma(a * 5) | P.lgamma(a * 5) | P.gammaln(p) | P.erfinv(p - q) | P.erfinv(ties / 2) | P.i0(a)
P.sinc(a) | P.fmax(odd, odder) | P.fmin(odd, odder) | P.heaviside(ties, s) | P.hypot(a, b)
P.logaddexp(a, b) | P.copysign(odd, ties[0, 0, 0]) | P.copysign(s, ties) | P.ldexp(a, ids)
P.nan_to_num(odd) | P.isclose(a, a + b * 1e-5) | P.isclose(odd, odder, equal_nan=True)
P.equal_all(ids, ids), P.equal_all(a, b) | P.isposinf(odd) | P.signbit(a) | P.isin(ids, label[:1])
P.round(a * 9, 1) | P.pow(ints, 2) | P.pow(p, a) | P.bitwise_and(ints, ints.flip(1))
P.bitwise_or(ints, ints[0]) | P.bitwise_xor(ints, ints[0]) | P.bitwise_not(ints)
P.bitwise_left_shift(ints, ids.astype('int32')) | P.bitwise_right_shift(ints, ids.astype('int32'))
P.logical_and(ids, ids - 1) | P.logical_not(ties) | P.floor_divide(a, p) | P.remainder(a, b)
P.divide(a, p, rounding_mode='trunc') | ints / 7 | ints * 0.5 | P.clip(a, b.min(), p.max())
P.clip(ints, -5, 7) | P.abs(ints) | P.sign(ints) | P.scale(a, u[:1], 2.0) | P.exp(ids) | P.sqrt(ids)
P.floor(ints) | P.sum(ints, 1) | P.mean(ints, 1) | P.max(ints)
P.any(ties, 1) & P.all(ties > -2, 1)
P.cumprod(s, 2) | P.cumprod(ints, 1) | P.cumprod(a, 0) | P.cummax(ties, 2)
P.cummin(ties, 1, 'int32') | P.cummax(odd, 1) | P.cummin(a) | P.logcumsumexp(s * 50, -1)
P.logcumsumexp(a) | P.cumsum(ints, 1) | P.cumsum(a, dtype='float64') | P.diff(s, 2)
P.trapezoid(sq) | P.cumulative_trapezoid(sq) | P.prod(s, [1, 2]) | P.std(x, [2, 3])
P.var(x, 1, False, True) | P.var(a) | P.median(s, 2) | P.median(a) | P.nanmedian(odd, 1)
P.median(s, 1, mode='min') | P.quantile(s, 0.3, 2) | P.nansum(odd.clip(-3, 3), 1) | P.nanmean(a, 0)
P.count_nonzero(ties, 2) | P.kthvalue(s, 2, 1) | P.kthvalue(s, 3, keepdim=True) | P.mode(ties)
P.mode(ties, 1, True) | P.sort(s, 1, True) | P.topk(s, P.shape(s)[2:] - 2)
P.argmin(s, 1, True, 'int32') | P.reduce_as(x, x[0, :, :1]) | P.renorm(s, 2.0, 1, 4.5)
P.searchsorted(s.sort(), ties) | P.searchsorted(ties.sort(), ties, True, True)
P.bucketize(odd.abs(), u.sort()) | P.bincount(ids.flatten()) | P.bincount(label, u, 7)
P.histogram(x, 5) | P.histogram(ties, 4, -1, 2) | P.unique(ties, True, True, True)
P.unique(ids % 2, axis=0) | P.unique_consecutive(ids, True, True) | P.logspace(u[:1], 2, 5, 3.0)
P.tril_indices(4, 3, -1) + label[0] | P.triu_indices(3, 4, 1) + label[0]
P.arange(0, 1, 0.3) * u[0] | P.shape(P.empty_like(a)) | P.shape(P.empty(P.shape(x)))
P.rand(P.shape(a)) * 0 + a | P.randn([4]) * 0 + a | P.randint(1, 2, P.shape(a))
P.randperm(4).sort() + ids | P.normal(a, 0.0) | P.bernoulli(p.round())
P.multinomial(F.one_hot(label, 4)) | P.multinomial(F.one_hot(label, 4), 3, True)
F.gumbel_softmax(F.one_hot(label, 4) * 99, hard=True) | P.inverse(m) | P.inverse(sq) | A.det(m)
A.det(sq) + u | A.slogdet(m) | A.slogdet(sq) | A.solve(m, s) | A.solve(sq, sq[0]) | A.solve(m, a)
A.solve(sq, s) | A.cholesky(pd) | A.cholesky(pd, True) | A.cholesky_solve(s, A.cholesky(pd))
A.triangular_solve(pd, s) | A.triangular_solve(m, s, False, True, True) | A.matrix_power(m, 5)
A.matrix_power(pd, -2) | A.matrix_power(m, 0) | A.multi_dot([u, a, sq, sq[0]]) | A.norm(x)
A.norm(x, 1, [2, 3]) | A.norm(s, np.inf, 1) | A.cov(a) | A.corrcoef(a) | P.cdist(t, m) | A.svd(m)[1]
A.qr(m)[1].abs() | A.eigvalsh(pd) | A.pinv(m) | P.baddbmm(s, m, s, 0.5, 2.0) | P.inner(a, b)
P.outer(u, w) | P.tensordot(t, sq, 1) | P.mm(a, sq) | P.matmul(u, w) | P.matmul(ids, ids.t())
P.vander(u, 3) | P.diagflat(u) | P.diagonal(x, 1, 2, 3) | P.diagonal(x, -1, 3, 1) | P.diagonal(sq)
"""

_MOVEMENT = """
P.put_along_axis(s, s.argsort(1)[:, :2], ties[:, :2], 1) | P.put_along_axis(a, ids[:, :1], 9.0, 1)
P.put_along_axis(a, ids, b, 1) | P.put_along_axis(a, ids, b, 1, 'add')
P.put_along_axis(a, ids, b, 1, 'mul') | P.put_along_axis(a, ids, b, 1, 'amax')
P.put_along_axis(a, ids, b, 1, 'amin', False) | P.put_along_axis(a, ids, b, 1, 'mean')
P.put_along_axis(a, ids, b, 1, 'add', False)
P.put_along_axis(a, ids[:2, :3] % 3, b, 0, broadcast=False) | P.take_along_axis(a, ids[:1], 1)
P.index_add(s, ids[0], 1, ties) | P.index_fill(s, label, 1, 2.0) | P.take(a, ids * 2)
P.masked_scatter(a, b > 0, c) | P.select_scatter(s, s[:, 0] * 2, 1, 2)
P.scatter_nd(ids[:, :1], a, [4, 4]) | P.slice_scatter(s, ties[:, :2], [1], [0], [4], [2])
P.diagonal_scatter(m, a, 0, 1, 2) | P.diagonal_scatter(sq, sq[0, :3], -1) | P.moveaxis(x, 1, -1)
P.rot90(x, 1, [2, 3]) | P.t(a) | P.broadcast_to(u[:1], P.shape(a)) | P.hstack([a, b])
P.vsplit(sq, 2) | P.tensor_split(sq, 3, 1) | P.atleast_3d(a) | P.unstack(s, 1)
P.block_diag([sq, sq]) | P.cartesian_prod([u, w]) | P.numel(x) | P.clone(a)
P.assign(np.eye(4)) + sq.astype('float64') | P.where(a > 0, 1.0, b) | P.tile(a, [P.shape(a)[0], 2])
P.split(s, [1, P.shape(s)[2] - 1], 2) | x[..., None, -1] | x[:, [0, 2], 1:, [1, 3]] | x[:, label]
a[P.arange(P.shape(a)[0]), label] | x[label[0] % 2] | a[a > 0] | s[:, sq[0] > 0]
x[:, :, :: lens[0]] | P.static.setitem(a * 1, (slice(None), label), 2.0)
P.static.setitem(s * 1, (0, None, slice(1, 3)), ties[0, :2]) | P.static.setitem(a * 1, a > 0, 0.0)
P.concat([a, b], label[:1] * 0 + 1) | P.sum(x, P.full([1], 2, 'int64'))
P.as_real(P.complex(a, b) * P.complex(b, c)) | ties.astype('float16').astype('float32')
(a * 9).astype('int8') | (p * 255).astype('uint8')
P.vision.ops.nms(P.concat([p[:, :2], p[:, :2] + q[:, :2]], 1), 0.1, u)
"""

CALLS = [
    call.strip()
    for table in (_LAYERS, _FUNCTIONAL, _MATHEMATICS, _MOVEMENT)
    for line in table.strip().splitlines()
    for call in line.split(" | ")
]

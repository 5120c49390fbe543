"""Graphs with an operator, or a form of one, that TensorRT-RTX refuses.

test_lacking.py runs what they are rewritten to in onnxruntime, and tests/gpu/test_operators.py runs their engines.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.surgery.workshop import Prepared, model, noise, run


class Case(NamedTuple):
    """A graph, the rewrites that it needs, and inputs that try them hard."""

    source: onnx.ModelProto
    rewrites: str
    feeds: dict[str, Any]
    reference: Callable[..., Any] | None = None
    """Takes the feeds and returns the output, or a list. Left out, onnxruntime runs the source."""
    atol: float = 1e-5

    def ranges(self, prepared: Prepared) -> dict[str, list[int]]:
        """A profile around the sizes of the feeds."""
        found = {}
        for entry in prepared.facts["inputs"]:
            for dim, size in zip(entry["shape"], self.feeds[entry["name"]].shape, strict=True):
                if isinstance(dim, str):
                    found[dim] = [size, size, size + 3]
        return found

    def assert_right(self, outputs):
        if self.reference:
            expected = self.reference(**self.feeds)
            expected = expected if isinstance(expected, list) else [expected]
        else:
            expected = run(self.source.SerializeToString(), self.feeds)
        for got, wanted in zip(outputs, expected, strict=True):
            assert got.shape == wanted.shape
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=self.atol)
            else:
                np.testing.assert_array_equal(got, wanted)


CASES: dict[str, Case] = {}


# RoiAlign and DeformConv.

BOXES = np.float32(
    [
        [1.3, 2.1, 17.7, 12.2],
        [-9, -7, 8, 6],  # over the top left corner
        [15, 9, 40, 33],  # over the bottom right one
        [-1.9, -1.9, 21.9, 17.9],  # samples within a pixel of the edge
        [-90, -70, 130.3, 110.3],  # far larger than the map
        [50, 50, 60, 60],  # outside it
        [5, 5, 5, 5],
        [0, 0, 0, 0],
        [7.2, 7.1, 7.9, 7.6],
        [0, 0, 12.1, 8.1],  # bins of just over a pixel
    ]
)


def roi_align(attributes, opset, dtype="float"):
    return model(
        f"""({dtype}[n, 3, h, w] x, float[k, 4] boxes, int64[k] images) => ({dtype}[k, 3, 4, 6] y) {{
        rois = Cast<to={1 if dtype == "float" else 10}>(boxes)
        y = RoiAlign<output_height=4, output_width=6, spatial_scale=0.5{attributes}>(x, rois, images) }}""",
        opset,
    )


def _roi_case(attributes, opset, size=(8, 10)):
    feeds = {"x": noise(3, 3, *size), "boxes": BOXES, "images": np.arange(len(BOXES)) % 3}
    return Case(roi_align(attributes, opset), "roi_align", feeds)


CASES["roi_align"] = _roi_case(", sampling_ratio=2", 16)
CASES["roi_align_max_opset_10"] = _roi_case(', sampling_ratio=3, mode="max"', 10)
CASES["roi_align_adaptive"] = _roi_case("", 16)
CASES["roi_align_adaptive_tiny_map"] = _roi_case(', coordinate_transformation_mode="output_half_pixel"', 18, (1, 2))

_FAR_BOXES = {"x": noise(3, 3, 8, 700, dtype=np.float16), "boxes": BOXES + np.float32([1200.4, 0, 1200.4, 0])}
CASES["roi_align_fp16_keeps_boxes_in_fp32"] = Case(
    roi_align(", sampling_ratio=2", 16, "float16"),
    "roi_align",
    CASES["roi_align"].feeds | _FAR_BOXES,
    lambda x, **rest: run(roi_align(", sampling_ratio=2", 16).SerializeToString(), {"x": np.float32(x), **rest})[0],
    atol=3e-3,
)

_DEFORM = model(
    """(float[n, 4, h, w] x, float[n, 24, a, b] offsets, float[n, 12, a, b] mask) => (float[n, 6, a, b] y) {
    y = DeformConv<group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 2]>(
        x, weights, offsets, bias, mask) }""",
    19,
    weights=noise(6, 2, 3, 2),
    bias=noise(6),
)


def by_onnx(source):
    """A reference that runs a graph in ONNX's own evaluator."""
    return lambda **feeds: ReferenceEvaluator(source).run(None, feeds)


CASES["deform_conv"] = Case(
    _DEFORM,
    "deform_conv",
    {"x": noise(2, 4, 5, 4), "offsets": 5 * noise(2, 24, 3, 6), "mask": noise(2, 12, 3, 6)},
    by_onnx(_DEFORM),
)


# Pooling.


def _pool(node, shape, opset=19, outputs="float[n, c, ?, ?] y"):
    dims = ", ".join("nchwd"[: len(shape)])
    x = np.round(noise(*shape) * 3)  # with many ties
    return Case(model(f"(float[{dims}] x) => ({outputs}) {{ {node} }}", opset), "pooling", {"x": x})


_WINDOW = "kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 2, 0], dilations=[2, 1], ceil_mode=1"
_WITH_INDICES = "float[n, c, ?, ?] y, int64[n, c, ?, ?] i"
CASES["dilated_max_pool"] = _pool(f"y = MaxPool<{_WINDOW}>(x)", (2, 3, 9, 8), 11)
CASES["max_pool_indices"] = _pool(f"y, i = MaxPool<{_WINDOW}>(x)", (2, 3, 9, 8), outputs=_WITH_INDICES)
CASES["max_pool_column_major_opset_9"] = _pool(
    'y, i = MaxPool<kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER", storage_order=1>(x)',
    (2, 2, 5, 6),
    9,
    _WITH_INDICES,
)
CASES["dilated_average_pool"] = _pool(f"y = AveragePool<{_WINDOW}>(x)", (2, 3, 9, 8))
CASES["average_pool_with_padding"] = _pool(f"y = AveragePool<{_WINDOW}, count_include_pad=1>(x)", (2, 3, 9, 8))
CASES["lp_pool"] = _pool(
    'y = LpPool<kernel_shape=[2], strides=[2], p=3, auto_pad="SAME_UPPER">(x)', (2, 3, 7), 18, "float[n, c, ?] y"
)
CASES["max_unpool"] = Case(
    model(
        """(float[n, 2, h, w] x) => (float[n, 2, ?, ?] y, float[n, 2, h, w] z) {
        p, i = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
        y = MaxUnpool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(p, i)
        s = Shape(x)
        z = MaxUnpool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(p, i, s) }"""
    ),
    "pooling max_unpool",
    {"x": noise(2, 2, 7, 5)},
)
# The last row and column are in no window. Indices count in `output_shape`, so each maximum goes back to its place.
CASES["max_unpool_to_a_larger_shape"] = Case(
    model(
        """(float[1, 1, 5, 5] x) => (float[1, 1, 5, 5] y) {
        p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        s = Shape(x)  y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i, s) }"""
    ),
    "pooling max_unpool",
    {"x": np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)},
    lambda x: np.where(np.isin(x, [6, 8, 16, 18]), x, 0),
)


# Bits and integer types.


def _integers(dtype, seed):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max, 60, dtype, endpoint=True)
    return np.concatenate([values, np.roll(np.array([limits.min, limits.max, 0, 1, 2, 3], dtype), seed)])


for _name in ("int8", "int32", "int64"):
    CASES[f"bitwise_{_name}"] = Case(
        model(
            f"""({_name}[n] x, {_name}[n] y) => ({_name}[n] a, {_name}[n] b, {_name}[n] c, {_name}[n] d) {{
            a = BitwiseAnd(x, y)  b = BitwiseOr(x, y)  t = BitwiseNot(y)  c = BitwiseXor(x, t)  u = BitwiseNot(x)
            d = BitwiseOr(u, u) }}""",
            18,
        ),
        "bitwise",
        {"x": _integers(_name, 0), "y": _integers(_name, 1)},
    )
CASES["bitwise_with_masks"] = Case(
    model(
        """(int64[n] x) => (int64[n] a, int64[n] b, int64[n] c) {
        a = BitwiseAnd(x, low)  b = BitwiseOr(runs, x)  c = BitwiseXor(x, negative) }""",
        18,
        low=np.int64(15),
        runs=np.int64([0x7F00_0000_0F0F_0003]),
        negative=np.int64(-6),
    ),
    "bitwise",
    {"x": _integers("int64", 0)},
)


def _shifts(signed, unsigned):
    """As torch exports them: in the unsigned type."""
    to, back = (onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in (unsigned, signed))
    source = model(
        f"""({signed}[n] x, {signed}[n] by) => ({signed}[3, n] y) {{
        u = Cast<to={to}>(x)  k = Cast<to={to}>(by)
        left = BitShift<direction="LEFT">(u, k)  right = BitShift<direction="RIGHT">(u, k)
        mask = BitShift<direction="RIGHT">(ones, k)  high = BitwiseNot(mask)  filled = BitwiseOr(right, high)
        all = Concat<axis=0>(left, right, filled)  flat = Cast<to={back}>(all)  y = Reshape(flat, shape) }}""",
        18,
        ones=np.invert(np.zeros((), unsigned)),
        shape=[3, -1],
    )

    def reference(x, by):
        u = x.astype(unsigned)
        k = by.astype(unsigned)
        return np.stack([u << k, u >> k, (u >> k) | ~(np.invert(np.zeros_like(u)) >> k)]).astype(signed)

    feeds = {"x": _integers(signed, 2), "by": (np.arange(66) % (np.iinfo(signed).bits + 2)).astype(signed)}
    return Case(source, "integer_types bitwise", feeds, reference)


CASES["shifts_uint64"] = _shifts("int64", "uint64")
CASES["shifts_uint32"] = _shifts("int32", "uint32")
CASES["int16_wraps"] = Case(
    model(
        "(int32[n] x) => (float[n] y) { s = Cast<to=5>(x)  p = Mul(s, k)  m = Max(p, k)  y = Cast<to=1>(m) }",
        k=np.int16(-311),
    ),
    "integer_types",
    {"x": _integers("int32", 3)},
    lambda x: np.maximum(x.astype(np.int16) * np.int16(-311), -311),
)
CASES["int8_constants"] = Case(
    model("(int8[n] x) => (bool[n] y) { s = Add(x, k)  y = Less(s, k) }", k=np.int8(100)),
    "integer_types",
    {"x": _integers("int8", 4)},
    lambda x: x + np.int8(100) < 100,
)
CASES["bool_reductions"] = Case(
    model(
        "(bool[n, 3] x) => (bool[n, 1] a, bool[n, 1] b) { a = ReduceMax(x, axes)  b = ReduceMin(x, axes) }",
        20,
        axes=[1],
    ),
    "integer_types",
    {"x": np.array([[1, 1, 1], [0, 0, 0], [0, 1, 0]], bool)},
)


# Transforms and arithmetic.


def _dft(attributes, shape, length, transform, dynamic=False):
    """A transform of the second axis."""
    size = "m" if dynamic else shape[1]
    arguments = "x, length" if length else "x"
    text = (
        f"(float[n, {size}, 2, {shape[3]}] x) => (float[n, ?, 2, ?] y) {{ y = DFT<axis=1{attributes}>({arguments}) }}"
    )

    def reference(x):
        result = transform(
            np.float64(x[..., 0]) + 1j * x[..., 1] if shape[3] == 2 else np.float64(x[..., 0]), length, 1
        )
        return np.stack([result.real, result.imag], -1) if np.iscomplexobj(result) else result[..., None]

    weights = {"length": np.int64(length)} if length else {}
    return Case(model(text, 17, **weights), "dft", {"x": noise(*shape)}, reference, atol=1e-5 * shape[1] ** 0.5)


_FROM_HALF = ", inverse=1, onesided=1"
CASES["fft_cut"] = _dft("", (2, 9, 2, 2), 7, np.fft.fft)
CASES["ifft_dynamic"] = _dft(", inverse=1", (2, 9, 2, 2), None, np.fft.ifft, dynamic=True)
CASES["rfft_padded"] = _dft(", onesided=1", (2, 9, 2, 1), 12, np.fft.rfft)
CASES["rfft_long"] = _dft(", onesided=1", (1, 15000, 2, 1), 16000, np.fft.rfft)
CASES["irfft_odd"] = _dft(_FROM_HALF, (2, 6, 2, 2), 9, np.fft.irfft)
CASES["irfft_dynamic"] = _dft(_FROM_HALF, (2, 6, 2, 2), None, np.fft.irfft, dynamic=True)
CASES["irfft_long"] = _dft(_FROM_HALF, (1, 1025, 2, 2), None, np.fft.irfft)

_NEED_PIVOTS = np.float32([np.eye(4)[[2, 0, 3, 1]], np.eye(4)[::-1] + 1e-7, *noise(3, 4, 4)])
CASES["det"] = Case(
    model("(float[n, 4, 4] x) => (float[n] y) { y = Det(x) }", 11),
    "elimination",
    {"x": np.concatenate([_NEED_PIVOTS, np.zeros((1, 4, 4), "f"), np.ones((1, 4, 4), "f")])},
)
CASES["inverse"] = Case(
    model("(float[n, 4, 4] x) => (float[n, 4, 4] y) { y = com.microsoft.Inverse(x) }"),
    "elimination",
    {"x": np.concatenate([_NEED_PIVOTS, np.ones((1, 4, 4), "f")])},
    lambda x: np.concatenate([np.linalg.inv(np.float64(x[:-1])), np.full((1, 4, 4), np.nan)]),
)


if onnx.defs.has("CumProd"):
    CASES["cumprod"] = Case(
        model(
            "(float[2, n, 3] x) => (float[2, n, 3] y) { y = CumProd<reverse=1, exclusive=1>(x, a) }", 26, a=np.int64(1)
        ),
        "cumprod",
        {"x": np.round(noise(2, 11, 3) * 8) / 2},
        lambda x: np.cumprod(np.concatenate([np.ones_like(x[:, :1]), x[:, :0:-1]], 1), 1)[:, ::-1],
    )
if onnx.defs.has("Log1p"):
    _NEAR_ZERO = np.float32([1e-20, -1e-8, 1e-3, 0.249, -0.249, 0.251, -0.9, 0, 20])
    for _op, _function in (("Log1p", np.log1p), ("Expm1", np.expm1)):
        _source = model(f"(float[n] x) => (float[n] y) {{ y = {_op}(x) }}", 29)
        CASES[_op.lower()] = Case(_source, "arithmetic", {"x": _NEAR_ZERO}, lambda x, f=_function: f(x), atol=0)
CASES["floored_mod"] = Case(
    model("(float[n] x, float[n] d) => (float[n] y) { y = Mod(x, d) }"),
    "arithmetic",
    {"x": np.float32([-4.3, 7.2, 5, 4.3, -6, 0]), "d": np.float32([2.1, -3.4, 8, -2.1, 3, -1])},
    lambda x, d: x % d,
)


# Sorting.

_WITH_TIES = np.where(noise(4000, 2) < -0.6, -np.inf, np.round(noise(4000, 2) * 500)).astype(np.float32)
CASES["sort"] = Case(
    model("(float[4000, n] x) => (float[4000, n] y, int64[4000, n] i) { y, i = TopK<axis=0>(x, k) }", 11, k=[4000]),
    "large_topk",
    {"x": _WITH_TIES},
)
CASES["sort_dynamic"] = Case(
    model(
        "(float[m, 2] x) => (float[m, 2] y, int64[m, 2] i) { "
        "k = Shape<end=1>(x)  y, i = TopK<axis=0, largest=0>(x, k) }"
    ),
    "large_topk",
    {"x": _WITH_TIES},
)


# Masks. These graphs are as torch's exporters write them.

MASK = np.array([[1, 0, 1], [0, 1, 1]], bool)
_NUMBERS = {"zero": [0], "one": [1], "last": [-1], "width": [4], "w": noise(4, 4)}
_ROWS = "n = NonZero(m)  rows = Transpose<perm=[1, 0]>(n)"
_ELEMENTS = "u = Unsqueeze(m, last)  s = Shape(x)  e = Expand(u, s)  ne = NonZero(e)  at = Transpose<perm=[1, 0]>(ne)"
_COUNT = "f = Reshape(m, last)  c = Cast<to=7>(f)  t = ReduceSum(c)  shape = Concat<axis=0>(t, width)"
ASSIGNMENTS = {
    "masked_scatter": f"""{_ELEMENTS}  flat = Reshape(v, last)  k = Shape<end=1>(at)
        new = Slice(flat, zero, k, zero)  y = ScatterND(x, at, new)""",
    "mask_takes_one_row": f"""{_ELEMENTS}  {_COUNT}  row = Slice(v, zero, one, zero)  g = Expand(row, shape)
        new = Reshape(g, last)  y = ScatterND<reduction="add">(x, at, new)""",
    "masked_rows_through_a_layer": f"""{_ELEMENTS}  {_COUNT}  {_ROWS}  a = GatherND(x, rows)  b = MatMul(a, w)
        d = Softmax(b)  g = Expand(d, shape)  new = Reshape(g, last)  y = ScatterND(x, at, new)""",
    "indices_from_where": f"""{_ROWS}  i = Slice(rows, zero, one, one)  j = Slice(rows, one, width, one)
        back = Sub(i, two)  at = Concat<axis=1>(back, j)  a = GatherND(x, at)  new = Neg(a)
        y = ScatterND(x, at, new)""",
}


def assignment(body):
    text = f"(float[2, p, 4] x, bool[2, p] m, float[7, 4] v) => (float[2, p, 4] y) {{ {body} }}"
    return model(text, 18, two=[2], **_NUMBERS)


for _name, _body in ASSIGNMENTS.items():
    CASES[_name] = Case(assignment(_body), "masked_assignment", {"x": noise(2, 3, 4), "m": MASK, "v": noise(7, 4)})
CASES["mask_from_comparison_opset_15"] = Case(
    model(
        """(float[n, 4] x) => (float[n, 4] y) { m = GreaterOrEqual(x, limit)  t = NonZero(m)  at = Transpose(t)
        a = GatherND(x, at)  new = Sqrt(a)  y = ScatterND(x, at, new) }""",
        15,
        limit=np.float32(0),
    ),
    "onnx_definition masked_assignment",
    {"x": noise(3, 4)},
)
CASES["compress"] = Case(
    model(
        "(float[2, 4] x) => (float[2, ?] y, float[?] z) { y = Compress<axis=-1>(x, c)  z = Compress(x, c) }",
        c=[True, False, True],
    ),
    "compress",
    {"x": noise(2, 4)},
)


# Others.


def _attention(attributes, arguments, outputs="", head=8):
    shape = f"float[n, 2, 4, {head}]"
    text = f"""({shape} q, {shape} k, {shape} v) => ({shape} y{outputs}) {{
        y{outputs.replace(" float[?, ?, ?, ?]", "")} = Attention{attributes}(q, k, v{arguments}) }}"""
    feeds = dict(zip("qkv", noise(3, 2, 2, 4, head), strict=True))
    source = model(text, 23, mask=noise(4, 4))
    return Case(source, "onnx_definition", feeds, by_onnx(source))


CASES["attention_with_no_kernel"] = _attention("", "", head=26)
CASES["attention_causal_and_masked"] = _attention("<is_causal=1>", ", mask")
CASES["attention_capped"] = _attention("<softcap=0.5>", "")
CASES["attention_with_past"] = _attention("", ', "", v, k', ", float[?, ?, ?, ?] keys, float[?, ?, ?, ?] values")
CASES["crop_and_resize"] = Case(
    model(
        """(float[2, 2, 5, 6] x) => (float[2, 2, 4, 6] y) { y = Resize<mode="linear", extrapolation_value=9.0,
        coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", sizes) }""",
        18,
        roi=np.float32([0, 0, 0.3, -0.1, 1, 1, 1.2, 0.8]),
        sizes=[2, 2, 4, 6],
    ),
    "resize_mode",
    {"x": noise(2, 2, 5, 6)},
)
if onnx.defs.has("TensorScatter"):
    for _mode in ("linear", "circular"):
        _source = model(
            f"""(float[n, 2, 5, 3] x, float[n, 2, 2, 3] new, int64[n] at) => (float[n, 2, 5, 3] y) {{
            cache = Neg(x)  y = TensorScatter<mode="{_mode}">(cache, new, at) }}""",
            24,
        )
        _feeds = {"x": noise(2, 2, 5, 3), "new": noise(2, 2, 2, 3), "at": np.int64([1, 3 + (_mode == "circular")])}
        CASES[f"tensor_scatter_{_mode}"] = Case(_source, "tensor_scatter", _feeds, by_onnx(_source))


# The builder takes these, but RTX can't keep TF32 out of them. They are for `tf32: false`.

PRODUCTS = Case(
    model(
        """(float[n, 32, 6, 6] x) => (float[n, 16, 3, 3] a, float[n, 64, 8, 8] b, float[n, 32, 6, 6] c,
            float[n, 32, 32] d, float[n, 5] e, float[n, 16, 4, 4] f, float[n, 16, 4, 4] g) {
        a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, kernel, bias)
        half = Slice(x, zero, sixteen, one)  b = ConvTranspose<group=2>(half, kernel)
        f = Conv(x, kernel)  g = Conv<group=4>(x, grouped)
        c = MatMul(x, x)
        d = Einsum<equation="nahw,nbhw->nab">(x, c)
        few = Slice(x, zero, one, one)  flat = Flatten(few)
        e = Gemm<alpha=0.5, beta=2.0, transB=1>(flat, w, added) }""",
        kernel=noise(16, 32, 3, 3) / 4,
        grouped=noise(16, 8, 3, 3),
        bias=noise(16),
        w=noise(5, 36),
        added=noise(5),
        zero=[0],
        one=[1],
        sixteen=[16],
    ),
    "split_products",
    {"x": noise(2, 32, 6, 6)},
)

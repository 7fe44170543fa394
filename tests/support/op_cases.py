"""One small use of every tensor op in PyPTO. Each case gets tiles a and b, both [8, 32]."""

import math
from functools import cache

import torch

import zoo_core.ops
from zoo_ascend.graph.adapter.history import lacks
from zoo_ascend.graph.adapter.process import SINCE_0_2_1

# isort: split
import pypto as p

F32, F16, I32, I16, I8 = p.DT_FP32, p.DT_FP16, p.DT_INT32, p.DT_INT16, p.DT_INT8
RINT = p.CastMode.CAST_RINT


def number(flags):
    return p.where(flags, 1.0, 0.0)


def whole(x, dtype=I16):
    """From 1 to about 12."""
    return p.cast(p.abs(x) * 3.0 + 1.0, dtype, RINT)


def places(x, below):
    return p.cast(p.minimum(p.abs(x) * 9.0, below - 1.0), I32, p.CastMode.CAST_FLOOR)


def ids(count, step=1):
    p.set_vec_tile_shapes(32)
    result = p.arange(0, count * step, step)
    p.set_vec_tile_shapes(8, 32)
    return result


def distinct(x):
    return p.topk(x, 8, -1, True)[1]


def ragged(x):
    return p.view(x, [8, 32], [0, 0], valid_shape=[5, 20])


def int8(x):
    return p.cast(p.cast(x * 20.0, F16), I8, RINT)


def index_put(a, b, accumulate):
    return updated(a, lambda target: p.index_put_(target, (ids(4, 2),), b[:4], accumulate))


def updated(a, update):
    target = a + 0.0
    update(target)
    return target


def by_row(x):
    """A value for each of 8 rows."""
    return p.reshape(p.abs(x[:1, :8]) * 9.0, [8])


def in_3d(x, shape):
    reshaped = p.reshape(x, shape)
    p.set_vec_tile_shapes(8, 8, 32)
    return reshaped


def back(x, shape=(8, 32)):
    reshaped = p.reshape(x, list(shape))
    p.set_vec_tile_shapes(8, 32)
    return reshaped


UNARY = "abs ceil cos exp exp2 expm1 floor neg reciprocal relu round sigmoid sign sin trunc clone"
UNARY_SINCE_9_1 = "acos asin asinh atan atanh cosh erf erfc sinh tan tanh"
POSITIVE = "cbrt log log10 log1p log2 rsqrt sqrt"
BINARY = "add copysign div fmod hypot maximum minimum mul remainder sub"
WITH_SCALAR = "add div fmod lrelu maximum minimum mul remainder sub"
COMPARISONS = "eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd"


def _each(names, label, use):
    return {f"{n}{label}": lambda a, b, n=n: use(getattr(p, n), a, b) for n in names.split()}


CASES = {
    **_each(UNARY, "", lambda f, a, b: f(a)),
    **_each(POSITIVE, "", lambda f, a, b: f(p.abs(a) + 0.1)),
    **_each(BINARY, "", lambda f, a, b: f(a, b)),
    **_each("add mul", " broadcast", lambda f, a, b: f(f(a, b[:1]), b[:, :1])),
    **_each(WITH_SCALAR, " scalar", lambda f, a, b: f(a, 0.7)),
    **_each(COMPARISONS, "", lambda f, a, b: number(f(p.round(a), p.round(b)))),
    **_each(COMPARISONS, " scalar", lambda f, a, b: number(f(p.round(a), 1.0))),
    **_each(BITWISE, "", lambda f, a, b: f(whole(a), whole(b))),
    **_each(BITWISE, " scalar", lambda f, a, b: f(whole(a), 3)),
    **_each("bitwise_left_shift bitwise_right_shift", " of scalar", lambda f, a, b: f(5, whole(a))),
    **_each("sum amax amin prod", "", lambda f, a, b: f(a, -1, True) + b),
    **_each("sum amax amin prod", " down", lambda f, a, b: f(a, 0, True) + b),
    **_each("triu tril", "", lambda f, a, b: f(a, 2)),
    "remainder of scalar": lambda a, b: p.remainder(5.0, a),
    **({} if SINCE_0_2_1 else {"add alpha": lambda a, b: p.add(a, b, alpha=3)}),
    "negative integers": lambda a, b: whole(a, I32) * -3 + -1,
    "pow": lambda a, b: p.pow(p.abs(a) + 0.1, b),
    "pow scalar": lambda a, b: p.pow(p.abs(a) + 0.1, 2.5),
    "round decimals": lambda a, b: p.round(a, 1),
    "clip": lambda a, b: p.clip(a, -0.5, 0.5),
    "prelu": lambda a, b: p.prelu(a, p.reshape(b[:1], [32])),
    "ceil_div": lambda a, b: p.ceil_div(whole(a, I32), whole(b, I32)),
    "bitwise_not": lambda a, b: p.bitwise_not(whole(a)),
    "signbit": lambda a, b: number(p.signbit(a)),
    "isfinite": lambda a, b: number(p.isfinite(p.log(a))),
    "logical": lambda a, b: number(p.logical_and(p.gt(a, 0.0), p.logical_not(p.gt(b, 0.0)))),
    "where": lambda a, b: (
        p.where(p.gt(a, b), a, b) + p.where(p.gt(a, b), 2.0, p.where(a > b, a, 3.0))
    ),
    "infinities": lambda a, b: p.exp(p.where(p.gt(a, b), a, -math.inf)) + p.minimum(a, math.inf),
    "expand_exp_dif": lambda a, b: p.expand_exp_dif(a, b[:, :1]),
    "softmax": lambda a, b: p.softmax(a, -1),
    "rms_norm": lambda a, b: p.rms_norm(a),
    "var": lambda a, b: p.var(a, -1, keepdim=True) + b,
    "cumsum": lambda a, b: p.cumsum(a, 0) + p.cumsum(b, 1),
    "full": lambda a, b: p.full([8, 32], 2.5, F32) + p.zeros([8, 32]) + p.ones([8, 32]),
    "arange": lambda a, b: p.expand_clone(p.reshape(ids(32, 3), [1, 32]), [8, 32]),
    "concat": lambda a, b: p.concat([p.concat([a[:3], b[3:]], 0)[:, :8], b[:, 8:]], -1),
    "pad": lambda a, b: p.pad(a[:5, :16], [0, 16, 0, 3]),
    "fillpad": lambda a, b: p.exp(p.fillpad(ragged(a), "constant", -math.inf)),
    "transpose": lambda a, b: back(p.transpose(a, 0, 1)),
    "transpose 3-D": lambda a, b: back(p.transpose(in_3d(a, [2, 4, 32]), 0, 1)),
    "reinterpret": lambda a, b: p.view(p.view(a, dtype=p.DT_BF16), dtype=F32),
    **{
        f"cast {mode}": lambda a, b, mode=mode: p.cast(a * 9.0, I32, getattr(p.CastMode, mode))
        for mode in ("CAST_RINT", "CAST_ROUND", "CAST_FLOOR", "CAST_CEIL", "CAST_TRUNC")
    },
    "cast narrow": lambda a, b: p.cast(p.cast(a, p.DT_BF16), F32) + p.cast(p.cast(b, F16), F32),
    "matmul": lambda a, b: p.matmul(p.matmul(a, b, F32, b_trans=True), b, F32, a_trans=True),
    "matmul 3-D": lambda a, b: back(
        p.matmul(in_3d(a, [1, 8, 32]), in_3d(b, [1, 8, 32]), F32, b_trans=True), [8, 8]
    ),
    "matmul int8": lambda a, b: p.matmul(int8(a), int8(b), I32, b_trans=True),
    "matmul bias": lambda a, b: p.matmul(
        a, b, F32, b_trans=True, extend_params={"bias_tensor": b[:1, :8]}
    ),
    "topk": lambda a, b: p.topk(a, 8, -1, False)[0] + p.cast(distinct(a), F32),
    "argsort": lambda a, b: p.argsort(a, -1, True),
    "gather": lambda a, b: p.gather(a, 1, places(b, 32)),
    "index_select": lambda a, b: p.index_select(a, 0, ids(4, 2)),
    **{f"gathermask {n}": lambda a, b, n=n: p.gathermask(a, n) for n in (1, 2, 4, 7)},
    "paged gather": lambda a, b: p.experimental.gather_in_ub(
        a, places(b[:1, :8], 8), places(a[:1, :8], 4), 2, -2
    ),
    "one_hot": lambda a, b: p.cast(p.one_hot(ids(8, 3), 32), F32),
    "scatter": lambda a, b: p.scatter(a, 1, distinct(b), b[:, :8]),
    "scatter scalar": lambda a, b: p.scatter(a, 1, distinct(b), 2.0),
    "scatter add": lambda a, b: p.scatter(a, 1, distinct(b), 2.0, reduce="add"),
    "scatter multiply": lambda a, b: p.scatter(a, 1, distinct(b), b[:, :8], reduce="multiply"),
    "scatter_update": lambda a, b: p.scatter_update(
        a + 0.0, -2, p.reshape(ids(4, 2), [1, 4]), b[:4]
    ),
    "index_add": lambda a, b: p.index_add(a, 0, ids(4, 2), b[:4], alpha=2),
    "index_put": lambda a, b: index_put(a, b, False),
    "index_put accumulate": lambda a, b: index_put(a, b, True),
}
CASES_SINCE_9_1 = {
    **{name: lambda a, b, name=name: getattr(p, name)(a * 0.2) for name in UNARY_SINCE_9_1.split()},
    "acosh": lambda a, b: p.acosh(p.abs(a) + 1.0),
    "atan2": lambda a, b: p.atan2(a, b),
    "cumprod": lambda a, b: p.cumprod(a, 1),
    "floor_div": lambda a, b: p.floor_div(p.cast(a * 9.0, I32, RINT), whole(b, I32)),
    "floor_div scalar": lambda a, b: p.floor_div(p.cast(a * 9.0, I32, RINT), 3),
    "index_add_ub": lambda a, b: p.index_add_ub(a, 0, ids(4, 2), b[:4], alpha=2),
    "permute": lambda a, b: back(p.permute(in_3d(a, [2, 4, 32]), [1, 0, 2])),
    "permute the last axis": lambda a, b: back(p.permute(in_3d(a, [2, 4, 32]), [2, 0, 1])),
    "quantize": lambda a, b: p.cast(p.quantize(a * 9.0, by_row(b), I8, -1), F16),
    "quantize with zero points": lambda a, b: p.cast(
        p.quantize(a, by_row(b), p.DT_UINT8, -1, by_row(a)), F16
    ),
    "dequantize": lambda a, b: p.dequantize(int8(a), by_row(b), F32, -1),
}
CASES_SINCE_9_2 = {
    "isnan": lambda a, b: number(p.isnan(p.sqrt(a))),
    "pack and unpack": lambda a, b: back(p.unpack(p.pack(a), I32)),
}
CASES |= ({} if lacks("9.1") else CASES_SINCE_9_1) | ({} if lacks("9.2") else CASES_SINCE_9_2)


@cache  # a kernel is traced once
def kernel_for(case):
    def result(a, b):
        p.set_vec_tile_shapes(8, 32)
        p.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
        return p.cast(case(a, b), F32) + 0.0

    @p.frontend.jit()
    def op(a: p.Tensor([8, 32], F32), b: p.Tensor([8, 32], F32), out: p.Tensor([8, 32], F32)):
        for _ in p.loop(1):
            p.assemble(result(a, b), [0, 0], out)

    return op


def run(case, platform, a=None):
    generator = torch.Generator().manual_seed(0)
    random, b = torch.randn(2, 8, 32, generator=generator)
    out = torch.full((8, 32), 77.0)
    zoo_core.launch(kernel_for(case), random if a is None else a, b, out, platform=platform)
    return out

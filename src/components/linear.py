"""Projections, the embedding and the head: each a MatMul or a quantized op, by the graph's weight format."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

from mobius.components.dtypes import DType
from mobius.components.quantize import Quantized, combine, quantize
from mobius.components.tensors import Weight, cast, concatenate, take_rows, transpose

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

STORED = "stored"  # the weight format that keeps a checkpoint's own quantization, and adds none


@dataclass(frozen=True)
class Part:
    """Of a projection whose rows fall into `groups` runs of `period`: the same `rows` of each, from `start`."""

    groups: int
    period: int
    start: int
    rows: int

    def of(self, weight: Weight) -> Weight:
        if len(weight.shape) == 1:
            return replace(picked := transpose(self.of(transpose(weight))), shape=(picked.columns,))
        starts = range(self.start, weight.rows, self.period)
        picked = concatenate([take_rows(weight, start, self.rows) for start in starts])
        return replace(picked, stored=weight.stored and combine(lambda x: self.of(x[0]), [weight.stored]))


Outputs = Mapping[str, int | Part]  # projections by name, each with its width; or `name:part`, with the part


def parts(name: str, groups: int, **sizes: int) -> list[Outputs]:
    """The parts of a projection that holds `groups` runs, each of these pieces in turn."""
    ends, period = accumulate(sizes.values()), sum(sizes.values())
    return [{f"{name}:{x}": Part(groups, period, end - sizes[x], sizes[x])} for x, end in zip(sizes, ends, strict=True)]


def linear(
    g: Graph, x: Value, inputs: int, outputs: Outputs, bias: bool = False, sensitive: Collection[str] = ()
) -> Value:
    """The checkpoint's projections named in `outputs`, side by side."""
    return linears(g, x, inputs, [outputs], bias, sensitive)[0]


def linears(
    g: Graph,
    x: Value,
    inputs: int,
    results: Sequence[Outputs],
    bias: bool = False,
    sensitive: Collection[str] = (),
    wide: Collection[str] = (),
) -> list[Value]:
    """Several results of one input, from one matrix product for each weight format. `wide` ones are not quantized."""
    owners = {name: i for i, outputs in enumerate(results) for name in outputs}
    weights = {name: _take(g, name, results[i][name], "weight", inputs) for name, i in owners.items()}
    modules = {name: name.partition(":")[0] for name in owners}
    codes = {name: None if x in wide else encode(g, weights[name], x in sensitive) for name, x in modules.items()}
    pieces: list[list[Value]] = [[] for _ in results]
    for form, group in groupby(owners, lambda name: (quantized := codes[name]) and quantized.format):
        names = list(group)
        scope = g["+".join(names)]
        if form is None:
            y = project(scope, x, concatenate([weights[name] for name in names]))
        else:
            joined = combine(concatenate, [quantized for name in names if (quantized := codes[name])])
            y = _Stored.of(scope, joined, inputs).multiply(x)
        widths = {i: sum(weights[name].rows for name in run) for i, run in groupby(names, owners.__getitem__)}
        ys = scope.op.Split(y, list(widths.values()), axis=-1, outputs=len(widths)) if len(widths) > 1 else [y]
        for i, piece in zip(widths, ys, strict=True):
            pieces[i].append(piece)

    def whole(outputs: Outputs, pieces: list[Value]) -> Value:
        packed = g["+".join(outputs)]
        y = pieces[0] if len(pieces) == 1 else packed.op.Concat(*pieces, axis=-1)
        if not bias:
            return y
        return packed.op.Add(y, packed.store("bias", concatenate([_take(g, *x, "bias") for x in outputs.items()])))

    return list(map(whole, results, pieces))


def _take(g: Graph, name: str, rows: int | Part, tensor: str, *columns: int) -> Weight:
    if isinstance(rows, int):
        return g[name].weight(tensor, rows, *columns)
    return rows.of(g[name.partition(":")[0]].weight(tensor, rows.groups * rows.period, *columns))


def project(g: Graph, x: Value, weight: Weight) -> Value:
    """`x` times an unquantized `[out, in]` weight. It is stored `[in, out]`: MatMul beats a transposing Gemm."""
    return g.op.MatMul(x, g.store("weight", transpose(weight)))


def encode(g: Graph, weight: Weight, sensitive: bool = False) -> Quantized | None:
    """The weight in the graph's format, or None if it stays wide. A `sensitive` one gets int8 in place of less."""
    if g.weight_format is None or weight.columns % 64:  # the CUDA kernels work on 64 inputs at a time
        return None
    if g.weight_format == STORED:
        return weight.stored if weight.stored and (g.cuda or weight.stored.format.kind != "fp8") else None
    return quantize(weight, "int8" if sensitive else g.weight_format)


@dataclass(frozen=True)
class _Stored:
    """A quantized matrix among the graph's initializers."""

    g: Graph
    matrix: Quantized
    inputs: int
    values: tuple[Value, ...]  # codes, scales and any zero points

    @staticmethod
    def of(g: Graph, matrix: Quantized, inputs: int) -> _Stored:
        codes, scales = matrix.codes, cast(matrix.scales, DType.F32 if matrix.format.kind == "fp8" else g.dtype)
        if matrix.format.kind != "fp8":
            codes = replace(codes, view=(*scales.shape, codes.columns // scales.columns))
        parts = {"codes": codes, "scales": scales, "zeros": matrix.zeros}
        return _Stored(g, matrix, inputs, tuple(g.store(name, part) for name, part in parts.items() if part))

    def multiply(self, x: Value) -> Value:
        g, form = self.g, self.matrix.format
        if form.kind == "fp8":
            return g.contrib.MatMulBlockQuantizedFp8Weight(x, *self.values, block_size=form.block)
        sizes = {"K": self.inputs, "N": self.matrix.codes.rows, "bits": form.bits, "block_size": form.block}
        return g.contrib.MatMulNBits(x, *self.values, **sizes, **({} if g.cuda else {"accuracy_level": 4}))

    def gather(self, ids: Value) -> Value:
        """Rows of a symmetric int8 matrix."""
        g, (codes, scales) = self.g, self.values
        rows = g.contrib.GatherBlockQuantized(
            codes, ids, g.op.Unsqueeze(scales, [2]), bits=8, block_size=self.matrix.format.block, quantize_axis=2
        )
        return g.op.Reshape(rows, [0] * _rank(ids) + [-1])


class Vocabulary:
    """The embedding and the head. `tied` names the tensor that serves as both, which is then stored once."""

    def __init__(self, g: Graph, size: int, hidden: int, tied: str | None) -> None:
        self._g, self._size, self._hidden, self._tied = g, size, hidden, bool(tied)
        weight, scope = g.weight(tied or "embed_tokens.weight", size, hidden), g["lm_head" if tied else "embed_tokens"]
        self._table: _Stored | Value
        if g.weight_format != STORED and (codes := encode(g, weight, sensitive=True)):
            self._table = _Stored.of(scope, codes, hidden)
        else:
            self._table = scope.store("weight", transpose(weight) if tied else weight)

    def embed(self, ids: Value) -> Value:
        op = self._g["embed_tokens"].op
        if isinstance(self._table, _Stored):
            return self._table.gather(ids)
        if self._tied:
            return op.Transpose(op.Gather(self._table, ids, axis=1), perm=[*range(1, _rank(ids) + 1), 0])
        return op.Gather(self._table, ids)

    def logits(self, x: Value) -> Value:
        if not self._tied:
            return linear(self._g, x, self._hidden, {"lm_head": self._size}, sensitive=["lm_head"])
        if isinstance(self._table, _Stored):
            return self._table.multiply(x)
        return self._g["lm_head"].op.MatMul(x, self._table)


def _rank(value: Value) -> int:
    assert value.shape is not None
    return len(value.shape)

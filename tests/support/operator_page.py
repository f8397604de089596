"""docs/operators.md, from the importers' tables and the conformance cases."""

import textwrap
from collections import Counter

import onnx
from support.conformance import DISPUTED, random_case_count

from opkiln.codegen.importers.onnx.table import BY_DEFINITION, GROUPS, OLDEST_OPSET
from opkiln.codegen.importers.tflite import TRANSLATORS as TFLITE_TRANSLATORS

_PAGE = """\
# Supported operators

[Models](models.md) describes the formats, quantization and limits. This page is generated: after a change to an
importer, run `pytest tests/importers/test_onnx_conformance.py -k page --refresh-golden`.

## ONNX

Opsets {oldest} to {newest}. Functions that a model defines itself are inlined.

| Kind | Operators |
| --- | --- |
{onnx_rows}

| Subject | Restriction |
| --- | --- |
| Types | float32, bool and integers of 8 to 64 bits. float16 and bfloat16 are computed in float32. |
| Weights | 16-bit floats, and bytes or int4 behind `DequantizeLinear`, [stay narrow](models.md#narrow-weights). |
| float64 | Convolutions, means and most activations refuse it. |
| Axes and scales | They must be constants, or follow from constants and fixed shapes. |
| Shapes, pads, ends, steps and counts | They may also [depend on the data](models.md#sizes-that-depend-on-data). |
| Convolution and pooling | In float32 or quantized. A 3-D convolution copies its input once for each tap in depth. |
| `Resize` | `tf_crop_and_resize` needs sizes, and a constant region. |
| `RoiAlign` | Every region takes as long as the one with most samples. Over 2^20 in a bin gives `OPKILN_OVER_LIMIT`. |
| `DFT`, `STFT` | Any fixed length, in time n log n. |
| `Optional*` | They take plain tensors only. |
| `Gather`, `GatherElements`, `GatherND` | An index outside its axis is an error (`OPKILN_BAD_INDEX`). |
| `ScatterND`, `ScatterElements` | Likewise. Of several updates for one place, the last stays. |
| `Unique` | No NaN equals another. |
| `Compress` | Conditions beyond the end of the axis are ignored. |
| `Random*`, `Bernoulli`, `Multinomial` | [Their numbers](models.md#random-numbers) are not those of other runtimes. |
| `TopK` | NaN counts as the largest value, and of equal values the earlier comes first. |
| `If`, `Loop`, `Scan` | See [loops and branches](models.md#loops-and-branches). `Scan` takes no `sequence_lens`. |
| `QuantizeLinear`, `DequantizeLinear` | With 16 bits, blocks or run-time scales they stay in float32. |
| `com.microsoft` | See [ONNX Runtime's operators](models.md#onnx-runtimes-operators). |
| `Div`, `Mod` | An integer divisor of 0 is an error (`OPKILN_DIVISION_BY_ZERO`). |
| `Mod`, `Expm1`, `Sinh`, `Cosh`, `Asin` and its kin | Floats go through the C library, one at a time. |
| `GeGLU` | Likewise, unless it is the form with `tanh`. |

`Exp`, `Log`, `Sigmoid`, `Tanh`, `Erf`, `Softplus`, `Sin`, `Cos` and `Pow` are polynomials on vector code, with a
relative error below 1e-6 for arguments of any size. Their results below 2e-38 may be 0, and `armv7-neon` also reads
such inputs as 0.

### Conformance

ONNX {version} has {total:,} node test cases, not counting those that repeat another with its definition written out.
**{passed:,} pass, {refused} are refused by name, and none is wrong.**
Another {random} fix numpy's own random numbers, and {disputed} store results that opkiln does not follow (see below).
Each is checked with the numpy reference and compiled for the host, at the tolerance of ONNX's own runner. Inputs
that shape the computation, such as axes and pads, are frozen as constants.

```sh
pytest tests/importers/test_onnx_conformance.py
```

Of the refused cases, {typed} have a type such as float8, int4 or string. The others:

| Operator | Cases that pass | Refused | First reason |
| --- | ---: | ---: | --- |
{refused_rows}

| Case whose stored result is not followed | Why |
| --- | --- |
{disputed_rows}

## TFLite

{tflite}.
"""


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def has_foreign_type(case):
    return case.refusal.blockers[0].reason.startswith("the type ")


def operator_page(cases):
    kinds = {kind: [name for name in group if "." not in name] for kind, group in GROUPS.items()}
    kinds["By the standard's own definition"] = BY_DEFINITION
    kinds["`com.microsoft`"] = [name.rpartition(".")[2] for group in GROUPS.values() for name in group if "." in name]
    passed = Counter(case.operator for case in cases if case.graph and case.name not in DISPUTED)
    refused = sorted((case for case in cases if case.refusal), key=lambda case: case.name)
    reasons = {}
    for case in refused:
        if not has_foreign_type(case):
            reasons.setdefault(case.operator, []).append(case.refusal.blockers[0].reason)
    return _PAGE.format(
        oldest=OLDEST_OPSET,
        newest=onnx.defs.onnx_opset_version(),
        onnx_rows="\n".join(f"| {kind} | {_listed(names)} |" for kind, names in kinds.items()),
        version=onnx.__version__.rpartition(".")[0],
        total=len(cases) + random_case_count(),
        random=random_case_count(),
        disputed=len(DISPUTED),
        disputed_rows="\n".join(f"| `{name}` | {reason} |" for name, (reason, _) in DISPUTED.items()),
        passed=passed.total(),
        refused=len(refused),
        typed=sum(map(has_foreign_type, refused)),
        refused_rows="\n".join(
            f"| `{name}` | {passed[name]} | {len(each)} | {each[0]} |" for name, each in sorted(reasons.items())
        ),
        tflite=textwrap.fill(_listed(sorted(TFLITE_TRANSLATORS)), 120),
    )

"""The part of a TFLite model that `--inputs-at` and `--outputs` ask for, as a model of its own."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from opkiln.codegen.importers.cuts import Cut, Wiring, check_read, leading_to
from opkiln.codegen.importers.tflite.records import OMITTED, FileModel
from opkiln.codegen.importers.tflite.variables import INITIALIZER, uses


def wiring(model: FileModel) -> list[Wiring]:
    return [Wiring([x for x in operator.inputs if x != OMITTED], operator.outputs) for operator in model.operators]


def _wiring_with_variables(model: FileModel) -> list[Wiring]:
    """Whatever uses a variable needs its initializer, and all that assigns it for the next call."""
    handles = [operator for operator in model.operators if operator.kind == "VAR_HANDLE"]
    layers = []
    for operator, (reads, writes) in zip(model.operators, wiring(model), strict=True):
        used = list(uses(replace(model, operators=[*handles, operator]))) if handles else []
        changed: list[Hashable] = [use.key for use in used if use.writes]
        changed += [INITIALIZER] * (INITIALIZER in operator.bodies)
        layers.append(Wiring([*reads, *(use.key for use in used), *[INITIALIZER] * bool(used)], [*writes, *changed]))
    return layers


def _named(model: FileModel) -> dict[str, int]:
    computed = (*model.inputs, *(index for operator in model.operators for index in operator.outputs))
    return {**model.input_names, **model.output_names, **{model.tensors[index].name: index for index in computed}}


def cut_model(models: Sequence[FileModel], cut: Cut) -> FileModel:
    """Of the first signature that has all the tensors."""
    model = next((each for each in models if _named(each).keys() >= {*cut.inputs, *cut.outputs}), models[0])
    cut = cut.resolved(named := _named(model))
    given = [named[name] for name in cut.inputs]
    outputs = tuple(named[name] for name in cut.outputs) or model.outputs
    kept = [model.operators[place] for place in sorted(leading_to(_wiring_with_variables(model), outputs, given))]
    read = {*outputs, *(index for operator in kept for index in operator.inputs)}
    check_read(cut.inputs, [name for name in cut.inputs if named[name] in read])
    inputs = tuple(dict.fromkeys([*given, *(index for index in model.inputs if index in read)]))

    # An operator that stays for its other outputs must not write a new input.
    spare = {index: len(model.tensors) + number for number, index in enumerate(given)}
    copies = [replace(model.tensors[index], name=f"{model.tensors[index].name} (before the cut)") for index in given]
    return replace(
        model,
        tensors=model.tensors + copies,
        operators=[replace(each, outputs=tuple(spare.get(index, index) for index in each.outputs)) for each in kept],
        inputs=inputs,
        outputs=outputs,
        input_names={name: index for name, index in model.input_names.items() if index in inputs},
        output_names={name: index for name, index in model.output_names.items() if index in outputs},
    )

"""The stock of a search on a machine that has the compilers: each program is built when it is asked for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property

from opkiln.checking.differences import Arrays
from opkiln.targets.machines import Gpu
from opkiln.tuning.experiments import Experiment, timed_calls
from opkiln.tuning.layers import Layers
from opkiln.tuning.limits import Limits, limits_of
from opkiln.tuning.programs import ProgramBuilder
from opkiln.tuning.sites import Pick, Plan
from opkiln.tuning.stock import Stock
from opkiln.tuning.subjects import Subject, code_for, knobs_of, sites_of
from opkiln.tuning_file.records import target_key


class Workshop(Stock):
    def __init__(self, subject: Subject, builder: ProgramBuilder, build_flags: Sequence[str]) -> None:
        self.subject, self.builder, self.runner, self.build_flags = subject, builder, builder.runner, build_flags
        self.target, self.is_for_gpu = target_key(builder.machine), isinstance(builder.machine, Gpu)
        self._defaults, sites = sites_of(subject)
        self._layers = Layers(subject.inner_jobs(), sites, builder.machine)
        self.sites, self.feeds, self.parts, self.alone = sites, subject.feeds, self._layers.parts, self._layers.alone

    def compile(self, picks: Sequence[Pick], until: float) -> None:
        self.builder.compile((kernel for pick in picks for kernel in code_for(pick)), until)

    def has(self, pick: Pick) -> bool:
        return all(map(self.builder.has, code_for(pick)))

    def why_broken(self, pick: Pick) -> str | None:
        return next(map(self.builder.why_broken, code_for(pick)), None)

    def versions(self, plans: Sequence[Plan], profile: bool) -> AbstractContextManager[Experiment]:
        versions = [self._defaults, *(self.subject.functions(knobs_of(plan)) for plan in plans)]
        assert len({len(timed_calls(version)) for version in versions}) == 1, "knobs changed the calls"
        functions = [function for version in versions for function in version]
        return self.builder.experiment(functions, [*self.feeds] * len(versions), profile)

    def keeping(self, part: int, feeds: Arrays) -> AbstractContextManager[Experiment]:
        return self.builder.experiment([self._layers.keeping[part]], [feeds])

    def apart(self, picks: Sequence[Pick], feeds: Sequence[Arrays]) -> AbstractContextManager[Experiment]:
        return self.builder.experiment([self._layers.function_of(*code_for(pick)) for pick in picks], feeds)

    def fault(self, outputs: Sequence[Arrays], defaults: Sequence[Arrays] | None = None) -> str | None:
        """A GPU's candidates add in other orders, so they may drift from the reference as far as the defaults may."""
        fault = self.subject.fault(outputs, defaults)
        if fault and defaults and self.is_for_gpu:
            return next(filter(None, map(Limits.fault, self._limits, outputs)), None)
        return fault

    @cached_property
    def _limits(self) -> list[Limits]:
        return [*map(limits_of, self.subject.samples)]

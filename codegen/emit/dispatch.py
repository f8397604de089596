"""C that finds the best variant that the processor runs, on the first call and with no start-up code."""

from collections.abc import Sequence
from importlib import resources

from opkiln.codegen.emit.text import braced, paragraphs
from opkiln.targets.machines import Cpu

_VARIANT = """\
/* Asking the processor can take microseconds, so the answer is kept. Threads that race store the same value. */
static int variant(void) {
  static int known; /* the answer plus 2 */
  int answer = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (!answer) __atomic_store_n(&known, answer = best_variant() + 2, __ATOMIC_RELAXED);
  return answer - 2;
}"""


def dispatch_lines(machines: Sequence[Cpu]) -> list[str]:
    """Define `variant()`: the index of the first machine that can run here, or -1."""
    if (check := machines[0].architecture.feature_check) is None:
        return braced("static int variant(void)", ["return 0;"])
    choices = []
    for index, machine in enumerate(machines):
        needed = [f"has.{feature.replace('-', '_')}" for feature in machine.features]
        needed += ["may_use_tiles()"] * machine.has_tiles
        choices.append(f"if ({' && '.join(needed)}) return {index}; /* {machine.name} */")
    return paragraphs(
        [resources.files("opkiln.targets").joinpath("features", check).read_text(encoding="utf-8").rstrip()],
        braced("static int best_variant(void)", ["const features has = read_features();", *choices, "return -1;"]),
        [_VARIANT],
    )

"""What ssh and RPC devices share: both are a POSIX shell that is handed one file."""

from abc import abstractmethod
from functools import cached_property

from opkiln.errors import Error, InvalidArgument
from opkiln.targets.host import Processor, read_processor
from opkiln.targets.runners.base import GRACE_SECONDS, ProcessExit, Runner
from opkiln.targets.runners.harness import Harness

_MARK = "opkiln-processor"  # a login script may print before it
_CANNOT_EXECUTE = 126


class RemoteRunner(Runner):
    @cached_property
    def processor(self) -> Processor:
        ended = self._shell(f"echo {_MARK}; uname -m; cat /proc/cpuinfo", b"", GRACE_SECONDS)
        if ended.status:
            raise Error(f"cannot read /proc/cpuinfo {self.place}, which must run Linux: {ended.errors.strip()}")
        machine, _, cpuinfo = ended.output.decode(errors="replace").partition(f"{_MARK}\n")[2].partition("\n")
        return read_processor(machine, cpuinfo)

    @property
    def processor_name(self) -> str:
        return self.processor.name

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        found = self.processor.architecture
        if harness.architecture not in (found, *found.also_runs):
            raise InvalidArgument(
                f"the target {harness.target} is {harness.architecture} code, but the processor {self.place} is "
                f"{found}; build for it with --target (`opkiln targets` lists them)"
            )
        program = harness.path.read_bytes()
        script = f"chmod +x payload && ./payload {len(program)} < payload"
        ended = self._shell(script, program + job, time_limit + GRACE_SECONDS)
        if ended.status == _CANNOT_EXECUTE:
            raise Error(
                f"the program could not be started {self.place}: {ended.errors.strip()}\n"
                "if the temporary folder there is mounted noexec, set TMPDIR on the device to another"
            )
        return ended

    @abstractmethod
    def _shell(self, script: str, payload: bytes, patience: float) -> ProcessExit:
        """Run a one-line script in a temporary folder that holds the file `payload`, or raise DeviceLost."""

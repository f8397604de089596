"""HOST:PORT, as users type it."""

from typing import NamedTuple

from opkiln.errors import InvalidArgument


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise InvalidArgument(f"{text!r} is not a tracker's address; give HOST:PORT, such as 127.0.0.1:9190")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

"""A compiled function, and its format in the cache."""

import json
from typing import NamedTuple, Self

EXTERNAL_SYMBOL_PREFIX = "symdescent:"  # marks the linker symbols that the loader resolves


class ObjectFile(NamedTuple):
    symbol: str
    signature: list[str | None]  # "int", "float", "pointer" or None: the result, then the arguments
    external_symbols: list[str]
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps([self.symbol, self.signature, self.external_symbols]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, entry: bytes) -> Self:
        header, code = entry.split(b"\n", 1)
        symbol, signature, external_symbols = json.loads(header)
        return cls(symbol, signature, external_symbols, code)

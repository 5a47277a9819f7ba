"""Typed messages and their JSON, for the connection and for a host's disk.

It does what dataclasses and pydantic would. Python 3.6 has neither, and each wrapper would load them.
"""

import json
from functools import lru_cache
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    FrozenSet,
    List,
    Tuple,
    Type,
    TypeVar,
    Union,
)

if TYPE_CHECKING:
    from typing import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


T = TypeVar("T")
M = TypeVar("M", bound="Message")
Reader = Callable[[Any, bytes], Any]


class BadMessage(ValueError):
    """A value has a field that its type lacks, lacks one that it needs, or is of another type."""


@dataclass_transform(kw_only_default=True)
class Message:
    """A record whose fields are its class's annotations."""

    def __init__(self, **values: Any) -> None:
        kind: type = type(self)
        types, required, containers = _fields(kind)
        if not required <= values.keys() <= types.keys():
            wrong = sorted(required.difference(values).union(values.keys() - types.keys()))
            raise BadMessage(f"{kind.__name__} lacks, or has no field for: {', '.join(wrong)}")
        for name in containers:
            if name not in values:
                values[name] = getattr(self, name).copy()
        vars(self).update(values)

    def __eq__(self, other: object) -> bool:
        kind: type = type(self)
        names = _fields(kind)[0]
        return type(other) is kind and all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # No values, since some are secrets.

    def copy(self: M) -> M:
        """One whose fields can be set without changing this one's."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def dump(value: Any) -> Tuple[bytes, bytes]:
    """Its JSON, and beside that the raw bytes of its `bytes` fields, such as logs."""
    blob = bytearray()

    def plain(part: Any) -> Any:
        if isinstance(part, bytes):
            blob.extend(part)
            return len(blob) - len(part), len(blob)
        return vars(part)

    return json.dumps(value, separators=(",", ":"), default=plain).encode(), bytes(blob)


def parse(kind: Type[T], value: Any, blob: bytes = b"") -> T:
    """What `dump` was given, from its loaded JSON. Raises BadMessage, for an unknown field too."""
    parsed: T = _reader(kind, True)(value, blob)  # type: ignore[arg-type]
    return parsed


def parse_stored(kind: Type[T], value: Any) -> T:
    """The same for a file, in which unknown fields are passed over: a later release may add some."""
    parsed: T = _reader(kind, False)(value, b"")  # type: ignore[arg-type]
    return parsed


@lru_cache(maxsize=None)
def _fields(kind: type) -> Tuple[Dict[str, Any], FrozenSet[str], List[str]]:
    """Their types, those with no default, and those whose default must be copied."""
    types: Dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if issubclass(base, Message):
            types.update(getattr(base, "__annotations__", {}))
    required = frozenset(name for name in types if not hasattr(kind, name))
    return types, required, [name for name in types if isinstance(getattr(kind, name, None), (list, dict))]


@lru_cache(maxsize=None)
def _reader(kind: Any, strict: bool) -> Reader:
    origin = getattr(kind, "__origin__", None)
    origin = getattr(origin, "__extra__", origin)  # In Python 3.6, that of List[int] is List.
    if origin is None:
        return _message_reader(kind, strict) if issubclass(kind, Message) else _scalar_reader(kind)
    first, last = _reader(kind.__args__[0], strict), _reader(kind.__args__[-1], strict)
    if origin is Union:  # Only as Optional.
        return lambda value, blob: None if value is None else first(value, blob)
    if origin is list:
        return lambda value, blob: [first(item, blob) for item in _expect(value, list)]
    if origin is tuple:  # Only as a pair.
        return lambda value, blob: (first(_pair(value)[0], blob), last(value[1], blob))
    key = kind.__args__[0]
    return lambda value, blob: {key(name): last(item, blob) for name, item in _expect(value, dict).items()}


def _message_reader(kind: type, strict: bool) -> Reader:
    readers = {name: _reader(each, strict) for name, each in _fields(kind)[0].items()}

    def read(value: Any, blob: bytes) -> Any:
        values = {}
        for name, item in _expect(value, dict).items():
            if name in readers:
                try:
                    values[name] = readers[name](item, blob)
                except BadMessage as error:
                    raise BadMessage(f"{kind.__name__}.{name}: {error}") from None
            elif strict:
                raise BadMessage(f"{kind.__name__} has no field {name}")
        return kind(**values)

    return read


def _scalar_reader(kind: type) -> Reader:
    if kind is bytes:
        return lambda value, blob: blob[slice(*_pair(value))]
    if kind is float:
        return lambda value, _: value if type(value) is int else _expect(value, float)
    return lambda value, _: _expect(value, kind)


def _pair(value: Any) -> Any:
    if len(_expect(value, list)) != 2:
        raise BadMessage(f"expected a pair, not {len(value)} items")
    return value


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise BadMessage(f"expected {kind.__name__}, not {type(value).__name__}")
    return value

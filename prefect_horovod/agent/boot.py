"""The first code to arrive: it reads the rest of the agent from standard input and runs it from memory."""

import gc
import marshal
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Dict, Optional

PACKAGE = "prefect_horovod_agent"
GREETING = b"prefect-horovod agent on "


def bytecode_tag() -> bytes:
    """Two interpreters with the same dialect can run each other's bytecode."""
    return f"{sys.implementation.cache_tag}-{sys.version_info.releaselevel}".encode()


class MemoryImporter:
    """Imports the agent's modules from their source or bytecode, by name."""

    def __init__(self, modules: Dict[str, Any]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:
        loader: Any = self
        is_package = any(other.startswith(name + ".") for other in self._modules)
        return ModuleSpec(name, loader, is_package=is_package) if name in self._modules else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        code = self._modules[module.__name__]
        exec(compile(code, module.__name__, "exec") if isinstance(code, bytes) else code, vars(module))


def main() -> None:
    sys.stdout.buffer.write(b"\n" + GREETING + bytecode_tag() + b"\n")
    sys.stdout.buffer.flush()
    gc.disable()  # Imports leave no garbage to look for.
    size = int(sys.stdin.buffer.readline())
    sys.meta_path.insert(0, MemoryImporter(marshal.loads(sys.stdin.buffer.read(size))))
    server = __import__(PACKAGE + ".server.main", fromlist=["serve"])
    gc.enable()
    server.serve()


if __name__ == "__main__":
    main()

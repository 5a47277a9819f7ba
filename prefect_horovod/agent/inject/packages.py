"""Says what the job's Python would import. It runs as `python -c SOURCE SCRIPT GPUS [DISTRIBUTION...]`.

Importing a framework takes seconds, so nothing is imported: it finds packages, reads their records, and asks
the dynamic loader which MPI library their extensions would get. It starts in a few milliseconds because it
uses only modules that are built in or already loaded. SCRIPT is a path, `-mMODULE` or empty.
"""

import _ast
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterator, List, Optional, Set

MARK = "prefect-horovod packages "
STACK = ("horovod", "mpi4py", "mxnet", "tensorflow", "torch", "gluonnlp", "numpy")
_MOST_MODULES = 50
_FINDS_ITS_OWN = (b"sys.path", b"sys.modules", b"addsitedir", b"pip install", b'"pip"', b"'pip'")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _list(folder: str) -> "List[str]":
    try:
        return sorted(os.listdir(folder or "."))
    except OSError:
        return []


def _find(module: str) -> "Optional[str]":
    """The file of a top-level module, "" if it has none, or None if there is no such module."""
    for finder in sys.meta_path:
        spec = finder.find_spec(module, None) if hasattr(finder, "find_spec") else None
        if spec:
            return (spec.origin or "") if spec.has_location else ""
    return None


def _distributions() -> "Dict[str, str]":
    versions: Dict[str, str] = {}
    for folder in sys.path:
        for entry in _list(folder):
            if entry.endswith((".dist-info", ".egg-info", ".egg")):
                name, _, rest = entry.rpartition(".")[0].partition("-")
                versions.setdefault(name.lower().replace("_", "-").replace(".", "-"), rest.split("-")[0])
    return versions


def _version(module: str, origin: str, distributions: "Dict[str, str]") -> str:
    """A package's own word comes first, since one on PYTHONPATH hides the one that pip recorded."""
    for path in (origin, os.path.join(os.path.dirname(origin), "version.py")):
        line = (b"\n" + _read(path)).partition(b"\n__version__ = ")[2].split(b"\n")[0].decode("latin-1")
        if line[:1] in ("'", '"') and line[1:2].isdigit():
            return line[1:].split(line[0])[0]
    builds = [module] + [
        name for name in distributions if name.startswith((module + "-cu", module + "-gpu", module + "-cpu"))
    ]
    return next((distributions[name] for name in builds if distributions.get(name)), "installed")


def _imported(statements: "List[Any]") -> "Iterator[str]":
    """A relative import keeps its dots."""
    for node in statements:
        if isinstance(node, _ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, _ast.ImportFrom):
            parent = "." * node.level + (node.module + "." if node.module else "")
            yield from (parent + alias.name for alias in node.names)


def _own_files(name: str, importer: str) -> "Iterator[str]":
    """The job's own files that importing `name` runs."""
    level = len(name) - len(name.lstrip("."))
    path = os.path.normpath(os.path.join(importer, *[".."] * level)) if level else sys.path[0]
    for part in name.lstrip(".").split("."):
        path = os.path.join(path, part)
        yield from filter(os.path.isfile, (path + "/__init__.py", path + ".py"))


def _is_third_party(module: str) -> bool:
    origin = "" if module in sys.modules or module in STACK else _find(module) or ""
    known = (os.path.dirname(os.__file__) + "/", os.path.abspath(sys.path[0]) + "/")
    return "-packages/" in origin or (bool(origin) and not os.path.abspath(origin).startswith(known))


def _nested(statements: "List[Any]") -> "Iterator[Any]":
    for node in statements:
        yield node
        for part in ("body", "orelse", "handlers", "finalbody"):
            yield from _nested(getattr(node, part, []))


def _imports(entries: "List[str]") -> "Dict[str, Any]":
    """`needs` are imported whatever happens, by these files and the job's own modules; `mentions` may be."""
    needs, mentions, alters_path = set(), set(), False
    files = [(path, True) for path in entries]
    for path, certain in files:
        source = _read(path)
        try:
            tree: Any = compile(source, path, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            if certain and not source.startswith(b"PK") and not path.endswith(".pyc"):
                return {"syntax_error": f"{path}, line {getattr(error, 'lineno', 1)}: {error.args[0]}"}
            continue
        alters_path = alters_path or any(sign in source for sign in _FINDS_ITS_OWN)
        always = set(_imported(tree.body)) if certain else set()
        names = set(_imported(list(_nested(tree.body))))
        needs |= always
        mentions |= names
        for name in sorted(names):
            for own in _own_files(name, path):
                if len(files) < _MOST_MODULES and own not in dict(files):
                    files.append((own, name in always))
    return {
        "needs": _of_the_stack(needs),
        "mentions": _of_the_stack(mentions),
        "missing": [module for module in _tops(needs) if module not in sys.modules and _find(module) is None],
        "alters_path": alters_path,
        "uses_libraries": len(files) == _MOST_MODULES or any(map(_is_third_party, _tops(mentions))),
    }


def _tops(names: "Set[str]") -> "List[str]":
    return sorted({name.split(".")[0] for name in names} - {""})


def _of_the_stack(names: "Set[str]") -> "List[str]":
    return sorted({".".join(name.split(".")[:3]) for name in names if name.split(".")[0] in STACK})


def _mpi_library(extension: str) -> "Optional[str]":
    """As this Python would load it, whose own search path counts: "" for none, None if we can't tell."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.dup2(writing, 1)
            os.chdir(os.path.dirname(extension))
            preload = os.environ.get("LD_PRELOAD", "") + " ./" + os.path.basename(extension)
            variables = dict(os.environ, LD_PRELOAD=preload, LD_TRACE_LOADED_OBJECTS="1")
            os.execve(sys.executable, [sys.executable, "-V"], variables)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        listing = os.fsdecode(pipe.read())
    os.waitpid(child, 0)
    for line in listing.splitlines():
        name, _, path = line.strip().partition(" => ")
        if name.split(".so")[0] in ("libmpi", "libmpich", "libmpi_ibm"):
            return name if path == "not found" else os.path.realpath(path.rpartition(" (")[0])
    return "" if os.path.basename(extension) in listing else None


def _extensions(folder: str, prefix: str) -> "List[str]":
    return [
        os.path.join(folder, name)
        for name in _list(folder)
        if name.startswith(prefix) and name.endswith(".so")
    ]


def _horovod(folder: str, has_gpus: bool) -> "Dict[str, Any]":
    built = {
        name: _extensions(os.path.join(folder, name), "mpi_lib") for name in ("mxnet", "torch", "tensorflow")
    }
    extension = next((found[0] for found in built.values() if found), None)
    return {
        "frameworks": [name for name in built if built[name]],
        "built_against": _read(os.path.join(folder, "metadata.json")).decode("latin-1")[:1000],
        "mpi": _mpi_library(extension) if extension else None,
        "nccl": _holds(extension, b"ncclAllReduce") if extension and has_gpus else None,
    }


def _holds(path: str, text: bytes) -> bool:
    import mmap

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


def _library_banner(path: str) -> str:
    """The standard allows this one call before MPI_Init."""
    import ctypes

    text = ctypes.create_string_buffer(1 << 16)
    ctypes.CDLL(path).MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    return text.value.decode("latin-1")[:200]


def _report(found: "Dict[str, Any]") -> None:
    print("\n" + MARK + marshal.dumps(found, 2).hex(), flush=True)


def main(script: str, gpus: str, *wanted: str) -> None:
    if script and not script.startswith("-m"):
        sys.path[:1] = [os.path.dirname(os.path.realpath(script))] + [p for p in sys.path[:1] if p]
    distributions = _distributions()
    origins = {module: _find(module) for module in STACK}
    versions = {name: _version(name, origin, distributions) for name, origin in origins.items() if origin}
    for name, version in distributions.items():
        if name in wanted or name.startswith(("nvidia-nccl", "nvidia-cuda-runtime")):
            versions.setdefault(name, version)
    found: Dict[str, Any] = {
        "version": "{}.{}.{}".format(*sys.version_info),
        "conda": next((p for p in (sys.prefix, sys.base_prefix) if os.path.isdir(p + "/conda-meta")), None),
        "packages": versions,
    }
    if script.startswith("-m"):
        own, module = list(_own_files(script[2:] + ".__main__", "")), script[2:].split(".")[0]
        missing = [module] if _find(module) is None else []
        found["imports"] = _imports(own) if own else {"missing": missing, "uses_libraries": True}
    elif os.path.isfile(script):
        found["imports"] = _imports([script])
    libraries = found["libraries"] = {}
    if origins["horovod"]:
        found["horovod"] = _horovod(os.path.dirname(origins["horovod"]), gpus != "0")
        libraries["horovod"] = found["horovod"].pop("mpi")
    # mpi4py's wheels have an extension for each MPI, and choose as they are imported: the trial judges those.
    extensions = _extensions(os.path.dirname(origins["mpi4py"]), "MPI.") if origins["mpi4py"] else []
    if len(extensions) == 1:
        libraries["mpi4py"] = _mpi_library(extensions[0])
    _report(found)
    paths = {path for path in libraries.values() if path and os.path.isabs(path)}
    if paths:
        _report(dict(found, banners={path: _library_banner(path) for path in paths}))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

"""Two rules for all of the source: `help()` explains every public argument, and an underscore means private."""

import ast
import inspect
import re
from pathlib import Path

import calibrant
from tests.test_promises import NAMES, named

SOURCE = Path(calibrant.__file__).parent
NAMES_OF_LIBRARIES = {"_repr_html_", "_replace", "_cache", "_apply_gate"}  # of Jupyter, Python, Numba and transformers


def help_text(path):
    """A constructor's arguments may be explained by its class."""
    item = named(path)
    return f"{inspect.getdoc(item)}\n{inspect.getdoc(item.__init__) if inspect.isclass(item) else ''}"


def is_explained(argument, text):
    """By a line such as "size: ..." or "low, high: ...", or in backticks within a sentence."""
    return re.search(rf"^\s*(\w+, )*\**{argument}(, \w+)*: \S|`{argument}`", text, re.MULTILINE)


def test_help_explains_every_public_argument():
    paths = {line.partition("(")[0] for line in NAMES if "(" in line}
    arguments = [(path, name) for path in paths for name in inspect.signature(named(path)).parameters if name != "self"]
    assert ("calibrant.quantize", "model") in arguments
    unexplained = [f"{path}({name})" for path, name in arguments if not is_explained(name, help_text(path))]
    assert not unexplained, " ".join(unexplained)


def defined_names(source):
    defined = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
    return defined


def foreign_private_names(source):
    """The underscore names that a module imports or takes from an object, and does not define itself."""
    used = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(names=aliases):
                used.update(alias.name for alias in aliases)
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    return private - defined_names(source) - NAMES_OF_LIBRARIES


def test_foreign_private_names_are_found():
    source = "from other import _a\nclass C:\n    def f(self, x):\n        self._own = x._b + x._own"
    assert foreign_private_names(source) == {"_a", "_b"}


def test_no_module_uses_anothers_underscore_names():
    """Names that no module of ours defines belong to a library, such as `torch._int_mm`, and are not meant here."""
    sources = {str(file.relative_to(SOURCE)): file.read_text(encoding="utf-8") for file in SOURCE.rglob("*.py")}
    ours = set().union(*map(defined_names, sources.values()))
    found = [f"{file}: {name}" for file, source in sources.items() for name in foreign_private_names(source) & ours]
    assert not found, ", ".join(sorted(found))

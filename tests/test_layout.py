"""The packages' order, which docs/architecture.md explains. Imports go one way."""

import ast
import graphlib

from tests.conftest import ROOT

# Each imports only from those before it.
ORDER = """
runtime.system runtime.format runtime.text runtime.executor runtime.scheduler runtime.placement runtime.constraints
runtime.engine runtime.compat runtime.bench runtime.server runtime.cluster runtime
aot.ollama_store aot.catalog aot.targets aot.compiler aot.progress aot.cache aot.architectures aot.quant
aot.checkpoint aot.kernels aot.ops aot.model aot.calibration aot.methods aot.build aot.export
ui.chat ui.terminal ui.web ui.commands ui.cli
""".split()  # noqa: SIM905
TOPS = ("runtime", "aot", "ui")


def imports():
    """Yield each pair of a module and a name of ours that it imports, inside functions too."""
    for path in (path for top in TOPS for path in (ROOT / top).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from ((module, name) for name in names if name.split(".")[0] in TOPS)


def rank(name):
    package = ".".join(name.split(".")[:2])
    is_public_api = package.startswith("runtime.") and not (ROOT / package.replace(".", "/")).is_dir()
    return ORDER.index("runtime" if is_public_api else package)


def test_no_package_imports_a_later_one():
    assert [(module, name) for module, name in imports() if rank(name) > rank(module)] == []


def test_the_methods_do_not_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter()
    for module, name in imports():
        importer, imported = module.split(".")[:3], name.split(".")[:3]
        if importer[:2] == imported[:2] == ["aot", "methods"] and importer != imported:
            order.add(importer[2], imported[2])
    assert set(order.static_order()) >= {"gptq", "experts"}  # A circle raises.


def test_few_files_are_loose():
    assert max(len(list((ROOT / top).glob("*.*"))) for top in TOPS) <= 8

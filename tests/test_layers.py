import ast
import graphlib

import pytest

from tests.processes import ROOT

LAYERS = """commands serving debiasing annotators training closed_form auditing features scoring checkpoints
    reporting evaluation corpus vae biases data model""".split()  # noqa: SIM905
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("card_hf/**/*.py")}


def imports(module):
    """Wherever they stand: inside functions and under `TYPE_CHECKING` too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(filter(None, [node.level and module.rsplit(".", node.level)[0], node.module]))
            found |= {package, *(f"{package}.{alias.name}" for alias in node.names)}
    return found & MODULES.keys()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = set(LAYERS[: LAYERS.index(layer)]) | {"api"}
    for module in (name for name in MODULES if name.startswith(f"card_hf.{layer}.")):
        assert not {name.split(".")[1] for name in imports(module)} & above, module


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: imports(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_every_folder_has_its_place_and_its_line_in_the_architecture_page():
    assert {path.parent.name for path in ROOT.glob("card_hf/*/__init__.py")} == set(LAYERS)
    page = (ROOT / "docs/architecture.md").read_text()
    assert sorted(LAYERS, key=lambda layer: page.index(f"| `{layer}/` |")) == LAYERS

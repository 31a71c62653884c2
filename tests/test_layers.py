import ast

import pytest

from tests.processes import ROOT

LAYERS = """cli jobs serving auditing debiasing annotators training features scoring vae biases data model
    options""".split()  # noqa: SIM905


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = {f"card_hf.{name}" for name in LAYERS[: LAYERS.index(layer)]}
    for path in (ROOT / "card_hf" / layer).rglob("*.py"):
        imported = {node.module for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)}
        assert not {".".join(module.split(".")[:2]) for module in imported} & above, path


def test_every_folder_has_its_place_and_its_line_in_the_architecture_page():
    assert {path.parent.name for path in ROOT.glob("card_hf/*/__init__.py")} == set(LAYERS)
    page = (ROOT / "docs/architecture.md").read_text()
    assert sorted(LAYERS, key=lambda layer: page.index(f"| `{layer}/` |")) == LAYERS

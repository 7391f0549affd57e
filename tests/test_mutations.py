import ast

import pytest

from helpers import ROOT
from mutations import MUTATIONS, apply_mutation


@pytest.mark.parametrize("name", MUTATIONS)
def test_every_mutation_still_applies(name):
    mutation = MUTATIONS[name]
    original = ast.parse((ROOT / f"{mutation.script}.py").read_text())
    assert ast.dump(ast.parse(apply_mutation(mutation))) != ast.dump(original)  # it changes code, not a comment
    assert (ROOT / f"tests/test_{mutation.tests}.py").exists()

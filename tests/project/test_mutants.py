"""The planted bugs keep up with the package, though only ``make mutants`` runs them."""

import ast

import pytest

from ..mutants import MUTANTS, ROOT, Mutant


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_a_bug_still_applies_and_changes_the_code(mutant):
    original = (ROOT / "aclasync" / mutant.module).read_text()
    assert ast.dump(ast.parse(mutant.applied(ROOT))) != ast.dump(ast.parse(original))


@pytest.mark.parametrize("old", ["no such text", "import"])
def test_text_that_is_missing_or_ambiguous_is_refused(old):
    with pytest.raises(LookupError, match="times"):
        Mutant("a bug", "_engine/dispatch.py", old, "").applied(ROOT)

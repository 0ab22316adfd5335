import pytest

from benchmarks.mutants import MUTANTS, ROOT


@pytest.mark.parametrize("name", MUTANTS)
def test_each_mutant_has_its_text_and_its_tests(name):
    tests, *changes = MUTANTS[name]
    source = (ROOT / name).read_text(encoding="utf-8")
    assert [old for old, _ in changes if old not in source] == []
    assert all((ROOT / path).is_file() for path in tests.split())

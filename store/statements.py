"""Which top-level statements of a project's modules can bear on which others."""

import ast
import re
from collections.abc import Collection, Mapping
from pathlib import Path

Statement = tuple[Path, ast.stmt]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


def statements_of(modules: Mapping[Path, bytes]) -> list[Statement]:
    """List each module's statements, without those of a script. An import is split into one for each name."""
    stems, found = {path.stem for path in modules}, list[Statement]()
    for path, code in modules.items():
        for node in ast.parse(code).body:
            if isinstance(node, ast.ImportFrom):
                names = list(node.names)
                # The module may have to run, even if none of those names is needed.
                if (stem := (node.module or "").rpartition(".")[2]) in stems:
                    names.append(ast.alias("__name__", f"_ran_{stem}"))
                found += [(path, ast.ImportFrom(node.module, [name], node.level)) for name in names]
            elif not (isinstance(node, ast.If) and not node.orelse and "__name__ ==" in ast.unparse(node.test)):
                found.append((path, node))
    return found


def with_all_that_matters(
    needed: Collection[Statement], loaded: Collection[str], statements: list[Statement]
) -> list[Statement]:
    """Add whatever defines or may change a name that is `loaded`, or that those `needed` mention.

    It may matter in a branch that no trial took.
    """
    defined = {own: _defined(own[1]) for own in statements}
    mentions = {own: _mentioned(own[1]) | {"*", own[0].stem, f"_ran_{own[0].stem}"} for own in statements}
    values = {name for own in statements if not isinstance(own[1], _IMPORTS) for name in defined[own]}

    def closure(kept: set[Statement]) -> tuple[set[Statement], set[str]]:
        while True:
            names = set().union(*(mentions[own] for own in kept))
            if kept >= (more := {own for own in statements if defined[own] & names}):
                return kept, names & values
            kept = kept | more

    touched = {own: closure({own})[1] for own in statements if _has_effect(own[1])}
    kept, names = closure({*needed, *(own for own in statements if not defined[own].isdisjoint(loaded))})
    while more := {own for own in touched if touched[own] & names} - kept:
        kept, names = closure(kept | more)
    return [own for own in statements if own in kept]


def _has_effect(node: ast.stmt) -> bool:
    """Whether it may do more than bind a name, as `SETTINGS.update(…)` or a decorator does."""
    if isinstance(node, _FUNCTIONS):
        return bool(node.decorator_list)
    if isinstance(node, ast.ClassDef):
        return bool(node.decorator_list or node.bases)
    return not isinstance(node, (ast.Assign, ast.AnnAssign, *_IMPORTS))


def _defined(node: ast.AST) -> set[str]:
    """The names that a statement binds, or stores into."""
    if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
        return {node.name}
    if isinstance(node, _IMPORTS):
        if getattr(node, "module", None) == "__future__":
            return {"*"}
        return {name for alias in node.names for name in (alias.asname or alias.name).split(".")}
    within = {name for child in ast.iter_child_nodes(node) for name in _defined(child)}
    # Keys are often put into the environment.
    if isinstance(getattr(node, "ctx", None), ast.Store) and "environ" not in (target := ast.unparse(node)):
        return {*re.findall(r"\w+", target)[:1], *within}
    return within


def _mentioned(node: ast.AST) -> set[str]:
    """The names of modules' members that it may read or change. A function's own variables are none."""
    names = {name for child in ast.iter_child_nodes(node) for name in _mentioned(child)}
    if isinstance(node, _FUNCTIONS):
        inner = [own for statement in node.body for own in ast.walk(statement)]
        own = {one.id for one in inner if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        shared = {name for one in inner if isinstance(one, ast.Global) for name in one.names}
        # `width = settings.width` has a variable and a member of one name.
        return names - (own - shared - {one.attr for one in inner if isinstance(one, ast.Attribute)})
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        return names
    key = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}.get(type(node))
    return names | {getattr(node, key)} if key else names

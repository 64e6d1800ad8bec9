"""Decides, without calling it, whether something that a config names makes an environment.

A config gives both a name and its arguments, so calling whatever it names would be `eval`.
"""

import ast
import inspect
import sys
import textwrap
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym


def is_env_class(candidate: object) -> bool:
    # Importing torchrl is slow and changes how processes start, so use it only if already loaded.
    torchrl_envs = sys.modules.get("torchrl.envs")
    bases = (gym.Env, torchrl_envs.EnvBase) if torchrl_envs else (gym.Env,)
    return isinstance(candidate, type) and issubclass(candidate, bases)


def is_factory(candidate: object, callers: tuple[object, ...] = ()) -> bool:
    """Return whether this is a Python function that is known to return an environment.

    Either its annotation says so, or all that it returns comes straight from a call of an
    environment's class, a wrapper, or another such function, as `gym.make` is.
    """
    if not inspect.isfunction(candidate) or candidate in callers:
        return False
    function = inspect.unwrap(candidate)
    if not inspect.isfunction(function):
        return False
    declared = function.__annotations__.get("return")
    if isinstance(declared, str):
        declared = _look_up(declared.strip("'\"").partition("[")[0], function.__globals__)
    if is_env_class(typing.get_origin(declared) or declared):
        return True
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return False
    if not isinstance(definition, ast.FunctionDef):
        return False
    local = function.__code__.co_varnames
    names = {name: value for name, value in function.__globals__.items() if name not in local}
    called = [
        _look_up(ast.unparse(each.func), names) if isinstance(each, ast.Call) else None
        for each in _returned(definition)
    ]
    return bool(called) and all(
        is_env_class(each) or is_factory(each, (*callers, candidate)) for each in called
    )


def _returned(definition: ast.FunctionDef) -> Iterator[ast.expr | None]:
    """Yield each returned expression or, for a variable, every one that is assigned to it."""
    nodes = list(_own_nodes(definition))
    for returned in (node.value for node in nodes if isinstance(node, ast.Return)):
        assigned = [
            node.value
            for node in nodes
            if isinstance(node, ast.Assign) and isinstance(returned, ast.Name)
            if returned.id in map(ast.unparse, node.targets)
        ]
        if assigned:
            yield from assigned
        else:
            yield returned


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a function's body, but not the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child
            yield from _own_nodes(child)


def _look_up(dotted: str, names: Mapping[str, Any]) -> object:
    """Follow a dotted name through modules. Return None for any other expression."""
    first, *rest = dotted.split(".")
    found = names.get(first)
    for name in rest:
        found = getattr(found, name, None) if inspect.ismodule(found) else None
    return found

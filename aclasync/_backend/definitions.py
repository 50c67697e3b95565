"""Finds the definitions of structs in a source, and the names of their members.

Names are all that is read here. Which definitions count after preprocessing, and each member's
place and type, only the compiler can tell. So a definition that is hard to read is left out.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

_MAX_NESTING = 16  # Braces that lie deeper than this in a definition are not looked into.

# Nothing here needs to be closed, which keeps the search linear.
_TOKEN = re.compile(
    r"""//(?:[^\n\\]+|\\\r?\n?)*|/\*.*?(?:\*/|\Z)"""
    r"""|"(?:[^"\\\n]+|\\.)*"?|'(?:[^'\\\n]+|\\.)*'?|\d\w*"""
    r"""|(\#(?:[^\n\\/]+|\\\r?\n?|//[^\n]*|/\*.*?(?:\*/|\Z)|/)*|\w+|[][(){};,=*])""",
    re.DOTALL,
)
_DEFINE = re.compile(r"#\s*define\s+(\w+)")
_CONDITIONAL = re.compile(r"#\s*(?:if|el|endif)")
_WORD = re.compile(r"[^\W\d]\w*")
_KEYWORDS = {"typedef", "struct", "union", "enum", "const", "volatile"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

# An item is a token, "(" or "[" for all that stands in those, or the list of the items in braces.
_Item: TypeAlias = "str | list[_Item]"


class MemberName(NamedTuple):
    name: str
    rank: int
    """How many pairs of brackets follow the name."""
    inner: Sequence[Line] | None
    """The body of a struct that is defined in the member's own declaration."""


Line: TypeAlias = MemberName | str
"""What a struct's body holds: members, and directives such as ``#if`` between them."""


class Definition(NamedTuple):
    """The definition of a struct, which ends at ``end`` in the text at position ``file``."""

    file: int
    end: int
    spelling: str
    body: Sequence[Line]


class _Statement(NamedTuple):
    """A statement that begins with ``typedef`` or ``struct``."""

    file: int
    end: int
    items: list[_Item]


def find_structs(texts: Sequence[str], type_names: Iterable[str]) -> list[Definition]:
    """Return the definitions of the structs that those types may be, then of those inside them."""
    wanted = deque(_WORD.findall(" ".join(type_names)))
    if not any("struct" in text for text in texts):
        return []
    macros: defaultdict[str, list[str]] = defaultdict(list)
    by_word: defaultdict[str, list[_Statement]] = defaultdict(list)
    for file, text in enumerate(texts):
        for statement in _statements(file, text, macros):
            for item in statement.items:
                if isinstance(item, str) and _WORD.fullmatch(item):
                    by_word[item].append(statement)
    found, seen_words, seen_ends = [], set(_KEYWORDS), set()
    while wanted:
        if (word := wanted.popleft()) in seen_words:
            continue
        seen_words.add(word)
        wanted += macros.get(word, ())
        for file, end, items in by_word[word]:
            if (file, end) not in seen_ends:
                seen_ends.add((file, end))
                wanted += _tokens_in(items)
                body, spelling = _body_of(items), _spelling_of(items, macros)
                if body is not None and spelling is not None:
                    found.append(Definition(file, end, spelling, list(_lines_of(body, macros))))
    return found


def _statements(file: int, text: str, macros: defaultdict[str, list[str]]) -> Iterator[_Statement]:
    """Yield the statements that may name or define a struct, and note the words of each macro."""
    stack: list[list[_Item]] = []  # It has the statement's items, and those of each open bracket.
    closers: list[str] = []
    for match in _TOKEN.finditer(text):
        if (token := match[1]) is None:
            continue
        if token[0] == "#":
            if defined := _DEFINE.match(token):
                macros[defined[1]] += _WORD.findall(token, defined.end())
            elif closers and _CONDITIONAL.match(token):
                stack[-1].append(token)
        elif not closers and _begins_statement(token, stack):
            stack = [[token]]
        elif not stack:
            continue
        elif token in _CLOSERS:
            stack.append([])
            closers.append(_CLOSERS[token])
        elif token in ")]}":
            if closers[-1:] != [token]:  # This `struct` was in a function's parameters, say.
                stack, closers = [], []
                continue
            inside, _ = stack.pop(), closers.pop()
            if token == "}" and len(stack) <= _MAX_NESTING:
                stack[-1].append(inside)
            elif token == ")" and stack[-1][-1:] == ["__attribute__"]:
                stack[-1].pop()
            else:
                stack[-1].append("[" if token == "]" else "(")
        elif token == ";" and not closers:
            yield _Statement(file, match.end(), stack.pop())
        else:
            stack[-1].append(token)


def _begins_statement(token: str, stack: Sequence[list[_Item]]) -> bool:
    """A function that returns a struct ends with no semicolon, so the next one must end it."""
    return token == "typedef" or (
        token == "struct" and not (stack and stack[0] in (["typedef"], ["typedef", "const"]))
    )


def _tokens_in(items: Iterable[_Item]) -> Iterator[str]:
    for item in items:
        yield from [item] if isinstance(item, str) else _tokens_in(item)


def _braces_in(items: Sequence[_Item]) -> int:
    """Return the position of the first braces, or the number of items if there are none."""
    return next((n for n, item in enumerate(items) if isinstance(item, list)), len(items))


def _body_of(items: Sequence[_Item]) -> list[_Item] | None:
    """Return what is in the braces, if they are a struct's, and not a function's or a value's."""
    position = _braces_in(items)
    head = items[:position]
    if position == len(items) or "struct" not in head or "=" in head or head[-1] == "(":
        return None
    body = items[position]
    assert isinstance(body, list)
    return body


def _spelling_of(items: Sequence[_Item], macros: Collection[str]) -> str | None:
    """Return a name of the struct. Macros beside its name are taken to stand for attributes."""
    position = _braces_in(items)
    if items[0] == "typedef":
        for declarator in _split(items[position + 1 :], ","):
            words = [item for item in _tokens_in(declarator) if item not in macros and item != "("]
            if len(words) == 1 and _WORD.fullmatch(words[0]):
                return words[0]
    tag = items[position - 1]
    return f"struct {tag}" if isinstance(tag, str) and _is_name(tag, macros) else None


def _lines_of(body: Sequence[_Item], macros: Collection[str]) -> Iterator[Line]:
    for declaration in _split(body, ";"):
        inner = _body_of(declaration)
        lines = None if inner is None else list(_lines_of(inner, macros))
        for declarator in _split(declaration, ","):
            rest = []
            for item in declarator:
                if isinstance(item, str) and item[0] == "#":
                    yield item
                else:
                    rest.append(item)
            rank = sum(1 for _ in itertools.takewhile("[".__eq__, map(str, reversed(rest))))
            name = rest[-1 - rank] if len(rest) > rank else None
            if isinstance(name, str) and _is_name(name, macros):
                yield MemberName(name, rank, None if "*" in rest else lines)


def _is_name(token: str, macros: Collection[str]) -> bool:
    return bool(_WORD.fullmatch(token)) and token not in macros and token not in _KEYWORDS


def _split(items: Iterable[_Item], separator: str) -> list[list[_Item]]:
    groups = itertools.groupby(items, lambda item: item == separator)
    return [list(group) for is_separator, group in groups if not is_separator]

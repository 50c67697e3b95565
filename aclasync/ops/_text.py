"""The syntax of the user's text: its tokens, its tree, and errors that point into it.

The tree has no comments, brackets or lines, so whatever Python would group otherwise than C is
refused here. Nothing in this module knows an operand's dtype.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from pycparser import c_ast, c_lexer, c_parser

from .. import BuildError, InvalidArgumentError
from ._types import COMPLEX_TYPES, TYPES

Node: TypeAlias = Any  # pycparser has no annotations.

# Compilers crash on a text that is long or deep enough.
_MAX_CHARACTERS = 100_000
_MAX_TOKENS = 5_000
_MAX_BRACKETS = 64
MAX_DEPTH = 128

COMPARISONS = frozenset(["<", "<=", ">", ">=", "==", "!="])
_TOKEN = re.compile(
    r"//[^\r\n]*|/\*(?:.*?\*/)?|0[xX](?:[pP][-+]|[\w.])*|\.?\d(?:[eE][-+]|[\w.])*|\w+"
    r"|\+\+|--|&&|\|\||\*\*|<%|%>|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|\S",
    re.ASCII | re.DOTALL,
)
_NUMBER = re.compile(r"\.?\d", re.ASCII)
_FORBIDDEN = re.compile(
    r"/\*|<%|%>|[^\w()\[\]{}.,;:?~!%^&*+=|<>/-]|return|goto|struct|union|enum|typedef|_Pragma",
    re.ASCII,
)
# No expression starts with two words, unless the second is one of these.
_PROSE = re.compile(r"//[ \t]*[A-Za-z]\w*[ \t]+(?!(?:if|else|and|or)\b)\w")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CONTROLS = frozenset(["if", "for", "while", "switch"])
_BITWISE = frozenset("&|^")
_SEPARATORS = frozenset([",", ";", "?", ":", "&&", "||", "else"])
_C_TYPES = frozenset(["char", "short", "int", "long", "float", "double"])
_TYPEDEFS = frozenset([*TYPES, *COMPLEX_TYPES, "size_t", "ptrdiff_t"]) - _C_TYPES
_QUALIFIERS = frozenset(["const", "signed", "unsigned"])
_KEYWORDS = _CONTROLS | _C_TYPES | _QUALIFIERS | {"else", "do", "case", "sizeof"}

_NOT_C = {
    "**": "C has no **: write pow(a, b), or a * a",
    "#": "'#' is not allowed: write a comment as /* ... */",
    "//": "// starts a comment in C: write floor_divide(a, b) to divide, or /* ... */ to comment",
}
PYTHON_WORDS = {
    "and": "write && for and",
    "or": "write || for or",
    "not": "write !(...) for not",
    "elif": "write else if (...) for elif",
    "is": "write == for is",
    "in": "C has no in: write for (int j = 0; j < n; j++), or a == 1 || a == 2",
    "pass": "write {} for pass",
}
NO_POINTERS = "the text cannot have pointers: assign to the name itself"


class Token(NamedTuple):
    word: str
    place: int
    ends_value: bool
    """Whether an operator could come next."""


class Text:
    """Statements or an expression. ``names`` are those of the operands."""

    def __init__(self, role: str, text: str, names: Collection[str]) -> None:
        self.role = role
        self.text = text
        self._names = names
        if len(text) > _MAX_CHARACTERS:
            raise self.too_large(f"{_MAX_CHARACTERS:,} characters")
        self._tokens = self._tokenize()

    # Tokens

    def _tokenize(self) -> list[Token]:
        tokens, last = [], Token("", 0, False)
        opened: list[tuple[Token, str]] = []  # Each open bracket has the word before it.
        for match in _TOKEN.finditer(self.text):
            word, place = match[0], match.start()
            if word.startswith("//"):
                if last.ends_value and not _PROSE.match(word):
                    raise self.error(_NOT_C["//"], place)
                continue
            if word.startswith("/*") and word != "/*":
                continue
            if word in _NOT_C or _FORBIDDEN.fullmatch(word):
                reason = _NOT_C.get(word, f"{word!r} is not allowed in the {self.role}")
                raise self.error(reason, place)
            if word in _KEYWORDS and word in self._names:
                raise self.error(f"{word} is a word of C: give the operand another name", place)
            self._check_type(last, word)
            ends_value = word.isidentifier() or bool(_NUMBER.match(word))
            ends_value &= not (word in _KEYWORDS or self._is_type(word))
            if word in _CLOSERS.values():
                if not opened or _CLOSERS[opened[-1][0].word] != word:
                    raise self.error(f"this {word!r} has no partner", place)
                ends_value = opened.pop()[1] not in _CONTROLS and word != "}"
            token = Token(word, place, ends_value)
            if word in _CLOSERS:
                opened.append((token, last.word))
            tokens.append(last := token)
            if len(tokens) > _MAX_TOKENS:
                raise self.too_large(f"{_MAX_TOKENS:,} names, numbers and signs")
            if len(opened) > _MAX_BRACKETS:
                raise self.too_large(f"{_MAX_BRACKETS} brackets within one another")
        if opened:
            raise self.error(f"this {opened[-1][0].word!r} is never closed", opened[-1][0].place)
        return tokens

    def _is_type(self, word: str) -> bool:
        return word in _C_TYPES or (word in _TYPEDEFS and word not in self._names)

    def _check_type(self, token: Token, following: str) -> None:
        """Allow plain types alone. pycparser 3 takes exponential time on nests of the others."""
        if following in ("(", "*", "[") and (
            self._is_type(token.word) or token.word in _QUALIFIERS
        ):
            reasons = {
                "(": f"write ({token.word})(x) for {token.word}(x)",
                "*": NO_POINTERS,
                "[": f"declare an array as {token.word} name[size]",
            }
            raise self.error(reasons[following], token.place)

    def _check_grouping(self) -> None:
        """Refuse a comparison that shares its brackets with an operator that Python ranks apart."""
        levels: list[set[str]] = [set()]  # Each has the operators since its last separator.
        for word, place, _ in self._tokens:
            seen = levels[-1]
            is_comparison = word in COMPARISONS
            if word in _CLOSERS:
                levels.append(set())
            elif word in _CLOSERS.values():
                levels.pop()
            elif word in _SEPARATORS or (word.endswith("=") and not is_comparison):
                seen.clear()
            elif is_comparison and seen & COMPARISONS:
                raise self.error("C does not chain comparisons: write a < b && b < c", place)
            elif (is_comparison and seen & _BITWISE) or (word in _BITWISE and seen & COMPARISONS):
                raise self.error(
                    "C compares before it applies &, | or ^, and Python after: add brackets, as "
                    "in (a & b) == c or (a < b) & (c < d)",
                    place,
                )
            elif (is_comparison or word in _BITWISE) and "!" in seen:
                raise self.error(
                    f"! applies to less than Python's not: write !(a {word} b) or (!a) {word} b",
                    place,
                )
            else:
                seen.add(word)

    # The tree

    def parse(self) -> list[Node]:
        """Return the statements. The last needs no semicolon."""
        # Each token gets a line of its own, so that a node's line leads back to its token. The
        # parser sees every number as 0, since Python's forms of numbers are allowed too.
        words = ["0" if _NUMBER.match(word) else word for word, _, _ in self._tokens]
        typedefs = [f"typedef int {word};" for word in _TYPEDEFS & {*words} - {*self._names}]
        lines = [" ".join(typedefs) + "void acl_text(void) {", *words, "; }"]
        parser = c_parser.CParser(lexer=_Lexer)
        try:
            statements: list[Node] = parser.parse("\n".join(lines)).ext[-1].body.block_items
        except c_parser.ParseError:
            raise self._python_syntax() or self._syntax_error(parser.clex.line) from None
        except RecursionError:
            raise self.too_deep() from None
        self._check_grouping()
        self._check_tree(statements)
        return statements

    def _python_syntax(self) -> InvalidArgumentError | None:
        """Find Python in a text that is not C."""
        last, colons = Token("", 0, False), 0
        for token in self._tokens:
            word, reason = token.word, None
            colons += (word in ("?", "case", "default")) - (word == ":")
            is_name = word.isidentifier()
            if word in PYTHON_WORDS and word not in self._names:
                reason = PYTHON_WORDS[word]
            elif last.ends_value and is_name and "\n" in self.text[last.place : token.place]:
                reason = "a line's end does not end a statement in C: write ; before this"
            elif last.ends_value and word == "if":
                reason = "write c ? a : b for a if c else b"
            elif colons < 0:
                reason = "C has no slices, and writes a block as if (c) { ...; } else { ...; }"
            if reason:
                return self.error(reason, token.place)
            last = token
        return None

    def _syntax_error(self, line: int) -> BuildError:
        token = self._token_at(line)
        found = repr(token.word) if token.word else "the end"
        return self.compile_error(f"C does not expect {found} here", token.place)

    def _check_tree(self, statements: list[Node]) -> None:
        self._check_indentation(statements)
        pending = [(statement, 1) for statement in statements]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise self.too_deep()
            if isinstance(node, c_ast.Compound):
                self._check_indentation(node.block_items or [])
            for body in _bodies(node):
                if isinstance(body, c_ast.EmptyStatement):
                    raise self.error("this controls nothing: remove the ;", self.place(node))
            if isinstance(node, c_ast.If) and any(
                isinstance(inner, c_ast.If) and inner.iffalse for inner in _unbraced(node.iftrue)
            ):
                reason = "C gives an else to the nearest if, whatever its indentation: add braces"
                raise self.error(reason, self.place(node))
            # A run such as a + b - c is followed by a loop, and so adds no depth.
            pending += [(child, depth + (name != "left")) for name, child in node.children()]

    def _check_indentation(self, statements: list[Node]) -> None:
        for statement, following in itertools.pairwise(statements):
            *controls, body = _unbraced(statement)
            if not controls or isinstance(body, c_ast.Compound):
                continue
            if isinstance(following, c_ast.EmptyStatement):
                continue
            if self._indent(controls[-1]) < self._indent(body) <= self._indent(following):
                reason = "indentation does not make a block in C: put { } around its statements"
                raise self.error(reason, self.place(following))

    def _indent(self, node: Node) -> int:
        place = self.place(node)
        line = self.text[self.text.rfind("\n", 0, place) + 1 : place]
        return len(line) - len(line.lstrip())

    # Places and errors

    def _token_at(self, line: int) -> Token:
        if 0 <= line - 2 < len(self._tokens):
            return self._tokens[line - 2]
        return Token("", len(self.text.rstrip()), False)

    def word(self, node: Node) -> str:
        """Return a number as the user wrote it."""
        return self._token_at(node.coord.line).word

    def place(self, node: Node) -> int:
        """Return the index in the text at which ``node`` starts."""
        return self._token_at(node.coord.line if node.coord else 0).place

    def find(self, name: str) -> int | None:
        return next((token.place for token in self._tokens if token.word == name), None)

    def too_large(self, limit: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the {self.role} can have at most {limit}: make several calls, or build() a kernel"
        )

    def too_deep(self) -> InvalidArgumentError:
        return self.too_large(f"{MAX_DEPTH} operations, branches and loops within one another")

    def error(self, reason: str, place: int | None = None) -> InvalidArgumentError:
        return InvalidArgumentError(f"{reason}:\n{self.show(place)}")

    def compile_error(self, reason: str, place: int) -> BuildError:
        """Return the error for what is not C at all, with a log such as a compiler writes."""
        lines = self.text[:place].split("\n")
        log = f"<{self.role}>:{len(lines)}:{len(lines[-1]) + 1}: error: {reason}"
        return BuildError(f"cannot compile the {self.role}:\n{self.show(place)}\n{log}", log)

    def show(self, place: int | None = None) -> str:
        """Return the text, indented, with a caret under the character at ``place``."""
        lines = self.text.split("\n")
        if place is not None:
            before = self.text[:place].split("\n")
            lines.insert(len(before), re.sub(r"[^\t]", " ", before[-1]) + "^")
        return "\n".join(f"    {line}" for line in lines)


class _Lexer(c_lexer.CLexer):  # type: ignore[misc]
    """It knows how far the parser got, which some of pycparser 3's errors do not say."""

    line = 0

    def token(self) -> Any:
        if token := super().token():
            self.line = token.lineno
        return token


def _bodies(node: Node) -> list[Node]:
    """Return the statements that a branch or a loop controls."""
    if isinstance(node, c_ast.If):
        return [node.iftrue, node.iffalse] if node.iffalse else [node.iftrue]
    return [node.stmt] if isinstance(node, (c_ast.For, c_ast.While)) else []


def _unbraced(node: Node) -> Iterator[Node]:
    """Yield a statement, the last one that it controls, the last that this controls, and so on."""
    yield node
    while bodies := _bodies(node):
        yield (node := bodies[-1])

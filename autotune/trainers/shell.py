"""Splits shell text into commands and assignments, with `shlex`. Nothing is expanded and nothing is run.

A full Bash parser would refuse what people paste: prompts, sentences and `<placeholders>` around a command.
"""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from autotune.errors import InputError

MAX_WORD = 2**17  # Linux's limit for one argument; shlex takes quadratic time in a word's length

_EXPANSION = r"\$\{[^}\n]{0,200}\}+ | \$\((?:[^()]|\([^()]*\))*\) | \$\w+ | \$[@*({] | `[^`]*`"
_WORD_START = r"(?<![^\s;&|()<>])(?<!\\.)"
# The syntax that shlex lacks. Quotes and escapes are matched so that nothing inside them is.
_SYNTAX = re.compile(
    rf"""
      (?P<blank>
          [^\S\n]+
        | \\[^\S\n]*(?:\#.*)?\n(?:[^\S\n]*\#.*\n)*  # a continuation, with any comments after it
        | {_WORD_START}\#.*                         # a comment
        | >(?=[^\S\n]*\\\s+--)                      # the end of a <placeholder>, before the next line's flag
      )
    | (?P<home> {_WORD_START}~(?=/) )
    | (?P<operator> (?:&|(?<!\S)\d)?[<>]+&? | && | \|\| | [\n;&|()] )
    | (?P<expansion> {_EXPANSION} )
    | (?P<unquoted> [^\s;&|()<>'"\\$`]+ )
    | '[^']*' | \\. | "(?P<double> (?:[^"\\]|\\[\s\S])* )" | (?P<unclosed> ['"] )
    """,
    re.VERBOSE,
)
_IN_DOUBLE_QUOTES = re.compile(rf"""\\\n | \\([$`"\\]) | ({_EXPANSION})""", re.VERBOSE)
_FILE_PATTERN = re.compile(r"/[^/*]*\*|\*[./]|\{\d+\.\.\d+\}")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
# The keywords that can start a command, and how each changes the depth of nesting.
_NESTING = {"if": 1, "for": 1, "while": 1, "until": 1, "case": 1, "{": 1, "then": 0, "else": 0, "do": 0}
_NESTING |= {"fi": -1, "done": -1, "esac": -1, "}": -1}
# shlex forgets what was quoted, so these tell an operator from `';'` and a variable from `'$x'`.
_OPERATOR_MARK, _EXPANSION_MARK = "\ud800", "\ud801"  # lone surrogates, which no decoded text holds


class Word(NamedTuple):
    text: str
    unexpanded: tuple[str, ...] = ()  # the variables, commands and patterns that a shell would fill in


class Assignment(NamedTuple):
    """An assignment such as `NAME=(words)`, `NAME="words"` or `NAME+=(words)`."""

    name: str
    words: list[Word]
    appends: bool
    conditional: bool  # inside a branch, a loop or a function


Statement = list[Word] | Assignment


def statements(text: str) -> list[Statement]:
    found: list[Statement] = []
    words: list[Word] = []
    depth, after_and_or = 0, False
    tokens = iter(_tokens(text))
    for token in tokens:
        conditional = depth > 0 or after_and_or
        if isinstance(token, Word):
            if not words and token.text in _NESTING:
                depth += _NESTING[token.text]
            else:
                words.append(token)
            continue
        if token == "(" and words and (array := re.fullmatch(r"(\w+)(\+?)=", words[-1].text)):
            found.append(Assignment(array[1], _array_items(array[1], tokens), bool(array[2]), conditional))
        elif words:
            found.append(_string_assignment(words, conditional) or words)
        words, after_and_or = [], token in ("&&", "||")
    return found


def looks_unexpanded(word: str) -> bool:
    """Says whether the word holds a variable, a command or a file pattern that a shell would fill in."""
    return bool(re.search(_EXPANSION, word, re.VERBOSE) or _FILE_PATTERN.search(word))


def split(word: Word) -> list[Word]:
    """Splits a quoted string into words, as an unquoted `$STRING` would."""
    return [token for token in _tokens(word.text) if isinstance(token, Word)]


def _array_items(name: str, tokens: Iterator[Word | str]) -> list[Word]:
    items = []
    for token in tokens:
        if isinstance(token, Word):
            items.append(token)
        elif token == ")":
            return items
    raise InputError(f"The array {name} has no closing bracket.")


def _string_assignment(words: list[Word], conditional: bool) -> Assignment | None:
    *before, last = words
    match = _ASSIGNMENT.fullmatch(last.text)
    if not match or [word.text for word in before] not in ([], ["export"], ["local"]):
        return None
    is_list = re.search(r"(^|\s)--\w|^[\s$\w{}]*$", match[3])  # of flags, or of other lists
    value = Word(match[3], last.unexpanded)
    return Assignment(match[1], split(value) if is_list else [value], bool(match[2]), conditional)


def _tokens(text: str) -> list[Word | str]:
    """Returns the words, with the operators between commands as plain strings. Leaves out redirections."""
    tokens: list[Word | str] = []
    is_file_name = False
    if max(map(len, text.split()), default=0) > MAX_WORD:
        raise InputError(f"It has a word of over {MAX_WORD:,} characters, so it is no list of arguments.")
    for token in shlex.split(_SYNTAX.sub(_for_shlex, text + "\n\n")):
        is_redirection = token.startswith(_OPERATOR_MARK) and ("<" in token or ">" in token)
        if token.startswith(_OPERATOR_MARK):
            if not is_redirection:
                tokens.append(token.removeprefix(_OPERATOR_MARK))
        elif not is_file_name:
            parts = token.split(_EXPANSION_MARK)
            tokens.append(Word("".join(parts), unexpanded=tuple(parts[1::2])))
        elif token.startswith("--"):
            raise InputError(f"A `<` or `>` before {token} makes it a file name. Quote that value.")
        is_file_name = is_redirection
    return tokens


def _for_shlex(match: re.Match[str]) -> str:
    """Blanks comments and continuations, and marks operators and expansions."""
    text = match[0]
    if match["blank"]:
        return " "
    if match["operator"]:
        return f" '{_OPERATOR_MARK}{text}' "
    if match["expansion"] or (match["unquoted"] and _FILE_PATTERN.search(text)):
        return shlex.quote(_marked(text))
    if match["double"]:
        return shlex.quote(_IN_DOUBLE_QUOTES.sub(lambda m: m[1] or _marked(m[2]), match["double"]))
    if match["unclosed"]:
        line = match.string.count("\n", 0, match.start()) + 1
        raise InputError(f"The quote on line {line} is never closed.")
    if match["home"]:  # an export quotes every word, so no later shell would expand it
        return shlex.quote(os.path.expanduser(text))  # noqa: PTH111
    return text


def _marked(expansion: str | None) -> str:
    return f"{_EXPANSION_MARK}{expansion}{_EXPANSION_MARK}" if expansion else ""

"""tree-sitter's grammar of bash, with the few forms that it misreads rewritten first."""

import itertools
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

# A comment between the lines of a continued command.
INLINE_COMMENT = r"`#[^`\n]*`"
_LANGUAGE = Language(tree_sitter_bash.language())
_WITH_ASSIGNMENTS = Query(_LANGUAGE, "(command (variable_assignment)) @command")
_PASSES = 10


def _blanks_between_assignments(root: Node, text: bytes | bytearray) -> Iterator[int]:
    """Offsets of the blanks on lines of only assignments, which the grammar would join to the next line's command."""
    for command in QueryCursor(_WITH_ASSIGNMENTS).captures(root).get("command", []):
        blanks: list[int] = []
        for before, after in itertools.pairwise(command.children):
            if before.type != "variable_assignment":
                break
            if after.type == "comment" or re.search(rb"(?<!\\)\n", text[before.end_byte : after.start_byte]):
                yield from blanks
                blanks = []
            else:
                blanks.append(before.end_byte)


def parse(text: str) -> Node:
    """Every rewriting keeps the length, and a character is one byte, so the nodes' offsets are those of `text`."""
    text = re.sub(r"[^\x01-\x7f]", "x", text)
    # A backslash before a blank line would join the next command to this one.
    text = re.sub(rf"{INLINE_COMMENT}|(?<= )\\(?=\n[ \t]*\n)", lambda match: " " * len(match[0]), text)
    content = bytearray(f"{text}\n".encode())
    for _ in range(_PASSES):
        root = Parser(_LANGUAGE).parse(bytes(content)).root_node
        if not (blanks := list(_blanks_between_assignments(root, content))):
            break
        for place in blanks:
            content[place] = ord(";")
    return root

"""The shell's integer arithmetic. tree-sitter's grammar does not give its operators bash's precedence."""

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"\s*(\d\w*(?:#\w+)?|[A-Za-z_]\w*|\*\*|<<|>>|[<>=!]=|&&|\|\||\S)")


def _divided(left: int, right: int) -> int:
    """Towards zero, as in C."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("a negative exponent")
    return pow(base, exponent, 2**64)


# From the loosest to the tightest.
_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divided, "%": lambda left, right: left - right * _divided(left, right)},
    {"**": _power},
)
_BINARY = {sign: (level, function) for level, signs in enumerate(_LEVELS) for sign, function in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _number(token: str) -> int:
    base, has_base, digits = token.partition("#")
    if has_base:
        return int(digits, int(base))
    return int(token, 16 if token[:2].lower() == "0x" else 8 if token[0] == "0" else 10)


def calculate(expression: str, value_of: Callable[[str], int]) -> int:
    """Raises ValueError or ZeroDivisionError where bash would complain, and for an assignment."""
    tokens = _TOKEN.findall(expression)[::-1]

    def take(expected: str = "") -> str:
        if not tokens or (expected and tokens[-1] != expected):
            raise ValueError(expression)
        return tokens.pop()

    def operand() -> int:
        token = take()
        if token in _UNARY:
            return _wrapped(_UNARY[token](operand()))
        if token == "(":
            value = whole()
            take(")")
            return value
        return value_of(token) if token.isidentifier() else _wrapped(_number(token))

    def binary(least: int) -> int:
        value = operand()
        while tokens and tokens[-1] in _BINARY and _BINARY[tokens[-1]][0] >= least:
            level, function = _BINARY[sign := take()]
            value = _wrapped(function(value, binary(level + (sign != "**"))))
        return value

    def whole() -> int:
        value = binary(0)
        if tokens[-1:] != ["?"]:
            return value
        take()
        if_true = whole()
        take(":")
        if_false = whole()
        return if_true if value else if_false

    result = whole() if tokens else 0
    if tokens or re.search(r"\w\s*(\+\+|--)\s*($|\))|^\s*(\+\+|--)\s*[A-Za-z_]", expression):
        raise ValueError(expression)
    return result

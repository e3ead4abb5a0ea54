"""The parts of a spreadsheet's number format that carry meaning: percent signs, leading zeros, currencies and units.

A number is never rounded. The text is hashed into replay keys, so do not change it.
"""

import functools
import re
from decimal import Context, Decimal

#: A quoted string, a bracketed colour, currency or condition, an escaped or padding character, or any other character.
_TOKEN_PATTERN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|.')
_DIGIT_PLACEHOLDERS = ("0", "#", "?")
#: Matches a condition, an exponent, a fraction, or a comma that divides by 1,000, in a code without its literals.
_UNSUPPORTED_PATTERN = re.compile(r"[<>=/]|[Ee][+-]|[0#?],(?![0#?])")
#: Stands for a digit placeholder in a mask, in which a literal may itself be a digit.
_DIGIT = "\0"
#: Holds every digit of a float, whatever precision the user's code has set.
_DECIMAL_CONTEXT = Context(prec=17)


def format_number(number: float, code: str = "") -> str:
    """Return every digit of `number`, with the percent sign, leading zeros and literals of the format `code`."""
    mask = _parse_mask(code, is_negative=number < 0) if code else None
    if mask is None:
        return repr(number).removesuffix(".0")  # A workbook stores every number as a float.
    literals, min_digit_count, exponent = mask
    magnitude = Decimal(repr(abs(number))).scaleb(exponent, _DECIMAL_CONTEXT).normalize(_DECIMAL_CONTEXT)
    digits, point, fraction = f"{magnitude:f}".partition(".")
    digits = digits.zfill(min_digit_count)
    prefix, *separators, suffix = literals
    text = point + fraction + suffix
    for separator in reversed(separators):
        text = separator + digits[-1:] + text
        digits = digits[:-1]
    return ("-" if number < 0 else "") + prefix + digits + text


def changes_numbers(code: str) -> bool:
    """Return whether the format `code` adds anything to a stored number."""
    return any(format_number(number, code) != format_number(number) for number in (1.0, -1.0))


@functools.lru_cache
def _parse_mask(code: str, *, is_negative: bool) -> tuple[list[str], int, int] | None:
    """Return the literals around the integer digits, the minimum digit count, and the power of ten to multiply by.

    Return None if `code` has no digit placeholder, or matches `_UNSUPPORTED_PATTERN`.
    """
    sections: list[list[str]] = [[]]
    for token in _TOKEN_PATTERN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append("#" if token.lower() == "general" else token)
    tokens = sections[1] if is_negative and len(sections) > 1 else sections[0]
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    integer_tokens = tokens[:point_index]
    mask = "".join(_DIGIT if token in _DIGIT_PLACEHOLDERS else _read_literal(token) for token in integer_tokens)
    if _DIGIT not in mask or _UNSUPPORTED_PATTERN.search(re.sub(r'"[^"]*"|\\.', "", code)):
        return None
    mask += "".join(map(_read_literal, tokens[point_index:]))
    if is_negative and len(sections) > 1:  # `format_number` writes the sign, which a format may show only by a colour.
        mask = re.sub(r"[-\u2212()]", "", mask)
    return mask.strip().split(_DIGIT), integer_tokens.count("0"), 2 * tokens.count("%")


def _read_literal(token: str) -> str:
    """Return the text that `token` displays, or "" for a placeholder, a separator, a colour or padding."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]  # A locale code follows the currency.
    if token[0] in "0#?,.[_*":
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')

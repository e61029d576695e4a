"""Names, counts and tables as text for a terminal, or as HTML for a notebook."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

Rows = Iterable[Sequence[object]]

#: What a `repr` may take. `str` gives everything.
_MOST_LINES, _MOST_ROWS, _LONGEST = 40, 500, 200


def printable(name: str) -> str:
    """A name from a file, with whatever a terminal would act on written as an escape."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def shortened(text: str, most: int = _LONGEST) -> str:
    """Printable, and without its middle if it is too long: names tend to differ at their ends."""
    text = printable(text)
    if len(text) <= most:
        return text
    return f"{text[: (most - 2) // 2]}...{text[-((most - 3) // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def bounded(head: str, lines: Sequence[str], most: int = _MOST_LINES) -> str:
    """A heading over some indented lines, of which a middle part is left out if they are many."""
    if len(lines) > most:
        end = most // 2
        lines = [*lines[:end], f"... {len(lines) - 2 * end:,} more lines", *lines[-end:]]
    return "\n  ".join(map(shortened, [head, *lines]))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _counts(header: Sequence[str], body: Sequence[Sequence[object]]) -> list[bool]:
    return [any(isinstance(row[i], int) for row in body) for i in range(len(header))]


def table_lines(header: Sequence[str], rows: Rows) -> list[str]:
    """Aligned columns, counts to the right; without rows, nothing."""
    if not (body := list(rows)):
        return []
    counts, lines = _counts(header, body), [list(map(_cell, row)) for row in (header, *body)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])

    def aligned(line: list[str]) -> str:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        cells = zip(line, gaps, counts, strict=True)
        return "  ".join(gap + c if right else c + gap for c, gap, right in cells).rstrip()

    return list(map(aligned, lines))


def html_table(head: str, header: Sequence[str], rows: Rows, opened: bool = True) -> str:
    """A heading that opens into a table. A long table starts closed."""
    from html import escape

    body, head = list(rows), escape(shortened(head, 2 * _LONGEST))
    if not body:
        return f"<p>{head}</p>"
    sides = ["right" if count else "left" for count in _counts(header, body)]

    def line(tag: str, row: Sequence[object]) -> str:
        cells = (
            f'<{tag} style="text-align:{side};white-space:pre">{escape(shortened(text))}</{tag}>'
            for text, side in zip(map(_cell, row), sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    lines = [line("th", header), *(line("td", row) for row in body[:_MOST_ROWS])]
    if len(body) > _MOST_ROWS:
        lines.append(f'<tr><td colspan="{len(header)}">{len(body) - _MOST_ROWS:,} more</td></tr>')
    start = "<details open>" if opened and len(body) <= _MOST_LINES else "<details>"
    return f"{start}<summary>{head}</summary><table>{''.join(lines)}</table></details>"

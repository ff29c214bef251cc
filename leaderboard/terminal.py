"""Printing text that comes from other machines: names, flags and server messages stay plain text."""

from collections.abc import Iterable, Sequence

import click


def plain(text: str) -> str:
    """One line, with control characters spelled out so that they cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.expandtabs().splitlines()))


def say(text: str, *, err: bool = False) -> None:
    click.echo(plain_lines(text), err=err)


def warn(text: str) -> None:
    say(f"Warning: {text}", err=True)


def figure(value: float | None, form: str = "{:.1f}") -> str:
    return "-" if value is None else form.format(value)


def print_table(headers: Sequence[str], lines: Iterable[Sequence[str]], text_columns: Iterable[str]) -> None:
    """Columns are aligned right, except those named in `text_columns`."""
    from tabulate import tabulate

    left = set(text_columns)
    if cells := [[plain(cell) for cell in line] for line in lines]:
        alignment = ["left" if header in left else "right" for header in headers]
        click.echo(tabulate(cells, list(map(plain, headers)), disable_numparse=True, colalign=alignment))

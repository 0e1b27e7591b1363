"""What the report's figures share: a style, colours, labels, and the ways to save them."""

import io
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, NullFormatter

STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's value is a $.
    "svg.hashsalt": "jaxformer",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
WIDTH = 8
MOST_COLOURS = 12  # More lines than this cannot be told apart.


def colour(index: int) -> Any:
    return mpl.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def short(label: str, lines: int = 2) -> str:
    """A leading underscore would hide a legend's entry."""
    text = textwrap.fill(
        "".join(char if char.isprintable() else " " for char in label), 56, max_lines=lines, placeholder="…"
    )
    return f" {text}" if text.startswith("_") else text


def with_legend(height: float, labels: Iterable[str]) -> Figure:
    """Its legend gives each label the colour of its place."""
    texts = list(map(short, labels))
    lines = -(-len(texts) // 2) * max((text.count("\n") + 1 for text in texts), default=1)
    figure = Figure((WIDTH, height + 0.19 * lines), layout="constrained")
    handles = [mpl.lines.Line2D([], [], color=colour(index), linewidth=2) for index in range(len(texts))]
    figure.legend(handles, texts, loc="outside lower center", ncols=2, frameon=False)
    return figure


def logarithmic(axes: Any, counts: bool) -> None:
    """Makes the horizontal axis logarithmic, with plain labels: the usual ones need mathtext, which is off."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high < 20 * low else (1, 3) if high < 300 * low else (1,))
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if counts else FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())


@mpl.rc_context(STYLE)
def svg(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


@mpl.rc_context(STYLE)
def pdf(figures: Iterable[Figure]) -> bytes:
    """One page for each figure."""
    content = io.BytesIO()
    with PdfPages(content, metadata={"CreationDate": None}) as pages:
        for figure in figures:
            pages.savefig(figure)
    return content.getvalue()

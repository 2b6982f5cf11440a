"""Runs in each Python kernel: adds a frame's data and a figure's chart to what is displayed."""

import json
from typing import Any

import matplotlib.pyplot as plt
import pandas
from e2b_charts import chart_figure_to_dict
from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure


def plain(value: Any) -> Any:
    def convert(other: Any) -> Any:
        return other.isoformat() if hasattr(other, "isoformat") else str(other)

    return json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None)


def data_of(frame: Any) -> Any:
    return plain({str(name): column.tolist() for name, column in frame.items()})


def chart_of(figure: Any) -> Any:
    try:
        return plain(chart_figure_to_dict(figure)) or None
    except Exception:  # noqa: BLE001  The picture is still worth having.
        return None


def install() -> None:
    # The first figure loads fonts and the inline backend, which resets how figures are displayed.
    plt.figure().canvas.draw()
    plt.close("all")
    formatter = get_ipython().display_formatter
    for name, kind, describe in [("data", pandas.DataFrame, data_of), ("chart", Figure, chart_of)]:
        added = BaseFormatter(parent=formatter, format_type=f"application/vnd.e2b.{name}+json")
        added.print_method, added._return_type = f"_repr_e2b_{name}_", dict
        added.for_type(kind, describe)
        formatter.formatters[added.format_type] = added

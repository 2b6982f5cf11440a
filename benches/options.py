"""The command line of a benchmark that is made of rows."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path

RELEASE = Path(__file__).resolve().parent.parent / "target/release"


def parse_options(
    about: str | None, rows: Collection[str], counts: list[tuple[str, int, str]]
) -> argparse.Namespace:
    """Each of `counts` is a flag, its default and its meaning."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", default=list(rows), help="which figures to measure")
    parser.add_argument("--programs", type=Path, default=RELEASE, help="the folder of aenv's programs")
    for flag, default, meaning in counts:
        parser.add_argument(f"--{flag}", type=int, default=default, help=meaning)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(rows)}")
    if os.geteuid() != 0:
        parser.error("running VMs and devices needs root")
    return options

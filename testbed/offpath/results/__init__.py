"""Samples, and all that is made from them: estimates, verdicts, figures and the report."""

from typing import TYPE_CHECKING, Any

__all__ = ["Figure"]

# For annotations. Importing matplotlib takes a second, which only drawing should pay.
if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = Any

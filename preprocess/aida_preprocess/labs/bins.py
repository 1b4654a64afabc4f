"""Lab results as tokens, by a fitted table of edges."""

from bisect import bisect_right
from dataclasses import dataclass, field

from aida_preprocess.labs.units import Quantity, convert_to_quantity
from aida_preprocess.schema.events import Event, Flag


@dataclass(frozen=True)
class Bins:
    low: float  # Below this, and above `high`, a value is an outlier.
    high: float
    edges: list[float]  # Between the ranges.


@dataclass(frozen=True)
class LabBins:
    scales: dict[str, Bins] = field(default_factory=dict)  # By `Quantity.scale`.

    def classify_abnormality(self, event: Event) -> Flag | None:
        """Classify by the source's flag, else its range, else the fitted bins; else None."""
        if event.flag or event.value is None:
            return event.flag
        if event.low is not None or event.high is not None:
            return _compare_to_range(event.value, event.comparator, event.low, event.high)
        quantity = convert_to_quantity(event)
        if quantity.value is not None and (bins := self.scales.get(quantity.scale)):
            return _compare_to_range(quantity.value, event.comparator, bins.low, bins.high)
        return None

    def tokenize_result(self, event: Event) -> tuple[str, str, str]:
        """Return the result, analyte and flag tokens. The last two cover an unseen result."""
        quantity = convert_to_quantity(event)
        return (
            self._build_result_token(event, quantity),
            quantity.analyte,
            f"is {self.classify_abnormality(event)}",
        )

    def _build_result_token(self, event: Event, quantity: Quantity) -> str:
        if quantity.value is None:
            text = " ".join((event.text or "").lower().split())
            return f"{quantity.analyte}: {f'says {text[:60]}' if text else 'missing'}"
        bins = self.scales.get(quantity.scale)
        if bins is None:
            return "a number on an unknown scale"
        side = _compare_to_range(quantity.value, event.comparator, bins.low, bins.high)
        if side in ("low", "high"):
            return f"{quantity.scale}: {side} outlier"
        if event.comparator:  # The true value may lie in any range on that side.
            return f"{quantity.scale}: {event.comparator[0]} the limit"
        return f"{quantity.scale}: range {bisect_right(bins.edges, quantity.value)}"


def _compare_to_range(
    value: float, comparator: str | None, low: float | None, high: float | None
) -> Flag | None:
    side = comparator[0] if comparator else ""
    if low is not None and side != ">" and (value < low or (comparator == "<" and value == low)):
        return "low"
    if high is not None and side != "<" and (value > high or (comparator == ">" and value == high)):
        return "high"
    return None if comparator else "normal"

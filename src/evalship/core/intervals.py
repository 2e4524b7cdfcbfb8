"""Confidence intervals for a proportion measured on a sample."""

from math import sqrt

Interval = tuple[float, float]

Z95 = 1.959964


def wilson(hits: float, total: float) -> Interval:
    """The 95% Wilson interval, which stays honest for few cases and near 0 or 1."""
    if not total:
        return 0.0, 1.0
    spread = Z95 * sqrt(hits * (total - hits) / total + Z95**2 / 4)
    centre, scale = hits + Z95**2 / 2, total + Z95**2
    low, high = (centre - spread) / scale, (centre + spread) / scale
    return low if hits > 0 else 0.0, high if hits < total else 1.0

"""Pixels of more than 8 bits: which stored values are black and white."""

import numpy as np

from sat_ext.records.data_options import DataOptions


def scaled(name: str, values: np.ndarray, pixel_range: tuple[float, float]) -> np.ndarray:
    """`values` as fp32 in [0, 1]."""
    low, high = pixel_range
    # An fp32 value at either end may be a rounding error beyond the end that the user typed.
    slack = 1e-6 * (high - low)
    if not (low - slack <= float(values.min()) and float(values.max()) <= high + slack):
        raise ValueError(
            f"{name} ranges from {values.min():g} to {values.max():g}, outside the pixel_range of "
            f"{low:g} to {high:g}"
        )
    exact = np.result_type(values.dtype, np.float32).type
    return ((values - exact(low)) / exact(high - low)).clip(0, 1).astype(np.float32, copy=False)


def unknown_range(name: str, values: np.ndarray) -> ValueError:
    return ValueError(
        f"{name} ranges from {values.min():g} to {values.max():g}: set pixel_range to the values "
        "of black and white, and undo any normalisation"
    )


def require_full_range(name: str, peaks: np.ndarray, white: float) -> None:
    """Refuse images, known by their brightest values, that 8 bits of 0..`white` would flatten.

    The median decides, so that a few dead pixels or markers at the top of the range do not.
    """
    lit = peaks[peaks > 0]
    if len(lit) and np.median(lit) <= white / 4:
        raise ValueError(
            f"most images in {name} reach no higher than {np.median(lit):g} of {white:g}: set "
            "pixel_range to the values of black and white, such as 0,4095 for 12 bits"
        )


def describe_pixels(options: DataOptions, default: str) -> str:
    pixels = "pixels in {:g}..{:g}".format(*options.pixel_range) if options.pixel_range else default
    return f"{pixels}, {options.preprocess}" if options.preprocess else pixels

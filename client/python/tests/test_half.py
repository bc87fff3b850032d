"""The quick float16 conversions, against NumPy's own."""

import numpy as np

from optstate._half import narrow, widen

EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def test_narrowing_rounds_as_numpy_does_around_every_value_and_tie():
    finite = np.unique(EVERY_FLOAT16[np.isfinite(EVERY_FLOAT16)]).astype(np.float32)
    points = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, np.float32([-0.0, 1e-45, -1e-30, 65519])])
    values = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    assert narrow(values, np.dtype(np.float16)).tobytes() == values.astype(np.float16).tobytes()


def test_only_what_would_overflow_stays_wide():
    for large in (65520, -np.inf, np.nan):
        rounded = narrow(np.float32([2049, large]), np.dtype(np.float16))
        assert rounded.tobytes() == np.float32([2048, large]).tobytes()


def test_widening_is_exact():
    out = np.empty(EVERY_FLOAT16.size, np.float32)
    widen(out, EVERY_FLOAT16)
    assert out.tobytes() == EVERY_FLOAT16.astype(np.float32).tobytes()

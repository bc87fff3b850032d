"""The int8 and int4 encodings, against state.proto's definition written out element by element."""

import struct

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from optstate._blocks import ENCODINGS, decode, quantize


def by_definition(values, wire):
    """Returns the bytes, and the values that they stand for."""
    limit, data, decoded = {"int8": 127, "int4": 7}[wire], b"", []
    for start in range(0, len(values), 128):
        block = [*values[start : start + 128], *[np.float32(0)] * 128][:128]
        scale = max(map(abs, block)) * (np.float32(1) / np.float32(limit))
        scale = np.frombuffer(b"\0" + scale.tobytes()[1:], np.float32)[0] if scale >= 2**-100 else np.float32(0)
        codes = [round(float(x / scale)) if scale else 0 for x in block]
        data += struct.pack("<f", scale)
        if wire == "int8":
            data += struct.pack("128b", *codes)
        else:
            data += bytes(codes[j] + 8 | codes[64 + j] + 8 << 4 for j in range(64))
        decoded += [np.float32(code) * scale for code in codes]
    return data, np.float32(decoded[: len(values)])


@pytest.mark.parametrize("wire", ["int8", "int4"])
@pytest.mark.parametrize("size", [1, 127, 128, 700])
@pytest.mark.parametrize("library", [np, torch])
def test_blocks_follow_their_definition(wire, size, library):
    values = np.random.default_rng(size).standard_normal(size, np.float32)
    values[128:256] = 0
    values[256:384] *= np.float32(1e-35)  # Too small to have a scale.
    values[384:389] = np.float32([7, 0.5, 1.5, -2.5, -7])[: len(values[384:389])]
    data, decoded = by_definition(values, wire)
    blocks, residual = quantize(library.asarray(values.copy()), ENCODINGS[wire], library)
    assert blocks.data.tobytes() == data
    assert_array_equal(decode(blocks.encoding, blocks.data)[:size], decoded, strict=True)
    assert_array_equal(np.asarray(residual), values - decoded, strict=True)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.filterwarnings("error")
def test_a_value_that_is_not_finite_stays_so(library, bad):
    blocks, _ = quantize(library.asarray(np.float32([1, bad])), ENCODINGS["int4"], library)
    assert not np.isfinite(blocks.data[0, :4].view(np.float32)).any()

"""What kernels and their callers must agree on. This imports no Numba."""

from __future__ import annotations

AFFINE_MARGIN = 2  # pixels around a plane that repeat its edge, which is as far as the bicubic filter reaches
LANES = 32  # the bytes of a row that are filtered at once, and so the rows of a transposed strip

"""GPTQ and AWQ checkpoints, packed with NumPy from each format's description, with the weights that they stand for."""

from typing import NamedTuple

import numpy as np

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(fields, bits, order=None):
    """Pack each row into int32, lowest bits first."""
    each = 32 // bits
    fields = fields.reshape(len(fields), -1, each)[..., order or slice(None)].astype(np.uint32)
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


class Linear(NamedTuple):
    codes: np.ndarray  # [out, in]
    points: np.ndarray  # [out, groups]
    scales: np.ndarray  # [out, groups]
    group_of: np.ndarray  # [in]
    bits: int

    @staticmethod
    def random(rng, rows, cols, bits=4, group=32, *, symmetric=False):
        group_of = np.arange(cols) // (cols if group < 0 else group)
        extents = rows, group_of[-1] + 1
        points = np.full(extents, 1 << bits - 1) if symmetric else rng.integers(0, 1 << bits, extents)
        scales = (rng.uniform(0.05, 0.1, extents) / (1 << bits)).astype(np.float16)
        return Linear(rng.integers(0, 1 << bits, (rows, cols)), points, scales, group_of, bits)

    @property
    def weight(self):
        steps = (self.codes - self.points[:, self.group_of]).astype(np.float32)
        return steps * self.scales[:, self.group_of].astype(np.float32)

    def as_gptq(self, module, *, version=1):
        stored_points = (self.points - (version == 1)) % (1 << self.bits)
        return {
            f"{module}.qweight": words(self.codes, self.bits).T,
            f"{module}.qzeros": words(stored_points.T, self.bits),
            f"{module}.scales": self.scales.T,
            f"{module}.g_idx": self.group_of.astype(np.int32),
        }

    def as_awq(self, module):
        return {
            f"{module}.qweight": words(self.codes.T, 4, AWQ_ORDER),
            f"{module}.qzeros": words(self.points.T, 4, AWQ_ORDER),
            f"{module}.scales": self.scales.T,
        }

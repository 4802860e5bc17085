"""Random memory dumps, and the property that `guess` recovers their layouts."""

import numpy as np

import restride as rs


def random_dump(rng, x):
    """Return a dump of `x`, and for each slot the flat index of its element, or -1 for a gap.

    The dump is made with NumPy alone. It has any order, up to two blocks, perhaps a pitch, and noise in every gap.
    """
    stored = np.arange(x.size).reshape(x.shape)
    blocked_dims = []
    for dim in rng.integers(0, x.ndim, rng.integers(0, 3)):
        size = int(rng.choice([2, 3, 4, 8, 16, 32] if dim not in blocked_dims else [2]))
        widths = [(0, -n % size * (axis == dim)) for axis, n in enumerate(stored.shape)]
        stored = np.pad(stored, widths, constant_values=-1)
        stored = stored.reshape(*stored.shape[:dim], -1, size, *stored.shape[dim + 1 :])
        stored = np.moveaxis(stored, dim + 1, x.ndim)
        blocked_dims.append(dim)
    stored = stored.transpose(*rng.permutation(x.ndim), *range(x.ndim, stored.ndim))
    gap = 0
    if rng.random() < 0.5:
        stored = stored.reshape(np.prod(stored.shape[: rng.integers(1, x.ndim)]), -1)
        gap = int(rng.integers(1, 40)) * (len(stored) > 1)
        stored = np.pad(stored, [(0, 0), (0, gap)], constant_values=-1)
    indices = stored.reshape(-1)[: stored.size - gap * rng.integers(0, 2)]
    noise = rng.integers(0, 100, len(indices)).astype(x.dtype)
    return np.where(indices < 0, noise, x.reshape(-1)[indices]), indices


def _offsets(layout, slot_count):
    """Return the slot that holds each element."""
    slot_layout = rs.Layout(layout.shape, blocks=layout.written_blocks, dtype="s64")
    return rs.Tensor(np.arange(slot_count), slot_layout, exact=False).unpack().ravel()


def check_random_guess(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 5, 8, 12, 17], rng.integers(2, 6))
    x = (rng.normal(size=shape) * 40).astype([np.float32, np.float16, np.int8][seed % 3])
    dump, indices = random_dump(rng, x)
    guesses = rs.guess(dump.tobytes(), x)
    want = np.argsort(indices)[np.sum(indices < 0) :]
    candidates = [group.matches[0].layout for group in guesses.groups]
    assert any(np.array_equal(_offsets(layout, len(dump)), want) for layout in candidates), (shape, guesses)
    assert all(np.array_equal(rs.Tensor(dump, layout, exact=False).unpack(), x) for layout in guesses[:4])

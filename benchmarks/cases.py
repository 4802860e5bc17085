"""Cases drawn from real kinds of work, of 0.3 to 80 MB, in the formats that the peers know too."""

import math
import random
from typing import NamedTuple

from restride.dtypes import DTYPES

_CHANNELS = (17, 24, 32, 40, 64, 85, 96, 144, 192, 255, 256, 320, 512)
_SIDES = (7, 13, 14, 19, 28, 35, 40, 56, 75, 80)
_WIDTHS = (768, 1000, 1024, 1536, 2048, 2880, 3001, 4096, 5120)
_FRAMES = ((224, 224), (480, 640), (640, 640), (720, 1280), (375, 1242))


class Case(NamedTuple):
    shape: tuple[int, ...]
    source: str  # as type:tag
    target: str  # the same; or a softmax's axis; or nothing, for zeroing the source's padding

    def __str__(self):
        return f"{'x'.join(map(str, self.shape))} {self.source} {self.target}".strip()


def _kinds(rng):
    """By group, functions that each draw a shape without its first dim, a source and a target."""

    def pick(*options):
        return rng.choice(options)

    def one_way(rest, dtype, source, target):
        return rest, f"{dtype}:{source}", f"{dtype}:{target}"

    def either_way(rest, dtype, *tags):
        return one_way(rest, dtype, *rng.sample(tags, 2))

    def maps():
        return [pick(*_CHANNELS), *[pick(*_SIDES)] * 2]

    def width():
        return [pick(*_WIDTHS)]

    def heads():
        return [pick(197, 512), pick(8, 12), pick(64, 80)]

    def filters(*sides):
        return [pick(*_CHANNELS[4:]), *[pick(*sides) if sides else 3] * 2]

    def images(channels, *sides):
        return [pick(*channels), *[pick(*sides)] * 2]

    def ragged():
        return [pick(3, 17, 21, 85, 255), *[pick(*_SIDES)] * 2]

    packed = ("s8", "ab", "BA16a64b4a"), ("s8", "ba", "BA16a64b4a"), ("bf16", "ba", "BA16a32b2a")
    orders = "edcba", "dbeac", "aecdb", "cedab"
    return {
        "permute": [
            lambda: one_way(width(), pick("f32", "f64"), "ab", "ba"),
            lambda: one_way(width(), pick("bf16", "u8"), "ab", "ba"),
            lambda: either_way(maps(), pick("f32", "f16", "s8"), "abcd", "acdb"),
            lambda: either_way(heads(), pick("f32", "bf16"), "abcd", pick("acbd", "acdb")),
            lambda: either_way([pick(3, 4), *pick(*_FRAMES)], pick("u8", "f32"), "abcd", "acdb"),
            lambda: one_way([rng.randint(6, 24) for _ in "bcde"], "f32", "abcde", pick(*orders)),
        ],
        "blocked": [
            lambda: either_way(maps(), "f32", pick("abcd", "acdb"), pick("aBcd8b", "aBcd16b")),
            lambda: either_way(maps(), "s8", pick("abcd", "acdb"), pick("aBcd4b", "aBcd16b", "aBcd32b")),
            lambda: one_way(filters(3, 5), "f32", "abcd", pick("ABcd8b8a", "ABcd16b16a", "Acdb16a")),
            lambda: one_way(filters(), "s8", "abcd", "ABcd4b16a4b"),
            lambda: one_way(width(), *pick(*packed)),
            lambda: either_way(maps(), "f32", "aBcd8b", "aBcd16b"),
        ],
        "convert": [
            lambda: ([3, *pick(*_FRAMES)], "u8:acdb", pick("f32", "f16") + ":abcd"),
            lambda: (width(), "f32:ab", "bf16:" + pick("ab", "ba", "BA16a64b2a")),
            lambda: (width(), "bf16:ab", "f8_e4m3:" + pick("ab", "ba")),
            lambda: (width(), "f8_e4m3:ab", pick("bf16", "f32") + ":ab"),
            lambda: (maps(), "f32:" + pick("abcd", "acdb"), "s8:" + pick("aBcd4b", "aBcd32b", "acdb")),
            lambda: (maps(), "s8:" + pick("aBcd16b", "aBcd32b"), "f32:" + pick("abcd", "acdb")),
        ],
        "softmax": [
            lambda: ([pick(77, 128, 197, 384, 1500, 4096)], "f32:ab", "1"),
            lambda: ([pick(197, 512, 2048)], pick("bf16", "f16") + ":ab", "1"),
            lambda: ([pick(32000, 50257, 128256)], "f32:ab", "1"),
            lambda: ([pick(2, 7, 10, 16, 32)], "f32:ab", "1"),
            lambda: (images((19, 21, 80, 150), 33, 64, 128), "f32:abcd", "1"),
            lambda: (images((19, 21, 35, 80), 33, 64), "f32:" + pick("acdb", "aBcd8b", "aBcd16b"), "1"),
        ],
        "zeropad": [
            lambda: (ragged(), "f32:" + pick("aBcd8b", "aBcd16b"), ""),
            lambda: (ragged(), "u8:" + pick("aBcd4b", "aBcd32b"), ""),
            lambda: ([pick(85, 250, 255), 3, 3], "f32:" + pick("ABcd8b8a", "ABcd16b16a"), ""),
            lambda: ([pick(1000, 3001)], pick("s8:BA16a64b4a", "bf16:BA16a32b2a"), ""),
        ],
    }


def drawn(seed):
    """By group, two cases of each kind. A case's size is drawn evenly on a logarithmic scale."""
    rng = random.Random(str(seed))
    return {group: [_sized(rng, *kind()) for kind in 2 * kinds] for group, kinds in _kinds(rng).items()}


def _sized(rng, rest, source, target):
    width = max(DTYPES[side.partition(":")[0]].itemsize for side in (source, target) if ":" in side)
    first = round(math.exp(rng.uniform(math.log(3e5), math.log(8e7))) / width / math.prod(rest))
    grain = rng.choice([1, 16, 64]) if first > 64 else 1
    return Case((max(1, first // grain * grain), *rest), source, target)

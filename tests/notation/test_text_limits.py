"""Any text gives a layout or one of our errors, and the limits are the same in every notation."""

import contextlib

import pytest

import restride as rs
from restride import Layout

# A format of one dim, with n inner blocks of one size.
BLOCKS = {
    "onednn": lambda n, size: "A" + f"{size}a" * n,
    "tvm": lambda n, size: "tvm:A" + f"{size}a" * n,
    "openvino": lambda n, size: "openvino:fs" + f"_fsv{size}" * n,
    "xla": lambda n, size: "xla:{0:T" + f"({size})" * n + "}",
    "cute": lambda n, size: "cute:((" + f"{size}," * n + "1))",
    "blocks": lambda n, size: "blocks(" + f"({size},1)" * n + "(1,1))",
}
HUGE = 10**19 - 1


@pytest.mark.parametrize("notation", BLOCKS)
def test_the_count_of_blocks(notation):
    assert Layout.parse(str(Layout(1, BLOCKS[notation](512, 1)))) == Layout(1)
    with pytest.raises(rs.LayoutError, match="over 512 inner blocks"):
        Layout(1, BLOCKS[notation](513, 1))


@pytest.mark.parametrize(
    "text",
    [
        *[f"f32[0]:{format(300, HUGE)}" for name, format in BLOCKS.items() if name != "xla"],
        f"src:f32:p:blocked:{BLOCKS['onednn'](300, HUGE)}:1:f0 1",
        f"f32[{'1,' * 64}]{{{','.join(map(str, range(64)))}:T({','.join([str(HUGE)] * 64)})L(2)}}",
    ],
    ids=lambda text: text[:20],
)
def test_the_product_of_blocks(text):
    with pytest.raises(rs.LayoutError, match=r"2\*\*1024"):
        Layout.parse(text)


def test_the_depth_of_brackets():
    assert Layout(8, "cute:" + "(" * 64 + "8" + ")" * 64) == Layout(8)
    for text in ("cute:" + "(" * 65 + "8" + ")" * 65, "xla:" + "{" * 65, "mlir:inner_tiles = " + "[" * 65):
        with pytest.raises(rs.LayoutError, match="over 64 deep"):
            Layout(8, text)


@pytest.mark.parametrize("size", [10**5000, -(10**5000)], ids=["positive", "negative"])
def test_a_size_too_long_to_print(size):
    with pytest.raises(rs.LayoutError, match="over 60 digits"):
        Layout((size,), "a")


def test_trailing_padding_cannot_reach_past_what_can_be_addressed():
    with pytest.raises(rs.LayoutError, match=r"2\*\*63"):
        Layout.parse(f"u8[1]:strides(1)+{2**63}")


@pytest.mark.parametrize("odd", [*"\x00\x1c\x1f\x85\xa0\u2003\u0663\u00b2\uff11\u0130\ud800"], ids=ascii)
def test_odd_spaces_and_digits_anywhere(odd):
    for text in (
        "f32[3,5]{1,0:T(2,2)L(4)E(32)}",
        "f32[3,5]:mlir:inner_dims_pos = [0,1] inner_tiles = [8,2]",
        "f32[3,5]:cute:(3,5):(5,1)",
        "f32[3,5]:strides(8,1)+3@2",
        "f32[3,5]:cublaslt:ROW,ld=8",
        "f32[3,5]:tensorrt:Float(5,1:4)",
        "f32[3,5]:tvm:AB4b",
        "f32[3,5]:openvino:b_fs_fsv4",
        "src:f32:p:blocked:aB4b:8x4:f0 3x5",
    ):
        for at in range(len(text) + 1):
            with contextlib.suppress(rs.Error):
                layout = Layout.parse(text[:at] + odd + text[at:])
                assert layout.shape == (3, 5)

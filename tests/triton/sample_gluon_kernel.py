from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def count(x, out):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    index = gl.arange(0, 128, layout=layout)
    gl.store(out + index, gl.load(x + index) + index)

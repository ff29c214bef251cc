"""Temporary: a timeline."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import _issue, load_shared, store_global, store_shared


@gluon.jit
def mark(layer, EVENT: gl.constexpr, task, when, C: gl.constexpr):
    if C.trace:
        if when:
            who: gl.constexpr = 0 if EVENT < 4 else 1
            cell = _issue("mov.u32 $0, global_smem;", "=r", ()) + C.plan_at + 56 + who * 4
            n = load_shared(cell)
            store_shared(cell, n + 1, True)
            at = layer.down_bias + ((gl.program_id(0) * 2 + who) * 256 + gl.minimum(n, 255)) * 3
            store_global(at, _issue("mov.u32 $0, %globaltimer_lo;", "=r", ()), True)
            store_global(at + 2, _issue('mov.u32 $0, %clock;', '=r', ()), True)
            store_global(at + 1, EVENT + (load_shared(task + 52) & 3) * 16, True)

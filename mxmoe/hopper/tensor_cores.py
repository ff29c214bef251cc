"""The tensor cores' instructions, in the manner of `ptx`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import issue, issue_for_four


@gluon.constexpr_function
def _in_place(count: int, dtype: gl.dtype, others: str) -> str:
    """Constraints for `count` registers that are read and written, and then for `others`."""
    return ",".join(["=f" if dtype.is_floating() else "=r"] * count + [str(i) for i in range(count)] + list(others))


@gluon.jit
def pin(values: gl.tuple) -> gl.tuple:
    """Keep the compiler from moving these registers' reads and writes across this point."""
    constraints: gl.constexpr = _in_place(len(values), values[0].dtype, "")
    return gl.inline_asm_elementwise("", constraints, values, [value.dtype for value in values], False, 1)


@gluon.constexpr_function
def _wgmma_text(count: int, dtype: gl.dtype) -> str:
    sums, a = (", ".join(f"${i}" for i in span) for span in (range(count), range(2 * count, 2 * count + 4)))
    kind, flags = ("k16.f32.bf16.bf16", ", 1, 1, 0") if dtype.is_floating() else ("k32.s32.u8.s8", "")
    operands = f"{{{sums}}}, {{{a}}}, ${2 * count + 4}, ${2 * count + 5}{flags}"
    return f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} {operands};"


@gluon.jit
def wgmma(sums: gl.tuple, a: gl.tuple, b: gl.tensor, keep: gl.tensor) -> gl.tuple:
    """Start sums = keep * sums + a @ b, for 64 rows in registers and 32 bytes of each column in shared memory.

    Gluon's own takes only a power of two of columns. fp32 sums mean bf16 operands, and int32 sums uint8 by int8.
    """
    text: gl.constexpr = _wgmma_text(len(sums), sums[0].dtype)
    constraints: gl.constexpr = _in_place(len(sums), sums[0].dtype, "rrrrlb")
    descriptor = b.to(gl.uint32).to(gl.int64) | 0x4000004000000000  # 128-byte swizzle, 1024 bytes to the next 8 columns
    return gl.inline_asm_elementwise(
        text, constraints, sums + a + (descriptor, keep), [s.dtype for s in sums], False, 1
    )


@gluon.jit
def wgmma_begin() -> None:
    issue("wgmma.fence.sync.aligned;", "=r", ())


@gluon.jit
def wgmma_commit() -> None:
    """Close a group of products, and wait for the group before it."""
    issue("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", "=r", ())


@gluon.jit
def wgmma_finish() -> None:
    issue("wgmma.wait_group.sync.aligned 0;", "=r", ())


@gluon.jit
def load_matrices(address: gl.tensor) -> gl.tuple:
    """Four matrices of 8 rows by 16 bytes, for `mma`. Each lane gives one row's address."""
    text: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return issue_for_four(text, "=r,=r,=r,=r,r", (address,))


@gluon.jit
def mma(sums: gl.tuple, a: gl.tuple, b: gl.tuple) -> gl.tuple:
    """sums + a @ b for one warp: 16 rows, 16 bf16 inputs and 8 columns. `sums` and `a` lie as they do for `wgmma`."""
    text: gl.constexpr = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7};"""
    constraints: gl.constexpr = "=f,=f,=f,=f,f,f,f,f,r,r,r,r,r,r"
    return gl.inline_asm_elementwise(text, constraints, sums + a + b, [s.dtype for s in sums], False, 1)

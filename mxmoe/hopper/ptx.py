"""The PTX instructions that Gluon does not offer in the form needed here, one to a function.

The layer's kernel is written for one thread, as CUDA is: its scalars differ from thread to thread. Shared memory is
addressed in bytes, by int32, and global memory by pointers.

The compiler does not know that barriers, votes and wgmma need whole warps, and may copy them into both arms of a
branch. So no `if` or loop may part the lanes of a warp: that is what the `when` arguments are for.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def issue(text: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """Operands start at $1, since Triton insists on a result."""
    return gl.inline_asm_elementwise(text, constraints, operands, gl.int32, False, 1)


@gluon.jit
def issue_for_four(text: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tuple:
    return gl.inline_asm_elementwise(text, constraints, operands, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1)


@gluon.constexpr_function
def _words(count: int) -> str:
    return "=r" + ",r" * count


@gluon.jit
def _compute(text: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """A word from words, with no other effect."""
    return gl.inline_asm_elementwise(text, _words(len(operands)), operands, gl.int32, True, 1)


@gluon.jit
def dont_unroll() -> None:
    issue('.pragma "nounroll";', "=r", ())


@gluon.jit
def sync_lanes() -> None:
    """A barrier for one warp. The compiler moves no access to memory across it."""
    issue("bar.warp.sync -1;", "=r", ())


@gluon.jit
def thread_index() -> gl.tensor:
    return issue("mov.u32 $0, %tid.x;", "=r", ())


@gluon.jit
def from_lane(value: gl.tensor, LANE: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    return issue("shfl.sync.idx.b32 $0, $1, $2, $3, -1;", "=r,r,n,n", (value, LANE, (32 - GROUP) * 256 + 31))


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Tell the compiler that a warp agrees on this, which keeps its uniform registers usable."""
    return from_lane(value, 0, 32)


@gluon.jit
def warpgroup() -> gl.tensor:
    return uniform(thread_index() >> 7)


@gluon.jit
def shared_base() -> gl.tensor:
    """The start of the block's shared memory, where Triton puts the largest allocation."""
    return issue("mov.u32 $0, global_smem;", "=r", ())


@gluon.jit
def await_previous_kernel() -> None:
    issue("griddepcontrol.wait;", "=r", ())


@gluon.jit
def sync_threads(name: gl.tensor, THREADS: gl.constexpr) -> None:
    issue("bar.sync $1, $2;", "=r,r,n", (name, THREADS))


@gluon.jit
def signal_threads(name: gl.tensor, THREADS: gl.constexpr) -> None:
    """Arrive at a barrier without waiting."""
    issue("bar.arrive $1, $2;", "=r,r,n", (name, THREADS))


@gluon.jit
def any_thread(condition: gl.tensor, NAME: gl.constexpr, THREADS: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = "bar.red.or.pred $0, $2, $3, $1;"
    return gl.inline_asm_elementwise(text, "=b,b,n,n", (condition, NAME, THREADS), gl.int1, False, 1)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", (x,), gl.float32, True, 1)


@gluon.jit
def select_bits(ones: gl.tensor, zeros: gl.tensor, MASK: gl.constexpr) -> gl.tensor:
    """Bits of the first where MASK has ones, and of the second elsewhere."""
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,n", (ones, zeros, MASK), gl.int32, True, 1
    )


@gluon.jit
def byte_permute(low: gl.tensor, high: gl.tensor, selectors: gl.tensor) -> gl.tensor:
    """Each of four nibbles picks one of eight bytes or, if its top bit is set, eight copies of that byte's sign."""
    return _compute("prmt.b32 $0, $1, $2, $3;", (low, high, selectors))


@gluon.jit
def shift_left(value: gl.tensor, bits: gl.tensor) -> gl.tensor:
    """Zero when `bits` is negative."""
    return _compute("shl.b32 $0, $1, $2;", (value, bits))


@gluon.jit
def high_half(word: gl.tensor) -> gl.tensor:
    """A shift by 16, as a dot product: that leaves the integer unit free."""
    return _compute("dp2a.lo.u32.u32 $0, $1, 0x100, 0;", (word,))


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    return _compute("mad.lo.s32 $0, $1, $2, $3;", (a, b, c))


@gluon.jit
def multiply_bf16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("mul.rn.bf16x2 $0, $1, $2;", (a, b))


@gluon.jit
def multiply_add_bf16x2(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    return _compute("fma.rn.bf16x2 $0, $1, $2, $3;", (a, b, c))


@gluon.jit
def clamp_bf16x2(a: gl.tensor, limit: gl.tensor) -> gl.tensor:
    return _compute("min.xorsign.abs.bf16x2 $0, $1, $2;", (a, limit))


@gluon.jit
def max_bf16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("max.bf16x2 $0, $1, $2;", (a, b))


@gluon.jit
def pack_bf16x2(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", (low, high), gl.int32, True, 1)


@gluon.constexpr_function
def _to_float_text(dtype: gl.dtype, place: int) -> str:
    return ("mov.f32" if dtype.is_floating() else "cvt.rn.f32.s32") + f" $0, $1; // {place}"


@gluon.jit
def to_float_here(value: gl.tensor, PLACE: gl.constexpr) -> gl.tensor:
    """An int32 or a float as a float. The compiler merges no two arms of a branch that differ in PLACE."""
    constraints: gl.constexpr = "=f,f" if value.dtype.is_floating() else "=f,r"
    return gl.inline_asm_elementwise(_to_float_text(value.dtype, PLACE), constraints, (value,), gl.float32, False, 1)


@gluon.jit
def max_u16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("max.u16x2 $0, $1, $2;", (a, b))


@gluon.jit
def min_u16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("min.u16x2 $0, $1, $2;", (a, b))


@gluon.jit
def max_s16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("max.s16x2 $0, $1, $2;", (a, b))


@gluon.jit
def add_bytes(word: gl.tensor, total: gl.tensor) -> gl.tensor:
    return _compute("dp4a.s32.s32 $0, $1, 0x01010101, $2;", (word, total))


@gluon.jit
def add_u16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return _compute("add.u16x2 $0, $1, $2;", (a, b))


@gluon.jit
def advance(pointer: gl.tensor, count: gl.tensor, size: gl.tensor) -> gl.tensor:
    """The address `count * size` bytes on, in one instruction, and computed where it stands."""
    operands = count, size, pointer.to(gl.int64)
    return gl.inline_asm_elementwise("mad.wide.s32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, False, 1)


@gluon.jit
def exchange(value: gl.tensor, LANE_XOR: gl.constexpr) -> gl.tensor:
    return issue("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,n", (value, LANE_XOR))


@gluon.jit
def from_earlier_lane(value: gl.tensor, LANES: gl.constexpr) -> gl.tensor:
    return issue("shfl.sync.up.b32 $0, $1, $2, 0, -1;", "=r,r,n", (value, LANES))


@gluon.jit
def warp_max(value: gl.tensor) -> gl.tensor:
    return issue("redux.sync.max.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def any_lane(condition: gl.tensor) -> gl.tensor:
    return issue("vote.sync.ballot.b32 $0, $1, -1;", "=r,b", (condition,)) != 0


@gluon.jit
def load_shared(address: gl.tensor) -> gl.tensor:
    return issue("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@gluon.jit
def load_shared_2(address: gl.tensor) -> gl.tuple:
    text: gl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(text, "=r,=r,r", (address,), (gl.int32, gl.int32), False, 1)


@gluon.jit
def load_shared_4(address: gl.tensor) -> gl.tuple:
    return issue_for_four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r", (address,))


@gluon.jit
def store_shared(address: gl.tensor, word: gl.tensor, when: gl.tensor) -> None:
    issue("@$3 st.shared.b32 [$1], $2;", "=r,r,r,b", (address, word, when))


@gluon.jit
def store_shared_4(address: gl.tensor, values: gl.tuple, when: gl.tensor = True) -> None:
    words: gl.tuple = [value.to(gl.int32, bitcast=True) for value in values]
    issue("@$2 st.shared.v4.b32 [$1], {$3, $4, $5, $6};", "=r,r,b,r,r,r,r", (address, when) + words)


@gluon.jit
def load_global_4(pointer: gl.tensor, when: gl.tensor) -> gl.tuple:
    """Four words from L2, or zeros."""
    text: gl.constexpr = "@$5 ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4];"
    return issue_for_four(text, "=r,=r,=r,=r,l,b,0,1,2,3", (pointer.to(gl.int64), when, 0, 0, 0, 0))


@gluon.jit
def poll(pointer: gl.tensor) -> gl.tensor:
    """No acquire, which would empty L1: what a poll guards is read by copies that go past L1."""
    return issue("ld.relaxed.gpu.global.b32 $0, [$1];", "=r,l", (pointer.to(gl.int64),))


@gluon.jit
def publish(pointer: gl.tensor, word: gl.tensor, when: gl.tensor) -> None:
    issue("@$3 st.relaxed.gpu.global.b32 [$1], $2;", "=r,l,r,b", (pointer.to(gl.int64), word, when))


@gluon.jit
def add_release(pointer: gl.tensor, value: gl.tensor, when: gl.tensor) -> None:
    issue("@$3 red.release.gpu.global.add.s32 [$1], $2;", "=r,l,r,b", (pointer.to(gl.int64), value, when))


@gluon.jit
def fetch_add(at: gl.tensor, value: gl.tensor, when: gl.tensor, SPACE: gl.constexpr) -> gl.tensor:
    return issue("@$3 atom." + SPACE + ".add.s32 $0, [$1], $2;", "=r,l,r,b", (at.to(gl.int64), value, when))


@gluon.jit
def draw_ticket(pointer: gl.tensor, otherwise: gl.tensor, when: gl.tensor) -> gl.tensor:
    """If ptxas knows that all lanes have the same `pointer`, it adds a shuffle, which waits for the answer."""
    return issue(
        "@$2 atom.relaxed.gpu.global.inc.u32 $0, [$1], -1;", "=r,l,b,0", (pointer.to(gl.int64), when, otherwise)
    )


@gluon.jit
def store_global_2(pointer: gl.tensor, words: gl.tuple, when: gl.tensor, ADD_BF16: gl.constexpr) -> None:
    text: gl.constexpr = (
        "@$2 red.relaxed.gpu.global.add.noftz.v2.bf16x2 [$1], {$3, $4};"
        if ADD_BF16
        else "@$2 st.global.v2.b32 [$1], {$3, $4};"
    )
    issue(text, "=r,l,b,r,r", (pointer.to(gl.int64), when) + words)


@gluon.jit
def store_global_4(pointer: gl.tensor, values: gl.tuple, when: gl.tensor = True) -> None:
    words: gl.tuple = [value.to(gl.int32, bitcast=True) for value in values]
    issue("@$2 st.global.v4.b32 [$1], {$3, $4, $5, $6};", "=r,l,b,r,r,r,r", (pointer.to(gl.int64), when) + words)


@gluon.jit
def cache_policy(leave_first: gl.tensor) -> gl.tensor:
    """An L2 policy: data that leaves first displaces nothing else."""
    text: gl.constexpr = """{ .reg .b64 first, normal;
        createpolicy.fractional.L2::evict_first.b64 first; createpolicy.fractional.L2::evict_normal.b64 normal;
        selp.b64 $0, first, normal, $1; }"""
    return gl.inline_asm_elementwise(text, "=l,b", (leave_first,), gl.int64, True, 1)


@gluon.jit
def prefetch_to_l2(pointer: gl.tensor, size: gl.tensor, policy: gl.tensor, when: gl.tensor) -> None:
    text: gl.constexpr = "@$4 cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, $3;"
    issue(text, "=r,l,r,l,b", (pointer.to(gl.int64), size, policy, when))


@gluon.jit
def copy_4(address: gl.tensor, pointer: gl.tensor, when: gl.tensor) -> None:
    issue("@$3 cp.async.ca.shared.global [$1], [$2], 4;", "=r,r,l,b", (address, pointer.to(gl.int64), when))


@gluon.jit
def copy_16(address: gl.tensor, pointer: gl.tensor, when: gl.tensor) -> None:
    """Start copying 16 bytes to shared memory."""
    issue("@$3 cp.async.cg.shared.global [$1], [$2], 16;", "=r,r,l,b", (address, pointer.to(gl.int64), when))


@gluon.jit
def copy_16_with_policy(address: gl.tensor, pointer: gl.tensor, policy: gl.tensor, zeros: gl.tensor = False) -> None:
    """With `zeros`, those are written and nothing is read."""
    text: gl.constexpr = "cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, $4, $3;"
    issue(text, "=r,r,l,l,b", (address, pointer.to(gl.int64), policy, zeros))


@gluon.jit
def copy_run(address: gl.tensor, pointer: gl.tensor, size: gl.tensor, barrier: gl.tensor) -> None:
    """One lane starts copying `size` bytes. The barrier's phase lasts until they have landed."""
    text: gl.constexpr = """{ .reg .pred one; elect.sync _|one, -1;
        @one mbarrier.expect_tx.shared::cta.b64 [$4], $3;
        @one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4]; }"""
    issue(text, "=r,r,l,r,r", (address, pointer.to(gl.int64), size, barrier))


@gluon.jit
def fence_for_runs() -> None:
    """Order plain accesses to global memory with `copy_run`."""
    issue("fence.proxy.async.global;", "=r", ())


@gluon.jit
def barrier_init(barrier: gl.tensor, arrivals: gl.tensor, when: gl.tensor) -> None:
    issue("@$3 mbarrier.init.shared.b64 [$1], $2;", "=r,r,r,b", (barrier, arrivals, when))


@gluon.jit
def barrier_arrive(barrier: gl.tensor, when: gl.tensor) -> None:
    issue("@$2 mbarrier.arrive.shared.b64 _, [$1];", "=r,r,b", (barrier, when))


@gluon.jit
def barrier_arrive_after_copies(barrier: gl.tensor) -> None:
    issue("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", "=r,r", (barrier,))


@gluon.jit
def barrier_wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    text: gl.constexpr = """{ .reg .pred done;
        again: mbarrier.try_wait.parity.shared.b64 done, [$1], $2;
        @!done bra again; }"""
    issue(text, "=r,r,r", (barrier, parity))


@gluon.jit
def await_copies() -> None:
    issue("cp.async.wait_all;", "=r", ())

"""The native half of the thread pool: a parallel loop, and the loop that each worker runs for ever.

A job is cut into one contiguous range of tasks a thread. A thread takes tasks from its own range and then
from the others', so the caller finishes the job alone if no worker turns up. A task is claimed before the
job is read, and a job cannot end while a claimed task runs, so a late worker never sees half a job.
While a thread waits, it fetches into its cache the memory that its last task said it would read next.
"""

from __future__ import annotations

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, Unit
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I1, I32, I64, PTR, VOID

MAX_THREADS = 256

# The state is an array of 64-bit words. What different threads write is 128 bytes apart.
_LINE = 16
THREADS, _BUSY, _PENDING, _FUNCTION, _ENVIRONMENT = 0, _LINE, 2 * _LINE, 3 * _LINE, 3 * _LINE + 1
CROWDED = 1
"""Whether there are more threads than cores, so that one which waits must offer its core."""
_CALLER_CPU = 3 * _LINE + 2
_FIRST_SEAT = 4 * _LINE
STATE_WORDS = _FIRST_SEAT + MAX_THREADS * _LINE

# Each thread's seat. Its queue holds the size of the job's team above the number of tasks left, so that one
# compare-and-swap both claims a task and proves that the claimant belongs to the team.
_QUEUE, _END, _ASLEEP, _SEMAPHORE = range(4)
_TEAM_UNIT = 1 << 48
# The addresses that it has yet to fetch, on a line that other threads do not touch.
_EXPECTED, _EXPECTED_END = 8, 9
_MOST_EXPECTED = 512 << 10
_FETCHED_A_PAUSE = 16 * CACHE_LINE

# A pause takes some 30 ns. An idle worker spins for about 0.3 ms. Offering a core to another process
# loses it for milliseconds, so threads that have a core each do that only after a long wait.
_PAUSES_A_ROUND = 256
_IDLE_ROUNDS = 40
_PATIENT_ROUNDS, _CROWDED_ROUNDS = 512, 4
_MASK_BITS = 1024


def _seat(thread: Index, field: int) -> Index:
    return _FIRST_SEAT + thread * _LINE + field


def semaphore_word(thread: int) -> int:
    """Where in the state a worker finds the lock that it sleeps on."""
    return _FIRST_SEAT + thread * _LINE + _SEMAPHORE


class _State:
    """Atomic access to the words of the state."""

    def __init__(self, b: Builder, base: ir.Value) -> None:
        self.b, self.base = b, base

    def at(self, word: Index) -> ir.Value:
        return self.b.gep(self.base, I64, self.b.i64(word))

    def read(self, word: Index, ordering: str = "acquire") -> Int:
        return Int(self.b, self.b.load_atomic(self.at(word), ordering))

    def read_pointer(self, word: Index) -> ir.Value:
        return self.b.convert("inttoptr", self.read(word), PTR)

    def write(self, word: Index, value: int | ir.Value, ordering: str = "release") -> None:
        self.b.store_atomic(self.b.i64(value), self.at(word), ordering)

    def update(self, operation: str, word: Index, value: Index) -> Int:
        return Int(self.b, self.b.atomic_rmw(operation, self.at(word), self.b.i64(value), "seq_cst"))

    def replace(self, word: Index, old: Index, new: Index) -> ir.Value:
        return self.b.cmpxchg(self.at(word), self.b.i64(old), self.b.i64(new))


def _define_expect(unit: Unit, base: ir.Value) -> None:
    """expect(thread, address, bytes): only a hint, so the memory need not stay, or even exist."""
    b = unit.function("cospan_expect", VOID, [I64, I64, I64], export=True)
    thread, start, nbytes = b.args
    state = _State(b, base)
    state.write(_seat(thread, _EXPECTED), start)
    state.write(_seat(thread, _EXPECTED_END), start + b.least(nbytes, _MOST_EXPECTED))
    b.ret_void()


def _pause(state: _State, me: Index) -> None:
    b, start = state.b, state.read(_seat(me, _EXPECTED))
    with b.if_then(start < state.read(_seat(me, _EXPECTED_END))):
        pointer = b.convert("inttoptr", start, PTR)
        for line in range(0, _FETCHED_A_PAUSE, CACHE_LINE):
            b.prefetch(b.offset(pointer, line), nearest=False)
        state.write(_seat(me, _EXPECTED), start + _FETCHED_A_PAUSE)
    if b.target.is_x86:
        b.intrinsic("llvm.x86.sse2.pause", VOID, [])
    elif b.target.is_arm:
        b.intrinsic("llvm.aarch64.isb", VOID, [I32(15)])


def _offer_core(b: Builder) -> None:
    b.call(b.unit.declare("SwitchToThread" if b.target.is_windows else "sched_yield", I32, []), [])


def _current_cpu(b: Builder) -> Int:
    return Int(b, b.convert("sext", b.call(b.unit.declare("sched_getcpu", I32, []), []), I64))


def _define_step_aside(unit: Unit, base: ir.Value) -> ir.Function:
    """Moves a worker off its caller's core, within its affinity, which it then restores.

    Linux tends to wake a thread on the waker's core, and can take a long time to move it.
    """
    b = unit.function("step_aside", VOID, [])
    if b.target.is_linux:
        cpu, mask, size = _current_cpu(b), b.stack(_MASK_BITS // 8), I64(_MASK_BITS // 8)
        get, put = (unit.declare(f"sched_{verb}affinity", I32, [I32, I64, PTR]) for verb in ("get", "set"))
        is_shared = b.equal(cpu, _State(b, base).read(_CALLER_CPU))
        with (
            b.if_then(b.and_(is_shared, b.and_(cpu >= 0, cpu < _MASK_BITS))),
            b.if_then(b.icmp("==", b.call(get, [I32(0), size, mask]), I32(0))),
        ):
            place = b.offset(mask, cpu // 64 * 8)
            allowed = b.load(place, I64)
            for word in (b.and_(allowed, b.not_(b.shl(I64(1), b.i64(cpu % 64)))), allowed):
                b.store(word, place)
                b.call(put, [I32(0), size, mask])
    b.ret_void()
    return b.function


def _define_drain(unit: Unit, base: ir.Value) -> ir.Function:
    """drain(me, team): runs tasks until none is left to claim."""
    b = unit.function("drain", VOID, [I64, I64])
    me, team = b.args
    state, finished = _State(b, base), b.variable(0)
    with b.loop(me, me + team) as turn:
        owner = b.pick(turn < team, turn, turn - team)
        with b.repeat() as leave_unless:
            queue = state.read(_seat(owner, _QUEUE))
            left = queue % _TEAM_UNIT
            leave_unless(b.and_(left > 0, me < queue // _TEAM_UNIT))
            with b.if_then(state.replace(_seat(owner, _QUEUE), queue, queue - 1)):
                task = state.read(_seat(owner, _END)) - left
                b.call_with(state.read_pointer(_FUNCTION), state.read_pointer(_ENVIRONMENT), task, me)
                finished.set(finished.get() + 1)
    with b.if_then(finished.get() > 0):
        state.update("sub", _PENDING, finished.get())
    b.ret_void()
    return b.function


def _define_parallel_for(unit: Unit, base: ir.Value, drain: ir.Function) -> None:
    b = unit.function("cospan_parallel_for", VOID, [PTR, PTR, I64, I64], export=True)
    function, environment, tasks, limit = b.args
    state = _State(b, base)
    team = b.least(b.least(tasks, limit), state.read(THREADS))
    # The pool runs one job at a time. A nested loop, or a second caller's, runs on its own thread.
    with b.if_then(team > 1), b.if_then(state.replace(_BUSY, 0, 1)):
        state.write(_FUNCTION, b.convert("ptrtoint", function, I64))
        state.write(_ENVIRONMENT, b.convert("ptrtoint", environment, I64))
        state.write(_PENDING, tasks)
        if b.target.is_linux:
            state.write(_CALLER_CPU, _current_cpu(b))
        with b.loop(0, team) as thread:
            start, end = tasks * thread // team, tasks * (thread + 1) // team
            state.write(_seat(thread, _END), end)
            state.write(_seat(thread, _QUEUE), team * _TEAM_UNIT + (end - start))
        b.fence()
        with (
            b.loop(1, team) as thread,
            b.if_then(state.read(_seat(thread, _ASLEEP)) > 0),
            b.if_then(state.update("xchg", _seat(thread, _ASLEEP), 0) > 0),
        ):
            wake = unit.declare("PyThread_release_lock", VOID, [PTR])
            b.call(wake, [state.read_pointer(_seat(thread, _SEMAPHORE))])
        b.call_with(drain, 0, team)

        pauses, rounds = b.variable(0), b.pick(state.read(CROWDED) > 0, _CROWDED_ROUNDS, _PATIENT_ROUNDS)
        with b.repeat() as leave_unless:
            leave_unless(state.read(_PENDING) > 0)
            _pause(state, 0)
            pauses.set(pauses.get() + 1)
            # After this long, the worker that holds the last task may be waiting for our core.
            with b.if_then(pauses.get() > rounds * _PAUSES_A_ROUND):
                _offer_core(b)
                pauses.set(pauses.get() - _PAUSES_A_ROUND)
        state.write(_BUSY, 0)
        b.ret_void()
    with b.loop(0, tasks) as task:
        b.call_with(function, environment, task, 0)
    b.ret_void()


def _define_worker(unit: Unit, base: ir.Value, drain: ir.Function) -> None:
    step_aside = _define_step_aside(unit, base)
    b = unit.function("cospan_worker", VOID, [I64], export=True)
    (me,) = b.args
    state, pauses = _State(b, base), b.variable(0)
    with b.repeat():
        queue = state.read(_seat(me, _QUEUE))
        has_work, is_idle = b.if_else(queue % _TEAM_UNIT > 0)
        with has_work:
            with b.if_then(b.equal(state.read(CROWDED), 0)):
                b.call(step_aside, [])
            b.call_with(drain, me, queue // _TEAM_UNIT)
            pauses.set(0)
        with is_idle:
            _pause(state, me)
            pauses.set(pauses.get() + 1)
            with b.if_then(b.and_(b.equal(pauses.get() % _PAUSES_A_ROUND, 0), state.read(CROWDED) > 0)):
                _offer_core(b)
        with b.if_then(pauses.get() >= _IDLE_ROUNDS * _PAUSES_A_ROUND):
            # Whoever clears the flag decides: a caller then posts the semaphore, and we must consume that.
            state.write(_seat(me, _ASLEEP), 1, "seq_cst")
            sleeps = b.variable(I1(1))
            with b.if_then(state.read(_seat(me, _QUEUE), "seq_cst") % _TEAM_UNIT > 0):
                sleeps.set(b.equal(state.update("xchg", _seat(me, _ASLEEP), 0), 0))
            with b.if_then(sleeps.get()):
                wait = unit.declare("PyThread_acquire_lock", I32, [PTR, I32])
                b.call(wait, [state.read_pointer(_seat(me, _SEMAPHORE)), I32(1)])
            pauses.set(0)
    b.ret_void()


def build_library(unit: Unit) -> None:
    unit.is_optimised = False
    base = unit.zeros(8 * STATE_WORDS, export_as="cospan_pool_state")
    b = unit.function("cospan_thread_count", I64, [], export=True)
    b.ret(_State(b, base).read(THREADS))
    _define_expect(unit, base)
    drain = _define_drain(unit, base)
    _define_parallel_for(unit, base, drain)
    _define_worker(unit, base, drain)

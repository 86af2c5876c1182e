"""What a party receives says nothing: by statistics on runs, and by the structure of every protocol."""

import itertools
from collections import Counter

import numpy as np
import pytest

import cospan as cs
from cospan.check.arguments import type_of
from cospan.dialects.secure import circuit, messages
from cospan.dialects.secure.lowering.program import lower_placed
from cospan.dialects.secure.running import local, script
from tests.dialects.secure.cases import (
    ALICE,
    BOB,
    CAROL,
    CASES,
    NARROW,
    PUBLIC,
    TRIO,
    WIDE,
    protected,
    unchecked,
)
from tests.lowering import lowered

SAMPLES = 1024
PARTIES = ("alice", "bob", "carol")


def view_of(observer, diagram, secrets, monkeypatch, stream=messages.key_stream):
    """What one party receives when every element has the same secrets, and its own randomness is all zero.

    A mask that the party knows would look random and hide nothing, so only those that it lacks may count.
    """
    args = [np.full(SAMPLES, secret) for secret in secrets]
    protocol, random, received = cs.mpc.lower(diagram, *args), np.random.default_rng(0), []
    keys = (
        random.integers(0, 256, 16, np.uint8) * (observer not in group) for group in protocol._plan.groups
    )

    def unknown_to_observer(key, number, shape, dtype):
        return stream(key, number, shape, dtype) if key.any() else np.zeros(shape, dtype.numpy)

    def watch(sender, receiver, arrays):
        received.extend(array.reshape(SAMPLES, -1) for array in arrays if receiver == observer)

    monkeypatch.setattr(local, "fresh_key", keys.__next__)
    monkeypatch.setattr(script, "key_stream", unknown_to_observer)
    protocol.run(*args, watch=watch)
    return received


def rank_over_bits(columns):
    basis = {}
    for column in columns:
        vector = int.from_bytes(np.packbits(column).tobytes())
        while vector and vector.bit_length() in basis:
            vector ^= basis[vector.bit_length()]
        if vector:
            basis[vector.bit_length()] = vector
    return len(basis)


def looks_uniform(received):
    """Every bit is fair, and no sum or difference of messages is constant, as their low bits would show."""
    bits = np.concatenate(
        [np.unpackbits(np.ascontiguousarray(a).view(np.uint8), axis=1) for a in received], 1
    )
    lowest = [
        np.ones(SAMPLES, np.uint8),
        *((column & 1).astype(np.uint8) for a in received for column in a.T),
    ]
    assert len(lowest) < SAMPLES - 64
    is_fair = np.abs(bits.mean(0) - 0.5).max() < 6 * 0.5 / np.sqrt(SAMPLES)
    return is_fair and rank_over_bits(lowest) == len(lowest)


def network(x, y):
    return cs.sigmoid(cs.relu(x * y) - x)


@pytest.mark.slow
@pytest.mark.parametrize("observer", PARTIES)
@pytest.mark.parametrize(
    ("dtype", "secrets"), [(NARROW, (0.0, 0.0)), (NARROW, (-1.5, 900.0)), (WIDE, (3.0, 3.0))]
)
def test_what_a_party_receives_looks_uniform_whatever_the_secrets(observer, dtype, secrets, monkeypatch):
    assert looks_uniform(view_of(observer, unchecked(network, TRIO, dtype), secrets, monkeypatch))


@pytest.mark.parametrize("observer", PARTIES)
def test_each_trip_of_a_loop_has_new_masks(observer, monkeypatch):
    looping = unchecked(lambda x, y: cs.scan(lambda c, _: (x * y, c), x, np.zeros(3))[0], TRIO)
    assert looks_uniform(view_of(observer, looping, (2.0, 3.0), monkeypatch))


def test_no_stream_is_drawn_twice_in_nested_loops_and_branches_or_in_two_runs(monkeypatch):
    def nested(x):
        def trip(state):
            count, value = state
            return count + 1, cs.cond(count > 0, lambda v: v * v, lambda v: v * x[0], value)

        def outer(carry, _):
            return cs.while_loop(lambda state: state[0] < 3, trip, (0, carry))[1], None

        return cs.scan(outer, x, np.zeros(3))[0]

    drawn, protocol = Counter(), cs.mpc.lower(unchecked(nested), cs.f64[2])

    def noted(key, number, shape, dtype):
        drawn[key.tobytes(), number] += 1
        return messages.key_stream(key, number, shape, dtype)

    monkeypatch.setattr(script, "key_stream", noted)
    for _ in range(2):
        assert protocol(np.ones(2)).tolist() == [1, 1]
    assert len(drawn) > 2 * 9 and max(drawn.values()) == 2  # Once by each party of a pair.


def no_masks(key, number, shape, dtype):
    return np.zeros(shape, dtype.numpy)


def one_mask(key, number, shape, dtype):
    return messages.key_stream(key, 0, shape, dtype)


@pytest.mark.parametrize("observer", PARTIES)
@pytest.mark.parametrize("stream", [no_masks, one_mask])
def test_it_does_not_when_masks_are_removed_or_reused(observer, stream, monkeypatch):
    diagram = unchecked(lambda x, y: cs.relu(x * y) * (x * x), TRIO)
    assert not looks_uniform(view_of(observer, diagram, (-1.5, 900.0), monkeypatch, stream))


@pytest.fixture
def masks_that_all_know(monkeypatch):
    key = circuit.Circuit.key
    monkeypatch.setattr(circuit.Circuit, "key", lambda self, group: key(self, self.parties))


def test_it_does_not_when_the_receiver_knows_the_masks(masks_that_all_know, monkeypatch):
    assert not looks_uniform(view_of("bob", unchecked(cs.multiply, TRIO), (1.0, 2.0), monkeypatch))


def test_the_terms_of_a_reveal_are_uniform_but_for_their_sum(monkeypatch):
    outsider = unchecked(cs.multiply, cs.Host("dave"))
    received = view_of("dave", outsider, (3, 5), monkeypatch)
    assert np.all(sum(received) == 15)
    assert all(looks_uniform(some) for some in itertools.combinations(received, len(received) - 1))


def test_a_revealed_bool_shows_one_bit(monkeypatch):
    received = view_of("dave", unchecked(cs.less, cs.Host("dave")), (1.0, 2.0), monkeypatch)
    assert np.all(np.bitwise_xor.reduce(received) == 1)


def test_a_revealed_byte_shows_eight_bits(monkeypatch):
    received = view_of("dave", unchecked(lambda x: x.astype("uint8"), cs.Host("dave")), (300.0,), monkeypatch)
    assert np.all(sum(received) == 44)


def unmasked_messages(joint, program):
    """The messages that are not some value plus a whole mask that is new and unknown to their receiver.

    If there are none, each message is uniform given all before it, for ideal key streams.
    """
    depends, adds, masks_of, seen = {}, {}, dict.fromkeys(joint.parties, 0), dict.fromkeys(joint.parties, 0)
    for number, node in enumerate(program.steps):
        for inner, body in zip(joint.inner.get(node, ()), node.bodies):
            yield from unmasked_messages(inner, body)
        inputs = [(depends.get(wire, 0), adds.get(wire, 0), program.types[wire]) for wire in node.inputs]
        every = once = 0
        for needs, sums, type in inputs:
            once = once & ~needs | (sums & ~every if type == node.types[0] else 0)
            every |= needs
        if node.op.kind == "key_stream":
            every = once = 1 << number
            for party in joint.holders[node.outputs[0]]:
                masks_of[party] |= once
        elif node.op.kind == "tell":
            for party in set(node.op["receivers"]) - joint.holders[node.inputs[0]]:
                if not once & ~masks_of[party] & ~seen[party]:
                    yield node
                seen[party] |= every
        elif node.op.kind not in ("add", "subtract", "negative", "bitwise_xor"):
            once = 0
        depends.update(dict.fromkeys(node.outputs, every))
        adds.update(dict.fromkeys(node.outputs, once))


def unmasked_in(diagram, args):
    joint = lower_placed(lowered(diagram, list(map(type_of, args)), {}), None)
    return list(unmasked_messages(joint.circuit, joint.program))


@pytest.mark.parametrize("name", CASES)
def test_every_message_has_a_mask_of_its_own(name):
    function, *args = CASES[name]
    assert unmasked_in(unchecked(function, TRIO, WIDE if len(name) % 2 else NARROW), args) == []


def test_so_have_the_tests_of_ranges():
    looping = protected(lambda x, y: cs.scan(lambda c, r: (c * r, c), x[0], np.sqrt(x) + y), TRIO)
    assert unmasked_in(looping, [np.ones(3)] * 2) == []


def test_so_has_every_move_between_placements():
    places = [ALICE, cs.Host("dave"), cs.Additive(ALICE, BOB), cs.Additive(CAROL, "dave"), TRIO]
    places.append(cs.Replicated(BOB, "dave", "erin"))
    for source, target in itertools.product(places, places[2:]):
        assert unmasked_in(cs.Id().on(source) >> cs.negative.on(target), [np.zeros(3)]) == []


def test_a_reveal_is_found_to_have_none():
    assert len(unmasked_in(unchecked(cs.square, PUBLIC), [np.zeros(3)])) == 3


def test_so_are_masks_that_the_receiver_knows(masks_that_all_know):
    assert unmasked_in(unchecked(cs.multiply, TRIO), [np.zeros(3)] * 2)


def test_the_key_stream_is_aes_in_counter_mode():
    # Known answers: AES-128 of the zero block, and then of the block 1, under the zero key.
    stream = messages.key_stream(np.zeros(16, np.uint8), 0, (32,), cs.u8)
    assert stream.tobytes().hex() == "66e94bd4ef8a2c3b884cfa59ca342b2e58e2fccefa7e3061367f1d57a4e7455a"


def test_long_key_streams_do_not_repeat():
    key = messages.fresh_key()
    words = [messages.key_stream(key, number, (30_000,), cs.u64) for number in (1, 2)]
    assert len(np.unique(words)) == 60_000


def test_each_run_has_fresh_randomness():
    protocol, runs = cs.mpc.lower(unchecked(cs.square), cs.f64[4]), [[], []]
    for run in runs:
        protocol.run(np.ones(4), watch=lambda sender, receiver, arrays, run=run: run.extend(arrays))
    assert not np.any(runs[0][0] == runs[1][0])

"""Fixed-point dtypes and placements, as parts of a type."""

import pickle

import pytest

import cospan as cs
from cospan.types.placements import as_placement
from cospan.types.tensors import as_dtype, promote

TRIO = cs.Replicated("alice", "bob", "carol")


def test_a_type_prints_with_its_dtype_and_place():
    assert str(cs.fixed128(24, 40)["b", 8] @ TRIO) == "fixed128(24, 40)[b, 8] @ rep(alice, bob, carol)"
    assert cs.f32[3] @ "alice" == cs.f32[3] @ cs.Host("alice") != cs.f32[3]


@pytest.mark.parametrize(
    "place", [TRIO, cs.Host("a"), cs.Additive("a", "b"), cs.Mirrored("a", "b", "c")], ids=str
)
def test_types_are_read_pickled_and_saved_with_their_place(place):
    type = cs.fixed64(24, 16)["n"] @ place
    assert (as_dtype(str(type.dtype)), as_placement(str(place))) == (type.dtype, place)
    assert pickle.loads(pickle.dumps(type)) == type
    assert cs.from_text(cs.negative.typed(type).to_text()).check().outputs == (type,)


@pytest.mark.parametrize("bits", [(40, 25), (0, 0), (-1, 8), (8.0, 8), (True, 8)])
def test_bits_must_be_counts_that_fit_the_ring(bits):
    with pytest.raises(cs.CheckError, match="bits"):
        cs.fixed64(*bits)


def test_promotion_holds_both():
    assert promote(cs.f32, cs.fixed64(8, 8), cs.u64) == cs.fixed64(8, 8)
    assert promote(cs.fixed64(20, 8), cs.fixed128(4, 30)) == cs.fixed128(20, 30)
    with pytest.raises(cs.CheckError, match="no dtype of 64 bits"):
        promote(cs.fixed64(60, 2), cs.fixed64(2, 60))


@pytest.mark.parametrize("names", [("a", "a", "b"), ("a", "b", "c d"), ("a", "b", "../c"), ("a", "b", 3)])
def test_parties_have_different_plain_names(names):
    with pytest.raises(cs.CheckError, match="part"):
        cs.Replicated(*names)

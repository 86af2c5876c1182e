"""Parties over gRPC on loopback: threads of this process, and a process where one must die or freeze."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cospan as cs
from cospan.dialects.secure.running import network, party
from cospan.dialects.secure.running.config import read_config
from cospan.mpc.trial import write_config, write_identity
from tests.dialects.secure.cases import ALICE, BOB, CAROL, NARROW, PUBLIC, TRIO, X, Y, protected

PRODUCT = protected(lambda x, y: cs.relu(x * y))
INPUTS = {"alice": {0: X}, "bob": {1: Y}, "carol": {}}


def configured(folder, diagram=PRODUCT, timeout=100, connect_timeout=100):
    write_config(folder, diagram)
    config = folder / "config.toml"
    text = config.read_text().replace("\ntimeout = 60", f"\ntimeout = {timeout}")
    config.write_text(text.replace("connect_timeout = 60", f"connect_timeout = {connect_timeout}"))
    return config


def run_all(config, inputs=INPUTS, **own_configs):
    """Each party's outcome, or its error."""
    with ThreadPoolExecutor(len(inputs)) as pool:
        runs = {
            name: pool.submit(cs.mpc.run_party, own_configs.get(name, config), name, own)
            for name, own in inputs.items()
        }
        return {name: run.exception() or run.result() for name, run in runs.items()}


def assert_all_say(outcomes, cause):
    for name, outcome in outcomes.items():
        assert isinstance(outcome, cs.mpc.PartyError) and cause in str(outcome), (name, outcome)


def test_each_party_gets_its_own_results_and_sends_what_was_reported(tmp_path):
    def function(x, y, scale):
        return {"top": x.max(), "grid": x[:, None] * y}, cs.scan(lambda c, r: (c * scale, c), x[:2], y[:3])[0]

    args = np.linspace(-1, 1, 4), np.arange(40_000) / 4096, np.float32(0.5)  # The grid takes several frames.
    diagram = cs.mpc.protect(
        function, inputs=[ALICE, BOB, PUBLIC], output=[CAROL, ALICE], on=TRIO, dtype=NARROW
    )
    inputs = {"alice": {0: args[0], 2: args[2]}, "bob": {1: args[1], 2: args[2]}, "carol": {2: args[2]}}
    outcomes = run_all(configured(tmp_path, diagram), inputs)
    assert [list(outcome.outputs) for outcome in outcomes.values()] == [[1], [], [0]]
    np.testing.assert_allclose(outcomes["carol"].outputs[0]["grid"], np.outer(*args[:2]), atol=1e-4)
    np.testing.assert_allclose(outcomes["alice"].outputs[1], args[0][:2] / 8, atol=1e-4)
    sent = {(name, to): count for name, outcome in outcomes.items() for to, count in outcome.sent.items()}
    assert sent == cs.mpc.lower(diagram, *args).cost.sent


def test_only_the_receiver_hears_that_a_result_is_withheld(tmp_path):
    outcomes = run_all(configured(tmp_path), {"alice": {0: X * 1e4}, "bob": {1: Y * 1e4}, "carol": {}})
    assert isinstance(outcomes["carol"], cs.OutOfRange) and "withheld" in str(outcomes["carol"])
    assert outcomes["alice"].outputs == outcomes["bob"].outputs == {}


def test_a_party_with_another_program_is_refused(tmp_path):
    config = configured(tmp_path / "honest")
    shutil.copytree(config.parent, tmp_path / "other")
    cs.save(protected(lambda x, y: x + 0 * y), tmp_path / "other/program.cospan")
    assert_all_say(run_all(config, carol=tmp_path / "other/config.toml"), "for running a different program")


@pytest.mark.parametrize("whose", ["new", "bob's"])
def test_a_party_with_the_wrong_certificate_is_refused(tmp_path, whose):
    config, other = configured(tmp_path / "honest", connect_timeout=1.5), tmp_path / "other"
    shutil.copytree(config.parent, other)
    (other / "carol/private.key").unlink()
    write_identity("carol", other / "carol/private.key", other / "carol.crt")
    if whose == "bob's":  # One that alice does trust, but as somebody else.
        shutil.copy(other / "carol.crt", other / "bob.crt")
        shutil.copy(config.parent / "bob.crt", other / "carol.crt")
        shutil.copy(config.parent / "bob/private.key", other / "carol/private.key")
    outcomes = run_all(config, carol=other / "config.toml")
    assert_all_say(outcomes, "certificate")
    assert "carol at 127.0.0.1" in str(outcomes["alice"]) or whose == "bob's"


def test_a_client_that_is_not_a_party_is_given_nothing(tmp_path):
    grpc = pytest.importorskip("grpc")
    settings = read_config(configured(tmp_path, connect_timeout=1.5))
    alice, options = (
        settings.member("alice"),
        [("grpc.ssl_target_name_override", "cospan-party"), ("grpc.enable_http_proxy", 0)],
    )
    write_identity("bob", tmp_path / "stranger.key", tmp_path / "stranger.crt")

    def first_frame(*identity):
        credentials = grpc.ssl_channel_credentials(
            *(path.read_bytes() for path in (alice.certificate, *identity))
        )
        with grpc.secure_channel(alice.address, credentials, options) as channel:
            return next(channel.unary_stream("/cospan.Party1/Listen")(b"", timeout=100))

    own = settings.network("alice")
    own._start_server()
    try:
        for identity in ((), (tmp_path / "stranger.key", tmp_path / "stranger.crt")):
            with pytest.raises(grpc.RpcError):
                first_frame(*identity)
        assert first_frame(settings.member("bob").key, settings.member("bob").certificate)
    finally:
        own._close(None)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"alice": {0: X}, "bob": {}, "carol": {}}, "no party has input 1"),
        ({"alice": {0: X}, "bob": {}, "carol": {1: Y}}, "input 1 must come from bob, but comes from carol"),
    ],
)
def test_inputs_must_come_from_their_owners(tmp_path, inputs, cause):
    assert_all_say(run_all(configured(tmp_path), inputs), cause)


def test_public_inputs_must_be_equal(tmp_path):
    diagram = cs.mpc.protect(cs.multiply, inputs=[ALICE, PUBLIC], output=BOB, on=TRIO)
    inputs = {"alice": {0: X, 1: Y}, "bob": {1: Y}, "carol": {1: Y + 1}}
    assert_all_say(run_all(configured(tmp_path, diagram), inputs), "have different values")


def test_the_others_learn_of_an_error_but_not_what_it_was(tmp_path):
    outcomes = run_all(configured(tmp_path), INPUTS | {"bob": {1: Y * 1e9}})
    assert isinstance(outcomes.pop("bob"), cs.mpc.OutOfRange)
    assert_all_say(outcomes, "bob stopped: it met an error of its own")


TIMEOUT, PAIR = 2, ("alice", "bob")


def until(holds):
    deadline = time.monotonic() + 100
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Clock:
    """The parties' time. It passes only once they have heard each other, however busy the machine is."""

    sleep = staticmethod(time.sleep)

    def __init__(self, monkeypatch):
        self.now, self.networks = 0.0, {}
        connect = network.Network.__enter__

        def noted(own):
            self.networks[own.name] = connect(own)
            return own

        monkeypatch.setattr(network, "time", self)
        monkeypatch.setattr(network.Network, "__enter__", noted)

    def monotonic(self):
        return self.now

    def wait_for_carol(self, runs, alive):
        """Lets time pass while alice and bob wait, until they give up. Gives their errors."""
        until(lambda: {*PAIR} <= self.networks.keys())
        pair = [self.networks[name] for name in PAIR]

        def is_over():
            return any(own._is_closed for own in pair)

        def is_quiet():
            links = [(name, link) for own in pair for name, link in own._links.items() if name in alive]
            return all(link.heard_at == self.now and link.is_waiting == (k != "carol") for k, link in links)

        while not is_over():
            until(lambda: is_over() or is_quiet())
            self.now += TIMEOUT / 4
        return {name: runs[name].exception() for name in PAIR}


@pytest.mark.slow
def test_a_party_that_is_alive_but_stuck_is_named(tmp_path, monkeypatch):
    clock, config = Clock(monkeypatch), configured(tmp_path, timeout=TIMEOUT)
    run_alone, stuck, released = party.run_alone, threading.Event(), threading.Event()

    def stuck_at_carol(plan, own, *args):
        if own.name == "carol":
            stuck.set()
            released.wait()
        return run_alone(plan, own, *args)

    monkeypatch.setattr(party, "run_alone", stuck_at_carol)
    with ThreadPoolExecutor(3) as pool:
        runs = {name: pool.submit(cs.mpc.run_party, config, name, own) for name, own in INPUTS.items()}
        try:
            until(stuck.is_set)
            errors = clock.wait_for_carol(runs, alive=INPUTS)
        finally:
            released.set()
    assert_all_say(errors, "carol stalled: no message")
    assert clock.now > TIMEOUT


SIGNALS_ITSELF = """
import os, signal, sys
from cospan.dialects.secure.running import party
from cospan.mpc import run_party
party.run_alone = lambda *args: os.kill(os.getpid(), getattr(signal, sys.argv[2]))
run_party(sys.argv[1], "carol")
"""


@contextmanager
def carol_signalling_herself(config, signal):
    """Her process, and the runs of the others. She has the real clock, so she is given more patience."""
    own = config.with_name("carol.toml")
    own.write_text(config.read_text().replace(f"\ntimeout = {TIMEOUT}", "\ntimeout = 100"))
    with (
        subprocess.Popen([sys.executable, "-c", SIGNALS_ITSELF, own, signal]) as carol,
        ThreadPoolExecutor(2) as pool,
    ):
        try:
            yield carol, {name: pool.submit(cs.mpc.run_party, config, name, INPUTS[name]) for name in PAIR}
        finally:
            carol.kill()


def test_a_process_that_dies_ends_the_run_at_once(tmp_path, monkeypatch):
    Clock(monkeypatch)
    with carol_signalling_herself(configured(tmp_path, timeout=TIMEOUT), "SIGKILL") as (_, runs):
        assert_all_say({name: run.exception(100) for name, run in runs.items()}, "carol died")


@pytest.mark.slow
def test_a_process_that_freezes_ends_the_run_in_time(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    with carol_signalling_herself(configured(tmp_path, timeout=TIMEOUT), "SIGSTOP") as (carol, runs):
        assert os.WIFSTOPPED(os.waitpid(carol.pid, os.WUNTRACED)[1])
        errors = clock.wait_for_carol(runs, alive=PAIR)
    assert_all_say(errors, "carol stalled")
    assert clock.now > TIMEOUT

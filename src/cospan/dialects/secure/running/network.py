"""Ordered streams of bytes between the parties, over gRPC with mutual TLS.

Each party serves one stream to each other party, which opens it as a client. A stream carries data, signs of
life while there is none, and at last a frame that says how its sender ended.
"""

from __future__ import annotations

import math
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self

from cospan.dialects.secure.running.certificates import SERVER_NAME, read_certificate
from cospan.support.errors import CospanError
from cospan.support.extras import require

_SERVICE, _METHOD = "cospan.Party1", "Listen"
_DATA, _ALIVE, _FINISHED, _STOPPED = b"D", b"A", b"F", b"S"
_STATE = struct.Struct("<Q?")
"""In a sign of life: how many messages the sender has dealt with, and whether it is waiting for one."""

_FRAME_BYTES = 1 << 20
_LONGEST_REASON = 1000
_RETRY_SECONDS, _PARTING_SECONDS = 0.05, 2.0
_CLIENT_OPTIONS = (
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class PartyError(CospanError):
    """Another party is missing, was refused, disagrees or stopped. The message holds nothing secret."""


class Peer(NamedTuple):
    address: str
    certificate: bytes


@dataclass
class _Link:
    """Both streams between this party and one other."""

    peer: Peer
    outbox: queue.SimpleQueue[bytes] = field(default_factory=queue.SimpleQueue)
    is_served: bool = False
    drained: threading.Event = field(default_factory=threading.Event)
    inbox: bytearray = field(default_factory=bytearray)
    heard_at: float | None = None
    steps: int = 0
    is_waiting: bool = False
    is_finished: bool = False
    obstacle: str = "no answer"
    """Why the latest attempt to connect failed."""


class Network:
    """A context in which one party is connected to all the others.

    A wait fails once some party has been silent, or none has got any further, for `timeout` seconds.
    """

    def __init__(
        self, name: str, key: bytes, peers: Mapping[str, Peer], timeout: float, connect_timeout: float
    ) -> None:
        self.name, self._key, self._own = name, key, peers[name]
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._tick = min(timeout / 8, 1.0)
        self._links = {party: _Link(peer) for party, peer in peers.items() if party != name}
        self._grpc = require("grpc", extra="mpc")
        self._changed = threading.Condition()
        self._failure: str | None = None
        self._steps, self._is_waiting, self._is_closed = 0, False, False
        self._progress_at, self._resumed_at = time.monotonic(), -math.inf
        self._channels: list[Any] = []

    @property
    def others(self) -> list[str]:
        return sorted(self._links)

    def __enter__(self) -> Self:
        self._start_server()
        try:
            for party, link in self._links.items():
                credentials = self._grpc.ssl_channel_credentials(
                    link.peer.certificate, self._key, self._own.certificate
                )
                self._channels.append(
                    self._grpc.secure_channel(f"dns:///{link.peer.address}", credentials, _CLIENT_OPTIONS)
                )
                threading.Thread(target=self._listen, args=(party, self._channels[-1]), daemon=True).start()
            self._await_everyone()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                for link in self._links.values():
                    link.outbox.put(_FINISHED)
                self._wait(lambda: all(link.is_finished for link in self._links.values()))
        finally:
            self._close(error)

    def send(self, receiver: str, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            self._links[receiver].outbox.put(_DATA + data[start : start + _FRAME_BYTES])
        self._steps += 1

    def receive(self, sender: str, count: int) -> bytearray:
        link = self._links[sender]
        self._wait(lambda: len(link.inbox) >= count or link.is_finished)
        with self._changed:
            if len(link.inbox) < count:
                raise PartyError(f"{sender} finished before it had sent all that the program needs")
            data = link.inbox[:count]
            del link.inbox[:count]
        self._steps += 1
        return data

    def _start_server(self) -> None:
        grpc, own = self._grpc, self._own
        handlers = {_METHOD: grpc.unary_stream_rpc_method_handler(self._serve)}
        self._workers = ThreadPoolExecutor(len(self._links) + 1)
        self._server = grpc.server(
            self._workers,
            [grpc.method_handlers_generic_handler(_SERVICE, handlers)],
            options=[("grpc.so_reuseport", 0)],
        )
        trusted = b"".join(link.peer.certificate for link in self._links.values())
        credentials = grpc.ssl_server_credentials(
            [(self._key, own.certificate)], trusted, require_client_auth=True
        )
        try:
            self._server.add_secure_port(own.address, credentials)
        except RuntimeError:
            raise PartyError(
                f"{self.name} cannot listen on {own.address}: it is in use, or is not this machine"
            ) from None
        self._server.start()

    def _serve(self, request: bytes, context: Any) -> Iterator[bytes]:
        """The stream for whichever party has the client's certificate, and only once."""
        shown = read_certificate(context.auth_context()["x509_pem_cert"][0], "the client's certificate")
        with self._changed:
            link = next((link for link in self._links.values() if link.peer.certificate == shown), None)
            if link is None or link.is_served:
                context.abort(
                    self._grpc.StatusCode.PERMISSION_DENIED, "unknown party, or one that is connected already"
                )
                return
            link.is_served = True
        try:
            frame = self._sign_of_life()
            while context.is_active():
                yield frame
                if frame[:1] in (_FINISHED, _STOPPED):
                    return
                try:
                    frame = link.outbox.get(timeout=self._tick)
                except queue.Empty:
                    frame = self._sign_of_life()
        finally:
            link.drained.set()

    def _sign_of_life(self) -> bytes:
        return _ALIVE + _STATE.pack(self._steps, self._is_waiting)

    def _listen(self, party: str, channel: Any) -> None:
        link, call = self._links[party], channel.unary_stream(f"/{_SERVICE}/{_METHOD}")
        while not self._is_closed:
            try:
                for frame in call(b""):
                    self._note(party, frame[:1], frame[1:])
                break
            except self._grpc.RpcError as error:
                if link.heard_at is not None:
                    break
                link.obstacle = str(error.details())
                time.sleep(_RETRY_SECONDS)
            except ValueError:  # The channel was closed meanwhile.
                return
        with self._changed:
            if not link.is_finished:
                self._failure = self._failure or f"{party} died, or the connection to it broke"
            self._changed.notify_all()

    def _note(self, party: str, kind: bytes, body: bytes) -> None:
        link = self._links[party]
        with self._changed:
            link.heard_at, steps = time.monotonic(), link.steps
            if kind == _DATA:
                link.inbox += body
            elif kind == _ALIVE:
                link.steps, link.is_waiting = _STATE.unpack(body)
            elif kind == _FINISHED:
                link.is_finished = True
            else:
                reason = body[:_LONGEST_REASON].decode(errors="replace")
                self._failure = self._failure or f"{party} stopped: {reason}"
            if kind != _ALIVE or link.steps != steps:
                self._progress_at = link.heard_at
            self._changed.notify_all()

    def _await_everyone(self) -> None:
        def missing() -> list[str]:
            return [party for party, link in self._links.items() if link.heard_at is None]

        with self._changed:
            self._is_waiting = True
            self._changed.wait_for(lambda: not missing() or self._failure, self._connect_timeout)
            self._is_waiting = False
            if absent := {party: self._links[party] for party in missing()}:
                places = " or ".join(f"{party} at {link.peer.address}" for party, link in absent.items())
                cause = f"no connection to {places} in {self._connect_timeout:g} s"
                reasons = "it is not running, or one side's certificate is not the one in the other's config"
                obstacles = "".join(f"\n  {link.obstacle}" for link in absent.values())
                raise PartyError(self._failure or f"{cause}: {reasons}{obstacles}")

    def _wait(self, is_over: Callable[[], bool]) -> None:
        with self._changed:
            self._progress_at, self._is_waiting = time.monotonic(), True
            try:
                while not is_over():
                    if cause := self._failure or self._stall():
                        raise PartyError(cause)
                    before = time.monotonic()
                    self._changed.wait(self._tick)
                    if time.monotonic() - before > self._timeout / 2:
                        self._resumed_at = time.monotonic()
            finally:
                self._is_waiting = False

    def _stall(self) -> str | None:
        since = time.monotonic() - self._timeout
        if self._resumed_at >= since:  # This process was not running, so it cannot judge the others yet.
            return None
        running = {party: link for party, link in self._links.items() if not link.is_finished}
        if silent := [party for party, link in running.items() if (link.heard_at or 0) < since]:
            return f"{' and '.join(silent)} stalled: nothing was heard for {self._timeout:g} s"
        if self._progress_at >= since:
            return None
        busy = [party for party, link in running.items() if not link.is_waiting] or list(running)
        remedy = "if one step may take longer, raise timeout"
        return f"{' and '.join(busy)} stalled: no message for {self._timeout:g} s; {remedy}"

    def _close(self, error: BaseException | None) -> None:
        """A party's own error may tell of its values, so the others learn only that there was one."""
        reason = error.cause if isinstance(error, PartyError) else "it met an error of its own"
        self._is_closed, deadline = True, time.monotonic() + min(self._timeout, _PARTING_SECONDS)
        for link in self._links.values():
            link.outbox.put(_STOPPED + reason.encode())
        for link in self._links.values():
            if link.heard_at is not None:
                link.drained.wait(max(deadline - time.monotonic(), 0))
        for channel in self._channels:
            channel.close()
        self._server.stop(max(deadline - time.monotonic(), 0)).wait()
        self._workers.shutdown(wait=False)

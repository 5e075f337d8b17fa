"""Reliable-connection queue pairs, connected as NCCL does it. Nothing is released: the process ends instead."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref
from typing import Mapping

from ..probes.libibverbs import Library, VerbsError
from ..records.rdma import ConnectQueues, QueueAddress, QueueSpec
from . import verbs_structs as c

ACCESS = 7  # local write, remote write, remote read
_RELIABLE = 2
_ETHERNET = 2
_GRH_REQUIRED = 1  # of a port's flags
RDMA_WRITE, RDMA_READ = 0, 4
# A state of ibv_modify_qp, and the mask of the attributes that reaching it takes.
_TO_INIT = (1, 1 | 1 << 3 | 1 << 4 | 1 << 5)
_TO_RECEIVE = (2, 1 | 1 << 7 | 1 << 8 | 1 << 12 | 1 << 15 | 1 << 17 | 1 << 20)
_TO_SEND = (3, 1 | 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13 | 1 << 16)
# A try lasts 4 µs × 2^16, a quarter of a second. Soft-RoCE reads seven retries as "for ever".
_TIMEOUT, _RETRIES = 16, 6
COMPLETION_SECONDS = 5
_CONNECTS_AT_ONCE = 64
_STATUSES = {4: "local protection error", 10: "remote access error", 12: "retries exceeded"}


class OpenAdapter:
    def __init__(self, library: Library, device: int, completions: int) -> None:
        self.library = library
        self.context = library.call("ibv_open_device", device)
        self.calls = c.ibv_context.from_address(self.context)
        self.domain = library.call("ibv_alloc_pd", self.context)
        self.completions = library.call("ibv_create_cq", self.context, completions, None, None, 0)


class QueuePair:
    def __init__(self, device: OpenAdapter, spec: QueueSpec, inbox: int, key: int, depth: int) -> None:
        """The peer may write at `inbox`, and `depth` of our own requests may be under way."""
        library = device.library
        self._library, self.device, self._spec = library, device, spec
        port, gid = c.ibv_port_attr(), ctypes.create_string_buffer(16)
        library.call("ibv_query_port", device.context, spec.port, byref(port))
        library.call("ibv_query_gid", device.context, spec.port, spec.gid_index, gid)
        self._ethernet = port.link_layer == _ETHERNET
        wanted = c.ibv_qp_init_attr(
            None, device.completions, device.completions, None, (depth, 1, 1, 1, 0), _RELIABLE, 1
        )
        self._pair = library.call("ibv_create_qp", device.domain, byref(wanted))
        self.address = QueueAddress(
            number=c.ibv_qp.from_address(self._pair).qp_num,
            lid=port.lid,
            gid=gid.raw.hex(),
            mtu=port.active_mtu,
            memory=inbox,
            key=key,
            # Subnets reuse LIDs and queue numbers, so a packet for another one may reach a queue that it isn't for.
            sequence=int.from_bytes(os.urandom(3), "big"),
            needs_route_header=not self._ethernet and bool(port.flags & _GRH_REQUIRED),
        )

    def connect(self, peer: QueueAddress, request: ConnectQueues) -> None:
        self.peer = peer
        path = c.ibv_ah_attr(dlid=peer.lid, sl=request.service_level, port_num=self._spec.port)
        # Of an InfiniBand prefix only the last two bytes name the subnet.
        routed = not self._ethernet and peer.gid[12:16] != self.address.gid[12:16]
        if self._ethernet or routed or self.address.needs_route_header:
            path.is_global = 1
            path.grh = c.ibv_global_route(
                sgid_index=self._spec.gid_index, hop_limit=255, traffic_class=request.traffic_class
            )
            ctypes.memmove(path.grh.dgid, bytes.fromhex(peer.gid), 16)
            if routed:
                path.dlid = int(peer.gid[8:12], 16) or peer.lid  # its router's LID, where the GID has one
        mtu = min(peer.mtu, self.address.mtu)
        self._move(_TO_INIT, pkey_index=request.pkey_index, port_num=self._spec.port, qp_access_flags=ACCESS)
        self._move(
            _TO_RECEIVE,
            path_mtu=mtu,
            dest_qp_num=peer.number,
            rq_psn=peer.sequence,
            ah_attr=path,
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )
        first = self.address.sequence
        self._move(_TO_SEND, sq_psn=first, timeout=_TIMEOUT, retry_cnt=_RETRIES, rnr_retry=_RETRIES, max_rd_atomic=1)

    def _move(self, step: tuple[int, int], **attributes: object) -> None:
        self._library.call("ibv_modify_qp", self._pair, byref(c.ibv_qp_attr(qp_state=step[0], **attributes)), step[1])

    def request(self, number: int, opcode: int, piece: c.ibv_sge) -> c.ibv_send_wr:
        """It points at `piece`, which the caller must keep."""
        return c.ibv_send_wr(number, None, ctypes.addressof(piece), 1, opcode, 0, 0, self.peer.memory, self.peer.key)

    def post(self, work: c.ibv_send_wr) -> str | None:
        """The error, if there is one."""
        status = self.device.calls.post_send(self._pair, byref(work), byref(ctypes.c_void_p()))
        return f"ibv_post_send: {os.strerror(status)}" if status else None


def connect_all(queues: Mapping[int, QueuePair], request: ConnectQueues) -> list[str | None]:
    from concurrent.futures import ThreadPoolExecutor

    def one(number: int, peer: QueueAddress | None) -> str | None:
        try:
            if peer:
                queues[number].connect(peer, request)
        except VerbsError as error:
            return str(error)
        return None

    # On RoCE each one waits for ARP, which takes seconds if the peer is on another rail.
    with ThreadPoolExecutor(_CONNECTS_AT_ONCE) as pool:
        return list(pool.map(one, range(len(request.peers)), request.peers))


def in_words(status: int) -> str:
    return _STATUSES.get(status, f"completion status {status}")

"""The link between a server and its DPU. A card's is too slow for data, so this carries none."""

import selectors
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

from offpath.targets.vm import switch

#: What a card's end has from the factory.
DPU_MAC = "00:1a:ca:ff:ff:01"
_ARP, _IPV4, _ICMP, _TCP, _UDP, _SSH = b"\x08\x06", b"\x08\x00", 1, 6, 17, 22


def refusal(frame: bytes) -> str | None:
    """`None` for ARP, ping and SSH. Otherwise what it is, or "" for a network's own chatter."""
    kind, packet = frame[12:14], frame[14:]
    if kind == _ARP or (kind == _IPV4 and packet[9] == _ICMP):
        return None
    if kind != _IPV4 or frame[0] & 1 or packet[9] not in (_TCP, _UDP):
        return ""
    ports = struct.unpack_from("!HH", packet, 4 * (packet[0] & 15))
    if packet[9] == _TCP and _SSH in ports:
        return None
    return (
        f"{'TCP' if packet[9] == _TCP else 'UDP'} to {socket.inet_ntoa(packet[16:20])}:{ports[1]}"
    )


class Link:
    """What it refuses is listed in `log`."""

    def __init__(self, log: Path) -> None:
        (near, self.host), (far, self.dpu) = switch.cable(), switch.cable()
        log.write_text("")
        threading.Thread(target=self._run, args=(near, far, log), daemon=True).start()

    @staticmethod
    def _run(near: socket.socket, far: socket.socket, log: Path) -> None:
        selector, refused = selectors.DefaultSelector(), {""}
        selector.register(near, selectors.EVENT_READ, far)
        selector.register(far, selectors.EVENT_READ, near)
        while True:
            for key, _ in selector.select():
                frame = (near if key.data is far else far).recv(switch.MAX_FRAME)
                if (what := refusal(frame)) is None:
                    with suppress(BlockingIOError):
                        key.data.send(frame, socket.MSG_DONTWAIT)
                elif what not in refused:
                    refused.add(what)
                    log.write_text("".join(f"{it}\n" for it in sorted(refused) if it))

"""Switches for a lab: its bridge becomes the spine, and its nodes move to bridges that hang on it by an uplink each."""

from preflight.job.hosts import fold


class Leaves:
    def __init__(self, lab, size):
        self._lab, nodes = lab, list(lab.specs)
        self.nodes = {f"leaf{at // size + 1}": nodes[at : at + size] for at in range(0, len(nodes), size)}
        links = []
        for leaf, its in self.nodes.items():
            links += [f"link add {leaf} type bridge", f"link add {leaf}-up type veth peer {leaf}-down"]
            links += [f"link set {leaf} up", f"link set {leaf}-down master br-eth0 up"]
            links += [f"link set {port} master {leaf} up" for port in (f"{leaf}-up", *(f"{n}-eth0" for n in its))]
        lab.sh("\n".join(f"ip {link}" for link in links))
        lab.sh("\n".join(f"ip link show {leaf}-{end}" for leaf in self.nodes for end in ("up", "down")))
        self.file = lab.folder / "topology.conf"
        lines = [f"SwitchName={leaf} Nodes={fold(its)}" for leaf, its in self.nodes.items()]
        self.file.write_text("\n".join([*lines, f"SwitchName=spine Switches={fold(self.nodes)}\n"]))

    def via(self):
        """Flags that reach the nodes past the switches, as a management network does."""
        enter = self._lab.folder / "enter"
        cases = "\n".join(f'{node}) exec {" ".join(self._lab.inside(node))} "$@";;' for node in self._lab.specs)
        enter.write_text(f"#!/bin/sh\nnode=$1; shift\ncase $node in\n{cases}\nesac\n")
        enter.chmod(0o755)
        return ["--via", f"{enter} {{host}}"]

    def throttle(self, *ports, on=None):
        for port in ports:
            self._lab.sh(f"tc qdisc add dev {port} root tbf rate 40mbit burst 32k latency 50ms", on=on)

    def repair(self, *ports, on=None):
        for port in ports:
            self._lab.sh(f"tc qdisc del dev {port} root", on=on)

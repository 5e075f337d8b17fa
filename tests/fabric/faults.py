"""Faults for a simulated fabric, each with the one problem that it should give."""

FAULTS = ("none", "slow uplink", "cut uplink", "slow leaf", "dead leaf", "slow node", "slow port", "slow adapter")


def plant(fabric, fault, chance, rails=8):
    host, rail = chance.choice(fabric.hosts), chance.randrange(rails)
    group, gigabits = fabric.group[host], chance.uniform(20, 250)
    leaf = next(
        plug.leaf for plug in fabric.job.topology.plugs if plug.host == host and plug.adapter in ("", f"mlx5_{rail}")
    )
    fabric.limits = {
        "none": {},
        "slow uplink": {(way, group, rail): gigabits for way in chance.choice([["up"], ["down"], ["up", "down"]])},
        "cut uplink": {("up", group, rail): 0},
        "slow leaf": {("leaf", group, rail): gigabits},
        "dead leaf": {("leaf", group, rail): 0},
        "slow node": {(way, host, each): gigabits for way in ("out", "in") for each in range(rails)},
        "slow port": {(chance.choice(["out", "in"]), host, rail): gigabits},
        "slow adapter": {("adapter", host, rail): gigabits},
    }[fault]
    if fault.endswith(("uplink", "leaf")):
        return [("net.switch", "warn" if fault.startswith("slow") else "fail", "link", [leaf])]
    return [("rdma.bandwidth", "warn", "node", [host])] if fabric.limits else []

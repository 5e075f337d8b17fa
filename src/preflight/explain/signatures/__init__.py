"""What failures look like in logs, a module for each family. `patterns.LinePattern` says how one is read."""

from preflight.explain.signatures import amd, deaths, echoes, gpu, host, launch, program, rdma, sockets

_FAMILIES = (gpu, amd, sockets, rdma, host, deaths, launch, program, echoes)
SIGNATURES = [signature for family in _FAMILIES for signature in family.SIGNATURES]

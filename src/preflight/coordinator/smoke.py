"""The all-reduce on the nodes that are still fit, and what follows when it fails."""

import asyncio

from preflight.analysis import rounds, speed, switches
from preflight.analysis.fitness import fit_hosts
from preflight.analysis.trials import Diagnosis, Trial
from preflight.analysis.view import MEASUREMENTS_TO_ACCUSE
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.isolation import Group, Isolation
from preflight.coordinator.ranks import RoundRunner
from preflight.facts import EVERYTHING, Purpose, Round
from preflight.job.hosts import fold
from preflight.judging.declare import findings_of
from preflight.report.build import good_hosts

_OF_EACH_GPU = ("gpu_work", "gpu_times")  # a round on one node yields these too
_FACTS = (*_OF_EACH_GPU, "all_reduce", "collectives", "timings", "work_times")


@step(adds=_FACTS, disturbs=EVERYTHING)
async def all_reduce(fleet: Fleet) -> None:
    await _AllReduce(fleet).run()


class _AllReduce:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._backend = fleet.view().smoke_backend or "gloo"
        self._runner = RoundRunner(fleet, self._backend)
        self._bench = _NodeBench(fleet, self._runner, self._fit())

    async def run(self) -> None:
        fleet, bench = self._fleet, self._bench
        if "all_reduce" not in fleet.wanted:
            if self._backend == "nccl":
                await bench.run([(host,) for host in bench.hosts], "alone")
            return
        while bench.hosts and not all(await bench.run([tuple(bench.hosts)], "whole")):
            if (fit := self._fit()) == bench.hosts:
                await self._isolate()
                break
            bench.hosts = fit  # a node was lost, or its CUDA doesn't start: another check says so
        await self._measure_again()
        await self._prove_needed()

    def _fit(self) -> list[str]:
        cluster, checks = self._fleet.view(), self._fleet.ready(*_OF_EACH_GPU)
        # The all-reduce has a store of its own, so the master's port is nothing to it. But if the port is all that
        # keeps a host out, the job will run without that host, and so must the proof.
        others = [check for check in checks if "rendezvous" not in check.needs]
        hosts = fit_hosts(cluster, findings_of(checks, cluster)) or fit_hosts(cluster, findings_of(others, cluster))
        return [host for host in hosts if not rounds.cannot_start(cluster.all_nodes[host])]

    async def _isolate(self) -> None:
        bench = self._bench
        if len(bench.hosts) > 1:
            await Isolation(bench).run()  # first, so that no switch is taken for the cure of a bad node
        cured = await self._try_switches() if self._backend == "nccl" else set()
        if len(bench.hosts) == 1:
            await bench.run([tuple(bench.hosts)], "whole")  # one failure may be chance, and so may its cure
        diagnosis = Diagnosis(bench.members(), bench.trials())
        narrowed = diagnosis.fail_alone[:1] if diagnosis.nobody_passes else diagnosis.fail_alone
        benches = {host: _GpuBench(self._fleet, self._runner, host) for host in narrowed}
        searches = [Isolation(gpus, host not in cured) for host, gpus in benches.items() if len(gpus.members()) > 1]
        await asyncio.gather(*(search.run() for search in searches))

    async def _try_switches(self) -> set[str]:
        """On the smallest groups that still fail, side by side. Gives the hosts that a switch cured."""
        cluster = self._fleet.view()

        async def cure(failed: Round) -> Group:
            group = {host: self._runner.local_ranks(host) for host in failed.hosts}
            for switch in switches.worth_trying(cluster, failed):
                self._fleet.progress(f"trying {switch} on {fold(group)}")
                if (await self._runner.run(group, "switch", switch)).passed:
                    return failed.hosts
            return ()

        failures = switches.smallest_failures(self._bench.members(), self._bench.counted())
        return {host for hosts in await asyncio.gather(*map(cure, failures)) for host in hosts}

    async def _measure_again(self) -> None:
        """Noise on a busy machine must accuse nobody."""
        fleet = self._fleet
        for _ in range(MEASUREMENTS_TO_ACCUSE - 1):
            if not (proof := rounds.proof(self._fleet.measurements.rounds)):
                return
            cluster = fleet.view()
            slow = {host for host, _ in speed.slow_gpus(cluster) if "gpu_times" in fleet.wanted}
            if "work_times" in fleet.wanted:
                slow.update(speed.stragglers(speed.work_times(cluster, proof.hosts)))
            if slow:
                await self._bench.run([(host,) for host in proof.hosts if host in slow], "alone")
            if "timings" in fleet.wanted and speed.peak(proof) < (speed.floor_for(cluster, proof) or 0):
                await self._run_whole(list(proof.hosts))

    async def _prove_needed(self) -> None:
        """With spares, exactly the hosts that the job will get must have passed together."""
        need, proof = self._fleet.job.need, rounds.proof(self._fleet.measurements.rounds)
        if need and proof and not self._fleet.job.burn_seconds:  # a burn-in has yet to show which are good
            good = good_hosts(self._fleet.view(), self._fleet.ready(*_FACTS))
            if len(good) >= need and tuple(good[:need]) != proof.hosts:
                await self._run_whole(good, need)

    async def _run_whole(self, hosts: list[str], most: int | None = None) -> None:
        """Among hosts that have passed before, so a failure gets a second try, without any that was lost."""
        for _ in range(2):
            group = tuple(filter(self._fleet.alive, hosts))[:most]
            if not group or all(await self._bench.run([group], "whole")):
                return


class _NodeBench:
    def __init__(self, fleet: Fleet, runner: RoundRunner, hosts: list[str]) -> None:
        self._fleet, self._runner, self.hosts = fleet, runner, hosts

    async def run(self, groups: list[Group], purpose: Purpose) -> list[bool]:
        hosts = fold(host for group in groups for host in group)
        self._fleet.progress(f"all-reduce on {hosts}" if purpose == "whole" else f"isolating ({purpose}): {hosts}")
        runs = (self._runner.run({host: self._runner.local_ranks(host) for host in group}, purpose) for group in groups)
        return [round_.passed for round_ in await asyncio.gather(*runs)]

    def members(self) -> list[str]:
        return list(filter(self._fleet.alive, self.hosts))

    def counted(self) -> list[Round]:
        return rounds.counted(self._fleet.measurements.rounds, self.members())

    def trials(self) -> list[Trial]:
        return rounds.node_trials(self.counted())


class _GpuBench:
    def __init__(self, fleet: Fleet, runner: RoundRunner, host: str) -> None:
        self._fleet, self._runner, self._host = fleet, runner, host

    async def run(self, groups: list[Group], purpose: Purpose) -> list[bool]:
        self._fleet.progress(f"narrowing it down within {self._host}")
        runs = (self._runner.run({self._host: sorted(map(int, group))}, "gpu") for group in groups)
        return [round_.passed for round_ in await asyncio.gather(*runs)]

    def members(self) -> list[str]:
        return list(map(str, self._runner.local_ranks(self._host))) if self._fleet.alive(self._host) else []

    def trials(self) -> list[Trial]:
        return rounds.gpu_trials(self._runner.earlier.by_host[self._host], self._host)

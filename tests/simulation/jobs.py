"""A job: its processes, and the barrier that stands for training's own collectives."""

from simulation.scheduler import Process


class JobEnded(Exception):
    """A barrier's way to end a rank whose job has lost another."""


class Job:
    def __init__(self, world, number, plan, kv, *, last):
        self.number = number
        self.ranks_per_node = world.plan.ranks_per_node
        self.faults = world.faults
        self.plan = plan
        self.kv = kv
        self.last = last
        """Whether it stays for the save that follows the end of the faults."""
        self.given_up = False
        """Whether the launcher takes it for dead, although it is only frozen."""
        self.crashed = False
        self.aligned = False
        """Whether all its ranks are idle, and wait for the faults to end."""
        self.recovered = False
        self.first_restore = None
        self.processes = []
        self._world = world
        self._gathers = {}
        self._waiters = []
        for rank in range(world.plan.ranks):
            started = world.scheduler.wall_clock()
            process = Process(f"job{number}.{rank}", started, kv, rank, world.plan.ranks)
            process.job = self
            self.processes.append(process)

    @property
    def over(self):
        return not any(process.alive for process in self.processes)

    def kill(self, processes):
        self.crashed = True
        self.end(processes)

    def end(self, processes):
        for process in processes:
            process.alive = False
            for store in process.hosted:
                self._world.scheduler.wake_all(store.pollers)
        self._world.scheduler.wake_all(self._waiters)
        self._world.notify()

    def gather(self, key, rank, value):
        """Every rank's value for this key, by rank. It has no timeout."""
        scheduler, size = self._world.scheduler, len(self.processes)
        values = self._gathers.setdefault(key, {})
        values[rank] = value
        scheduler.wake_all(self._waiters)
        scheduler.wait_until(
            lambda: len(values) == size or not all(p.alive for p in self.processes), self._waiters
        )
        if len(values) < size:
            raise JobEnded
        return [values[rank] for rank in range(size)]

"""A job's key-value store, with the methods of `torch.distributed.Store` that do not wait."""

from simulation.scheduler import Killed


def _bytes(value):
    return value.encode() if isinstance(value, str) else bytes(value)


class KeyValueStore:
    def __init__(self, scheduler, faults):
        self.version = 0
        self.pollers = []
        self._scheduler = scheduler
        self._faults = faults
        self._values = {}

    def clone(self):
        return self

    def set(self, key, value):
        self._request()
        self._change(key, _bytes(value))

    def multi_set(self, keys, values):
        self._request()
        for key, value in zip(keys, values, strict=True):
            self._change(key, _bytes(value))

    def append(self, key, value):
        self._request()
        self._change(key, self._values.get(key, b"") + _bytes(value))

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        self._request()
        if absent := [key for key in keys if key not in self._values]:
            # A real store waits for the key, and then raises a RuntimeError.
            def arrived():
                return all(key in self._values for key in keys)

            if not self._scheduler.wait_until(arrived, self.pollers, 5.0):
                raise RuntimeError(f"wait timeout, keys: {absent}")
        return [self._values[key] for key in keys]

    def check(self, keys):
        self._request()
        return all(map(self._values.__contains__, keys))

    def add(self, key, amount):
        self._request()
        total = int(self._values.get(key, 0)) + amount
        self._change(key, b"%d" % total)
        return total

    def compare_set(self, key, expected, desired):
        self._request()
        expected = _bytes(expected)
        if self._values.get(key, b"") == expected:
            self._change(key, _bytes(desired))
        return self._values.get(key, expected)

    def delete_key(self, key):
        self._request()
        return self._values.pop(key, None) is not None

    def num_keys(self):
        return len(self._values)

    def list_keys(self):
        return list(self._values)

    def _request(self):
        """Only some requests let other tasks run, since a switch at each would double their cost."""
        scheduler = self._scheduler
        if scheduler.stopped:
            raise Killed
        if (draw := scheduler.random.random()) < 0.15:
            self._faults.reach("kv")
            scheduler.block(draw / 100)

    def _change(self, key, value):
        if self._values.get(key) != value:
            self._values[key] = value
            task = self._scheduler.current
            # A task's own change is no reason for it to poll again.
            task.seen += task.seen == self.version
            self.version += 1
            if self.pollers:
                self._scheduler.wake_all(self.pollers)


class HostedStore(KeyValueStore):
    """An inner rank's store. It ends with its process, and is silent while that is frozen."""

    def __init__(self, scheduler, faults):
        super().__init__(scheduler, faults)
        self._host = scheduler.current.process
        self._host.hosted.append(self)
        self.port = len(scheduler.servers)
        scheduler.servers.append(self)

    def multi_get(self, keys):
        def arrived():
            return not self._host.alive or all(key in self._values for key in keys)

        self._scheduler.wait_until(arrived, self.pollers)
        self._request()
        if not all(key in self._values for key in keys):
            raise RuntimeError("a key was deleted between the wait and the get")
        return [self._values[key] for key in keys]

    def _request(self):
        super()._request()
        while self._host.alive and self._host.pauses:
            self._scheduler.block(0.25)
        if not self._host.alive:
            raise RuntimeError("Connection reset by peer")

    def _change(self, key, value):
        self._values[key] = value
        self._scheduler.wake_all(self.pollers)

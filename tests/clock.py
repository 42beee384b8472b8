"""A fake clock for real threads. They take turns, so a seed always gives the same order of events."""

import threading
from contextlib import contextmanager


class Clock:
    """One task runs at a time. When it sleeps or ends, the one that is due first goes on, and time jumps to it."""

    def __init__(self, now, tick):
        self._now, self._tick = now, tick
        self._due, self._turn, self._changed, self._own = {}, None, threading.Condition(), threading.local()

    @property
    def task(self):
        """The name of this thread's task, if it has one."""
        return getattr(self._own, "name", None)

    def expect(self, names):
        self._due = dict.fromkeys(names, self._now())
        self._pass_turn()

    @contextmanager
    def running(self, name):
        self._own.name = name
        self._await_turn()
        try:
            yield
        finally:
            self._own.name = None
            del self._due[name]

    def sleep(self, seconds):
        if not self.task:
            self._tick(seconds)
            return
        self._due[self.task] = self._now() + seconds
        self._pass_turn()
        self._await_turn()

    def resume(self):
        """After a task has ended. The others stand still until then."""
        if self._turn not in self._due:
            self._pass_turn()

    def _pass_turn(self):
        name = min(sorted(self._due), key=self._due.get, default=None)
        if name and self._due[name] > self._now():
            self._tick(self._due[name] - self._now())
        with self._changed:
            self._turn = name
            self._changed.notify_all()

    def _await_turn(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self._turn == self.task, 120), "no task has the turn"

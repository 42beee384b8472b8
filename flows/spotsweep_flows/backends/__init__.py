"""The backends that a sweep can run on. `registry` chooses one from `--on`."""

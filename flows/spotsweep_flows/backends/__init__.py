"""The places where a sweep can run. `--on` chooses one, in `registry`."""

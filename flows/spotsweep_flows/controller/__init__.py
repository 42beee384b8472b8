"""One run of a sweep: preparing it, supervising its workers in a Prefect flow, and publishing the result."""

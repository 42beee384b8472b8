"""Launching, supervising and cleaning up a sweep's EC2 instances, within its budget."""

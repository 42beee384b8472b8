"""The processes that claim tasks, train them and store the outcome."""

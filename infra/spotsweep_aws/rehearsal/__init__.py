"""The real AWS code, run against moto on loopback. Everything that differs from AWS is in this package."""

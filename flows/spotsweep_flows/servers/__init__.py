"""The Prefect and moto servers that commands start on loopback."""

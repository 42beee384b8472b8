"""Clients that reach the rehearsal and nothing else."""

import os
from typing import Any

import boto3
import botocore.session

from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.rehearsal.strict import Strict

REGION = "us-east-1"
RECLAIM_TAG = "rehearsal:reclaim-before"  # An instance is reclaimed if the number of its launch is less.
TIMING = Timing(
    poll=0.4,
    propagation=5,
    shortest_launch=5,
    useful_launch=60,
    boot=300,
    silent=60,
    shutdown=4,
    log_upload=4,
    resend=5,
    quota=15,
    check_in=4,
    handover=60,
    volume_linger=600,
    capacity=30,
    outage=20,
)


def dummy_session() -> boto3.Session:
    """Return a session that reads neither the user's credentials nor their profile."""
    nothing: Any = {"profile": None, "config_file": os.devnull, "credentials_file": os.devnull}
    core = botocore.session.Session({name: (None, None, value, None) for name, value in nothing.items()})
    return boto3.Session("rehearsal", "rehearsal", region_name=REGION, botocore_session=core)


def connect(endpoint: str) -> Aws:
    """Connect to the rehearsal's server."""
    session = dummy_session()
    aws = Aws(session, TIMING, endpoint)
    Strict(aws).install(session)
    return aws


def instance_environment(endpoint: str, instance: str) -> dict[str, str]:
    """Return the environment of a process that plays an instance. Its access key tells the server which one."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return inherited | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": instance,
        "AWS_SECRET_ACCESS_KEY": "rehearsal",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "SPOTSWEEP_METADATA_URL": f"{endpoint}/rehearsal/{instance}",
        "no_proxy": "127.0.0.1",
    }

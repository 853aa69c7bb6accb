"""Runs a command with its S3 requests going through the proxy."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from . import STORES, Proxy

parser = argparse.ArgumentParser(prog="s3_proxy", description=__doc__)
parser.add_argument("--store", choices=STORES, default="plain")
parser.add_argument("--switches", type=json.loads, default={}, help="JSON that overrides the store")
parser.add_argument("--counts", type=Path, help="a file for the numbers of requests, as JSON")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
with Proxy(STORES[arguments.store], **arguments.switches) as proxy:
    code = subprocess.call(arguments.command, env=proxy.environment())
if arguments.counts:
    arguments.counts.write_text(json.dumps(proxy.counts))
sys.exit(code)

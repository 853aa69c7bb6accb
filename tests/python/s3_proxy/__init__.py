"""A proxy on loopback that makes MinIO behave like other object stores.

From Python:

    with Proxy(STORES["google"]) as proxy:
        subprocess.run(command, env=proxy.environment())
        print(proxy.counts)

From a shell, with tests/python on PYTHONPATH:

    python -m s3_proxy --store=google --counts=counts.json COMMAND...

MinIO and its keys are found in the AWS_ variables, as `use_minio` sets them. The proxy needs only
the standard library. It checks each signature and then signs the request anew for MinIO.

A client can also steer it through the bucket "proxy". A put of JSON to the key "switches" changes
those switches. A get of "counts" returns the requests so far by operation, and "total" their sum.
"""

from .server import Proxy
from .switches import STORES, Switches

__all__ = ["STORES", "Proxy", "Switches"]

"""Scales a Dask cluster up, computes on it, and scales it down. Prints what it saw, as JSON."""

import json
import os
import subprocess
import time

from dask_jobqueue import SLURMCluster
from distributed import Client


def sum_of_squares(start):
    return sum(number**2 for number in range(start, start + 1000))


def queued_once_there_are(count):
    while len(ids := subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()) != count:
        time.sleep(0.2)
    return sorted(ids)


def jobs_of_workers(client):
    return sorted(client.run(os.getenv, "SLURM_JOB_ID").values())


if __name__ == "__main__":
    with (
        SLURMCluster(
            cores=1,
            memory="1GB",
            walltime="00:10:00",
            queue="local",
            interface="lo",
            log_directory="logs",
            local_directory="scratch",
            worker_extra_args=["--no-dashboard"],
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        seen = {"workers": jobs_of_workers(client), "queued": queued_once_there_are(2)}
        seen["sum"] = client.submit(sum, client.map(sum_of_squares, range(0, 20000, 1000))).result()

        cluster.scale(jobs=1)
        seen["queued_later"] = queued_once_there_are(1)
        seen["sum_later"] = client.submit(sum_of_squares, 1).result()
    queued_once_there_are(0)
    print(json.dumps(seen))

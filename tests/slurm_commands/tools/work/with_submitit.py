"""Uses submitit as its own manual does. Prints the result of the function that is named, as JSON."""

import json
import math
import signal
import sys

import submitit


def executor(**parameters):
    made = submitit.AutoExecutor("logs")
    assert made.cluster == "slurm"
    made.update_parameters(**{"timeout_min": 5, "mem_gb": 1} | parameters)
    return made


def factorial_of_rank(offset):
    job = submitit.JobEnvironment()
    print("rank", job.global_rank, "of", job.num_tasks)
    return math.factorial(offset + job.global_rank)


def function():
    job = executor(tasks_per_node=2, gpus_per_node=2, cpus_per_task=2, name="ranks").submit(factorial_of_rank, 5)
    return {"id": job.job_id, "results": job.results(), "log": job.task(1).stdout()}


def torch_place():
    place = submitit.helpers.TorchDistributedEnvironment().export()
    return place.rank, place.world_size


def torch_helper():
    return executor(tasks_per_node=2, gpus_per_node=2).submit(torch_place).results()


def array():
    jobs = executor(slurm_array_parallelism=2).map_array(divmod, [7, 8, 9, 10], [2, 3, 0, 4])
    return {job.job_id: "failed" if job.exception() else job.result() for job in jobs}


class Training(submitit.helpers.Checkpointable):
    """Does three epochs, and then waits for its time to run out."""

    def __init__(self):
        self.epochs = []

    def __call__(self, wanted):
        for _ in range(3):
            self.epochs.append(len(self.epochs) ** 2)
        if len(self.epochs) < wanted:
            signal.pause()
        return self.epochs


def checkpoint():
    job = executor(timeout_min=1, slurm_signal_delay_s=45).submit(Training(), 6)
    return {"id": job.job_id, "result": job.result(), "log": job.stdout()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))

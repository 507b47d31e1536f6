import json
import subprocess
import sys

import pytest

# Ray only counts GPUs and sets CUDA_VISIBLE_DEVICES, so it can be told of three that are not there.
PLACE_FIVE_WORKERS_ON_THREE_GPUS = """
import contextlib, json, os
from deploy.devices import gpu_sharers
from deploy.local_ray import local_ray
from deploy.run_folder import RunFolder

os.environ.pop("CUDA_VISIBLE_DEVICES", None)
with contextlib.closing(RunFolder()) as run, local_ray(run.path, actors=5, gpus=3):
    import ray
    from deploy import controller

    class Witness:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    controller.WorkerActor = Witness
    owner = controller.Controller()
    sharers = gpu_sharers(5, 3)
    gpus = ray.get([owner.place(f"w{n}", count).gpu.remote() for n, count in enumerate(sharers)])
    print(json.dumps([sharers, gpus]))
"""


@pytest.mark.slow
def test_ray_gives_each_worker_the_gpu_that_its_share_assumes():
    command = [sys.executable, "-c", PLACE_FIVE_WORKERS_ON_THREE_GPUS]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    sharers, gpus = json.loads(output.splitlines()[-1])
    assert set(gpus) == {"0", "1", "2"}
    assert [gpus.count(gpu) for gpu in gpus] == sharers == [2, 2, 2, 2, 1]

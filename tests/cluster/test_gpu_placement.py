import json
import subprocess
import sys

import pytest

# Ray only counts GPUs and sets CUDA_VISIBLE_DEVICES, so it can be told of three that are not there.
PLACE_FIVE_RANKS_ON_THREE_GPUS = """
import contextlib, json, os, time
from deploy.local_ray import local_ray
from deploy.placement import Node, plan_seats
from deploy.run_folder import RunFolder
from wire.errors import StartupError
from wire.settings import Settings

def fail_or_wait(actor, name):
    if name == "decode-1 rank 1":
        raise StartupError("no such tensor")
    time.sleep(3600)

os.environ["CUDA_VISIBLE_DEVICES"] = "4,6,7"
with contextlib.closing(RunFolder()) as run, local_ray(run.path, actors=5, gpus=3) as host:
    import ray
    from deploy.rank_actors import RankActors

    node = Node(ray.get_runtime_context().get_node_id(), host, 5, 3)
    seats = plan_seats(Settings("m", decode=2, decode_tp=2), [node], on_gpus=True)
    ranks = RankActors(seats, name_nodes=False)
    ranks.start()
    devices = ranks.call(lambda _, actor: actor.visible_gpu.remote())
    try:
        ranks.call(lambda seat, actor: actor.__ray_call__.remote(fail_or_wait, seat.name))
    except StartupError as error:
        print(json.dumps([[[seat.gpu, devices[seat]] for seat in seats], str(error)]))
    ranks.stop()
"""


@pytest.mark.slow
def test_ranks_get_the_gpus_planned_and_the_failure_of_one_is_not_hidden_by_the_rest():
    command = [sys.executable, "-c", PLACE_FIVE_RANKS_ON_THREE_GPUS]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    placed, failure = json.loads(output.splitlines()[-1])
    device_of = dict(placed)
    assert sorted(device_of.values()) == ["4", "6", "7"]
    assert placed == [[gpu, device_of[gpu]] for gpu in (0, 1, 2, 0, 1)]
    assert failure == "no such tensor"

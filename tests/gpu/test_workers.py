"""Prefill, a staged hand-off, decode and the host tier on the CUDA back end, over gRPC."""

import asyncio
import threading

from benchmarks.harness.direct import attached
from deploy.resources.pool_sizing import PoolCosts, gpu_pools
from deploy.worker import pools
from deploy.worker.build import LoadedWorker, WorkerSpec
from engine.cuda.runner import CudaRunner
from engine.model_loader.config_file import read_config
from tests.models import assert_reference, random_prompt
from wire import relay_pb2 as pb
from wire.settings import Settings

ROLES = {"prefill": "prefill", "decode": "decode"}
EACH_ONCE = {9: 400, 5: 300, 8: 200, 6: 100}  # biases, each of which a penalty then outweighs


def test_handed_off_answers_equal_transformers(tiny_model, gpu, monkeypatch):
    monkeypatch.setattr(pools, "STAGING_SLOT_BYTES", 20_000)  # two pages, so offers come in parts
    one_at_a_time = threading.RLock()

    def alone(method):
        def run(*args):
            with one_at_a_time:  # Triton's interpreter keeps its grid in a global
                return method(*args)

        return run

    for name in ("launch", "_draw"):
        monkeypatch.setattr(CudaRunner, name, alone(getattr(CudaRunner, name)))
    folder = tiny_model("llama3")
    settings = Settings(
        "tiny",
        store="none",
        chunk_tokens=48,
        max_model_len=80,
        max_running_requests=2,
        prefill_cache_tokens=256,
        decode_cache_tokens=256,
        gpu_memory_utilization=1.0,
    )
    loaded = {r: LoadedWorker(WorkerSpec(r, folder, "127.0.0.1", settings, 2), gpu) for r in ROLES}
    costs = PoolCosts(settings, read_config(folder), on_gpus=True)
    pages = gpu_pools(settings, costs, ROLES, dict.fromkeys(ROLES, gpu.memory()))

    async def ask(prefill, decode, prompt, steering=None):
        submit = pb.Submit(
            request_id=str(prompt),
            prompt=prompt,
            sampling=pb.Sampling(top_logprobs=0),
            max_tokens=4,
            steering=steering,
            prefill_address=prefill.address,
        )
        handed_off = prefill.submit(submit)
        outputs = [output async for output in decode.submit(submit)]
        assert [output.finish async for output in handed_off] == [pb.HANDED_OFF]
        tokens = [token for output in outputs for token in output.tokens]
        token_ids = [token.id for token in tokens]
        assert_reference(folder, prompt, token_ids, [t.logprob for t in tokens], not steering)
        assert not steering or token_ids == list(EACH_ONCE)
        report = outputs[0].report
        return len(tokens), report.host_cached_tokens, report.transferred_tokens

    async def story():
        workers = [loaded[role].build(pages[role], 8) for role in ROLES]
        async with (
            attached(workers[0], settings) as prefill,
            attached(workers[1], settings) as decode,
        ):
            cold = random_prompt(0, 70)
            assert await ask(prefill, decode, cold) == (4, 0, 70)
            for worker in workers:
                worker.post(worker.scheduler.cache.drop, ["device"])
            steering = pb.Steering(logit_bias=EACH_ONCE, presence_penalty=500)
            together = [
                ask(prefill, decode, [*cold[:40], 3]),
                ask(prefill, decode, random_prompt(1, 15), steering),
            ]
            assert await asyncio.gather(*together) == [(4, 32, 9), (4, 0, 15)]

    asyncio.run(story())

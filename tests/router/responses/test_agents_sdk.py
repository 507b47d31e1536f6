import asyncio

import agents
import openai
import pydantic
import pytest

from tests.router.responses.client import call, thought
from tests.router.rig import MODEL


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


@pytest.mark.parametrize(
    "model_type", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel]
)
def test_an_agent_runs_its_tools_and_gives_its_output_type(rig, model_type, stream):
    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        rig.say(thought("So") + '{"city": "Oslo", "degrees": 21}')
        return f"21 in {city}"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=rig.openai.base_url, api_key="none", max_retries=0, http_client=http
        ) as client:
            model = model_type(MODEL, client)
            agent = agents.Agent(
                "a",
                instructions="Be brief.",
                model=model,
                tools=[weather],
                output_type=Forecast,
                model_settings=agents.ModelSettings(include_usage=True),
            )
            if not stream:
                return await agents.Runner.run(agent, "Weather?")
            result = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in result.stream_events():
                pass
            return result

    calls = call("weather", city="Oslo") + "\n" + call("weather", city="Rome")
    rig.say(thought("Ask twice") + calls)
    result = asyncio.run(run())
    assert result.final_output == Forecast(city="Oslo", degrees=21)
    assert sorted(cities) == ["Oslo", "Rome"]
    assert calls in rig.prompt and "21 in Rome" in rig.prompt
    if model_type is agents.OpenAIResponsesModel:
        assert thought("Ask twice") + calls in rig.prompt
    assert '"degrees"' in rig.submit.steering.grammar
    assert result.context_wrapper.usage.output_tokens_details.reasoning_tokens > 0

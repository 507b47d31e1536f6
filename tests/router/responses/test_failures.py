import openai
import pytest

from tests.observing import wait_until
from tests.router.responses.client import (
    OSLO,
    PATH,
    WEATHER_TOOL,
    ResponsesRig,
    call,
    checked_events,
    thought,
    without_ids,
)
from tests.router.rig import MODEL
from wire import relay_pb2 as pb


def open_stream(rig, **fields):
    """Returns once the router has the first tokens, since the headers wait for those."""
    request = rig.http.build_request("POST", PATH, json={"input": "Hi", "stream": True} | fields)
    return rig.http.send(request, stream=True)


def held(rig, background, ask):
    """Starts a request that the test will answer."""
    rig.decode.script, seen = None, len(rig.decode.submits)
    return background(ask), rig.decode.next_submit(seen)


def test_a_stream_goes_on_after_its_worker_is_lost(rig, background):
    text = thought("Hm") + call("weather", **OSLO)
    rig.say(text)
    script, expected = rig.decode.script, rig.whole(tools=[WEATHER_TOOL])
    sent = len(rig.tokens(text.partition("lo")[0]))
    own = ResponsesRig(decode=2)
    try:
        workers = list(own.workers.values())
        for worker in workers:
            worker.script = None
        opening = background(open_stream, own, tools=[WEATHER_TOOL])
        wait_until(lambda: any(worker.submits for worker in workers))
        spare, lost = sorted(workers, key=lambda worker: len(worker.submits))
        lost.output(lost.submits[0], script[:sent], first=True)
        reply = opening.result()
        own.kill(lost)
        resumed = spare.next_submit()
        spare.output(resumed, script[sent:], first=True, finish=pb.STOP)
        events = checked_events(reply.read().decode())
    finally:
        own.close()
    response = events[-1]["response"]
    assert without_ids(response["output"]) == without_ids(expected["output"])
    pieces = [event["delta"] for event in events if event["type"].endswith("arguments.delta")]
    assert "".join(pieces) == expected["output"][1]["arguments"]
    assert (response["usage"], response["kvrelay"]["recoveries"]) == (expected["usage"], 1)


def test_an_error_in_a_stream_raises_and_fails_the_response(rig, background):
    def failing(ask):
        opening, submit = held(rig, background, ask)
        rig.decode.output(submit, rig.tokens("Hel"), first=True)
        reply = opening.result()
        rig.decode.output(submit, finish=pb.REFUSED, error="No more")
        return reply

    *_, error, failed = checked_events(failing(lambda: open_stream(rig)).read().decode())
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    assert failed["response"]["output"][0]["status"] == "incomplete"
    with pytest.raises(openai.APIError, match="No more"):
        list(failing(lambda: rig.openai.responses.create(model=MODEL, input="Hi", stream=True)))


def test_a_stream_that_only_kept_alive_fails_so_that_clients_retry(monkeypatch):
    monkeypatch.setattr("router.http.connection.KEEPALIVE_INTERVAL_S", 0.01)
    own = ResponsesRig(request_timeout=0.5)
    try:
        own.decode.script = None
        *_, error, failed = checked_events(own.respond(stream=True).text)
    finally:
        own.close()
    assert error["code"] == "deadline_exceeded"
    assert failed["response"]["error"]["code"] == "server_error"


def test_keep_alives_are_events_that_the_sdk_takes_at_any_time(rig, background, monkeypatch):
    monkeypatch.setattr("router.http.connection.KEEPALIVE_INTERVAL_S", 0.01)
    manager = rig.openai.responses.stream(model=MODEL, input="Hi")
    opening, submit = held(rig, background, manager.__enter__)
    stream = opening.result()
    first_types = [next(stream).type for _ in range(3)]
    assert first_types == ["response.created", "response.in_progress", "response.in_progress"]
    rig.decode.output(submit, rig.tokens("Hel"), first=True)
    # Some clients replace all that they have gathered with an event's response.
    states = (event.response for event in stream if event.type == "response.in_progress")
    assert next(state for state in states if state.output).output_text == "Hel"
    rig.decode.output(submit, rig.tokens("lo"), finish=pb.STOP)
    assert stream.get_final_response().output_text == "Hello"
    stream.close()

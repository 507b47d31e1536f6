"""Requests that schemathesis makes up from /openapi.json, valid and not, sent to real workers.

For a longer run, set KVRELAY_TEST_EXAMPLES to the number for each route in each pass.
"""

import copy
import json
import os
import shutil
from collections import Counter

import hypothesis
import requests
import schemathesis
from hypothesis.internal.conjecture import providers
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from router.openai.structured_outputs import ConstraintFields
from tests.models import TINY_VOCAB, random_prompt
from tests.router.tool_formats import teach_format

EXAMPLES = int(os.environ.get("KVRELAY_TEST_EXAMPLES", 20))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
CONTEXT_TOKENS = 1024
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NULL = {"type": "null"}


def integers(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def lists(items, least=1):
    return {"type": "array", "items": items, "minItems": least, "maxItems": 2}


def narrowed(document):
    """Within the limits that only a server knows, which refuse nearly every body otherwise.

    Every option is also there, if only as null, since schemathesis would leave most of them out.
    """
    document = copy.deepcopy(document)
    schemas = document["components"]["schemas"]
    ids, text = lists(integers(0, TINY_VOCAB - 1)), {"type": "string", "minLength": 1}
    part, tool = ({"$ref": f"#/components/schemas/{name}"} for name in ("TextPart", "Tool"))
    shared = {
        "model": {"const": "tiny"},
        "stream": {"type": "boolean"},
        "n": integers(1, 3),
        "max_tokens": integers(2, 6),
        "max_completion_tokens": integers(2, 6),
        "min_tokens": integers(0, 2),
        "stop_token_ids": ids,
    }
    # Most of these conflict with one another, and few texts are a regex or a grammar.
    unused = dict.fromkeys(ConstraintFields.model_fields.keys() - {"response_format"}, NULL)
    cut = {"truncate_prompt_tokens": {"enum": [None, -1, 9]}}
    shared |= unused | cut | {"min_new_tokens": integers(0, 2)}
    shared |= {"prompt_logprobs": NULL, "spaces_between_special_tokens": NULL}
    chat = {"continue_final_message": NULL, "reasoning_effort": NULL}
    prompts = {"anyOf": [text, ids, lists(text), lists(ids)]}
    for name, rules in {
        "CompletionBody": shared | {"prompt": prompts},
        "ChatBody": shared
        | chat
        | {"separate_reasoning": NULL, "tools": lists(tool) | {"maxItems": 1}},
        "Detokenize": {"model": shared["model"], "tokens": ids},
        "TokenizeText": {"model": shared["model"]},
        "TokenizeChat": {"model": shared["model"]} | unused | cut | chat,
        "Message": {"content": {"anyOf": [text, lists(part)]}},
    }.items():
        schemas[name]["properties"] |= rules
        schemas[name]["required"] = list(schemas[name]["properties"])
    for name in ("CompletionBody", "ChatBody"):
        biases = schemas[name]["properties"]["logit_bias"]["anyOf"][0]
        biases["propertyNames"] = {"pattern": "^[0-9]{1,2}$"}
    schemas["ChatBody"]["properties"] |= {
        "messages": lists({"$ref": "#/components/schemas/Message"}),
        "tool_choice": {"enum": [None, "none", "auto", "required"]},
        "logprobs": {"const": True},
    }
    schemas["ResponseFormat"]["required"].append("json_schema")
    schemas["ResponseFormat"]["properties"]["json_schema"]["anyOf"].remove({"type": "null"})
    schemas["Message"]["required"] = ["role", "content"]
    for name in ("function_call", "tool_calls"):
        schemas["Message"]["properties"][name] = {"type": "null"}
    return document


def whole_if_possible(text):
    """To JSON Schema 2.0 is an integer, but not to the router."""
    return int(number) if (number := float(text)).is_integer() else number


def run(url, document, mode, paths):
    """Counts the replies by path, status, and whether they were streamed."""
    counts, session = Counter(), requests.Session()
    session.trust_env = False

    @hypothesis.seed(9)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.data())
    def send(cases, data):
        case = data.draw(cases)
        if mode is GenerationMode.POSITIVE and isinstance(case.body, dict):
            case.body = json.loads(json.dumps(case.body), parse_float=whole_if_possible)
        if isinstance(case.body, dict):
            # Or the server would pick a seed, and fill the context for each of 128 choices.
            case.body |= {k: 2 for k in ("seed", "max_tokens") if case.body.get(k) is None}
        reply = case.call_and_validate(base_url=url, session=session, checks=CHECKS)
        counts[case.path, reply.status_code, reply.content.startswith(b"data:")] += 1

    routes = schemathesis.openapi.from_dict(document).include(path_regex=paths)
    with session:
        for route in routes.get_all_operations():
            send(route.ok().as_strategy(generation_mode=mode))
    return counts


def test_no_request_fails_the_server_and_every_reply_is_as_described(
    make_rig, tiny_model, tmp_path, monkeypatch
):
    # Hypothesis also draws the constants of whichever modules other tests have imported.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    teach_format(folder, "qwen")
    rig = make_rig(folder=folder, max_model_len=CONTEXT_TOKENS, schedule_policy="priority")
    document = rig.http.get("/openapi.json").json()
    posted = "/completions|tokenize"

    valid = run(rig.url, document, GenerationMode.POSITIVE, "^/v1/|tokenize")
    invalid = run(rig.url, document, GenerationMode.NEGATIVE, posted)
    fitting = run(rig.url, narrowed(document), GenerationMode.POSITIVE, posted)

    for path in (CHAT, TEXT, "/tokenize", "/detokenize"):
        assert invalid[path, 400, False] >= EXAMPLES / 4, path
        assert fitting[path, 200, False] + fitting[path, 200, True] >= EXAMPLES / 2, path
    assert valid["/v1/models", 200, False] and valid["/v1/models/{name}", 404, False]
    assert fitting[CHAT, 200, True] and fitting[TEXT, 200, True]
    rig.assert_drained(random_prompt(0, CONTEXT_TOKENS - 1))

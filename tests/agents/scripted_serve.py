"""`kvrelay`, with a router that asks the test for each reply and makes a grammar of it.

The first argument is the test's socket. All else is real: the workers compute every token.
"""

import sys
from multiprocessing.connection import Client

from deploy.cli.main import main
from router.http import endpoint


def script_replies(address):
    real_tokenize = endpoint.tokenize_request

    def tokenize(request, caller, tokenizer, *args):
        tokenized = real_tokenize(request, caller, tokenizer, *args)
        [prompt] = tokenized.prompts
        with Client(address) as test:
            test.send((caller.log_id, request.input, list(prompt.submit.prompt)))
            token_ids = test.recv()
        # The grammar could go on, so that the reply ends as a model's does: with its end token.
        steering = prompt.submit.steering
        steering.grammar = "start: " + " ".join(f"<[{id_}]>" for id_ in token_ids) + ' "x"?'
        steering.logit_bias[min(tokenizer.end_token_ids)] = 100
        return tokenized

    endpoint.tokenize_request = tokenize


if __name__ == "__main__":
    script_replies(sys.argv.pop(1))
    main()

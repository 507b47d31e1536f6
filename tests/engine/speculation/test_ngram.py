import random

from engine.speculation.ngram import NgramProposer, SuffixMatcher, longest_match
from engine.speculation.proposer import Draft

FILE = list(range(100, 200))


def test_the_match_is_the_latest_of_the_longest():
    rng = random.Random(0)
    for _ in range(500):
        # Some ids are surrogates, and some are past the 16 bits of a narrow string.
        alphabet = [chr(id_) for id_ in rng.sample([0, 1, 0xD800, 0xDC00, 262_143], 2)]
        text = "".join(rng.choices(alphabet, [9, rng.choice((1, 9))], k=rng.randint(1, 60)))
        copies = [
            (length, end)
            for end in range(len(text))
            for length in range(1, min(end, 16) + 1)
            if text[end - length : end] == text[-length:]
        ]
        end, length = longest_match(text)
        assert (length, end) == max(copies, default=(0, end))


def test_a_copy_is_drafted_further_as_it_goes_on_and_is_found_again_after_an_edit():
    matcher, token_ids, drafts = SuffixMatcher(), [*FILE, 1], []
    for token_id in [*FILE[:70], 2, 3, *FILE[72:75]]:
        token_ids.append(token_id)
        drafts.append(matcher.draft(token_ids, 20).token_ids)
    assert drafts[0] == FILE[1:2]
    assert drafts[60] == FILE[61:81]
    assert drafts[70] == drafts[71] == []
    assert drafts[-1][:3] == FILE[75:78]


def test_tokens_that_came_between_two_drafts_are_followed():
    matcher = SuffixMatcher()
    matcher.draft([*FILE, 1, *FILE[:3]], 5)
    assert matcher.draft([*FILE, 1, *FILE[:50]], 5).token_ids == FILE[50:55]
    assert matcher.draft([*FILE, 1, *FILE[:50], 2, *FILE[10:40]], 5).token_ids == FILE[40:45]


def test_a_short_period_is_drafted_round_and_round():
    assert SuffixMatcher().draft([1, 2, 3] * 9, 7).token_ids == [1, 2, 3, 1, 2, 3, 1]


def test_matches_that_foretell_nothing_lose_their_probability():
    rng, matcher, token_ids = random.Random(0), SuffixMatcher(), []
    drafted = []
    for count in range(400):  # the same four tokens, and then always another
        for token_id in [1, 2, 3, 4, 1000 + count]:
            token_ids.append(token_id)
            if token_id == 4 and count:
                drafted.append(matcher.draft(token_ids, rng.randint(1, 9)).token_ids)
    assert drafted[0]
    assert not any(drafted[100:])


def test_a_matcher_ends_with_its_request():
    class Context:
        token_ids = FILE

    proposer, context = NgramProposer(), Context()
    proposer.propose([context], 4)
    assert len(proposer._matchers) == 1
    del context
    assert not proposer._matchers


def test_forced_tokens_are_certain_and_keep_the_guesses_that_agree():
    draft = Draft([1, 2, 3], [0.5, 0.6, 0.7])
    assert draft.after_forced([1, 2]) == ([1, 2, 3], [1, 1, 0.7])
    assert draft.after_forced([1, 5]) == ([1, 5], [1, 1])
    assert draft.after_forced([1, 2, 3, 4]) == ([1, 2, 3, 4], [1] * 4)

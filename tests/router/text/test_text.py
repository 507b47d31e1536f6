"""The tokeniser, the detokeniser and stop strings, without a server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from router.api.errors import ApiError
from router.text.chat_template import TemplateError
from router.text.detokenizer import MOST_PENDING_TOKENS, Detokenizer, StopFilter
from router.text.tokenizer import Tokenizer
from wire.errors import StartupError

PIECES = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
WORD = PIECES.index("▁a")
MESSAGES = [{"role": "user", "content": "a"}]


def byte_ids(raw):
    return [2 + byte for byte in raw]


def save_sentencepiece(folder, **options):
    """A tokenizer in the style of Llama 2's, whose file asks for truncation."""
    vocab = {piece: token_id for token_id, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.enable_truncation(2)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


def detokenize(tokenizer, token_ids, continues_text=True):
    detokenizer = Detokenizer(tokenizer, continues_text)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.rest()


# Ids under 300 are special tokens and single bytes, and those from 49,152 are unknown.
@given(st.lists(st.integers(0, 300) | st.integers(0, 49_200), max_size=30), st.booleans())
def test_any_tokens_read_as_transformers_reads_them(tokenizer, reference, token_ids, continues):
    expected = reference.decode(token_ids, skip_special_tokens=True)
    assert detokenize(tokenizer, token_ids, continues) == expected


@given(st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=20))
def test_the_bytes_of_tokens_join_to_their_text(tokenizer, text):
    token_ids = tokenizer.encode_text(text, 100)
    raw = b"".join(map(tokenizer.token_bytes, token_ids))
    assert raw.decode(errors="replace") == tokenizer.continuation(token_ids)


@given(st.lists(st.sampled_from(b"\xf0\x9f\x98\x80\xe9\xac\xb1"), max_size=40), st.integers(0, 70))
def test_a_long_run_of_bad_bytes_spoils_no_character_within_it(tokenizer, ending, bad_bytes):
    raw = b"\xe9" * (MOST_PENDING_TOKENS - 8 + bad_bytes) + bytes(ending)
    spelled = map(bytes_to_unicode().get, raw)
    token_ids = list(map(tokenizer.backend.token_to_id, spelled))
    assert detokenize(tokenizer, token_ids) == raw.decode(errors="replace")


@pytest.mark.parametrize("token_id", [*byte_ids(b"\xe9"), len(PIECES), WORD])
def test_decoding_takes_work_in_proportion_to_the_tokens(sentencepiece, monkeypatch, token_id):
    decode, decoded = sentencepiece.beginning, []

    def counted(token_ids):
        decoded.extend(token_ids)
        return decode(token_ids)

    monkeypatch.setattr(sentencepiece, "beginning", counted)
    text = detokenize(sentencepiece, [token_id] * 2000)
    assert len(decoded) < (5 if token_id == WORD else 2000 * MOST_PENDING_TOKENS)
    assert text == 2000 * detokenize(sentencepiece, [token_id])


def test_a_leading_space_stays_only_after_a_text_prompt(sentencepiece):
    assert detokenize(sentencepiece, [WORD, 0, WORD], continues_text=True) == " a a"
    assert detokenize(sentencepiece, [WORD, 0, WORD], continues_text=False) == "a a"
    assert sentencepiece.token_bytes(WORD) == b" a"


def test_a_bad_byte_token_spoils_no_text_before_it(sentencepiece):
    cut = byte_ids("\n鬱".encode() + b"\xe9")
    assert detokenize(sentencepiece, cut) == "\n鬱\ufffd"
    assert detokenize(sentencepiece, [*cut, WORD, WORD]) == "\n鬱\ufffd a a"
    assert sentencepiece.token_bytes(cut[-1]) == b"\xe9"


@given(
    st.lists(st.text("ab", max_size=3), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_text_is_held_only_while_it_may_become_a_stop_string(texts, stops):
    stop_filter = StopFilter(stops)
    whole = sent = ""
    for text in texts:
        whole += text
        sent += stop_filter.add(text)
        starts = [whole.index(stop) for stop in stops if stop in whole]
        assert (stop_filter.matched is not None) == bool(starts)
        if starts:
            assert sent + stop_filter._held == whole[: min(starts)]
            return
        tails = [stop[:end] for stop in stops for end in range(len(stop))]
        assert stop_filter._held == max(filter(whole.endswith, tails), key=len, default="")
        assert sent + stop_filter._held == whole


def test_threads_encode_whole_prompts_at_once(tmp_path):
    tokenizer = Tokenizer(save_sentencepiece(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        encoded = pool.map(lambda words: tokenizer.encode_text(" a" * words, 5000), [4000] * 8)
    assert list(encoded) == [[0] + [WORD] * 4000] * 8


def test_long_text_of_few_tokens_is_not_refused(tokenizer, reference):
    text = ("-" * 64 + "\n") * 1000
    expected = reference(text)["input_ids"]
    assert len(text) > 16 * len(expected)
    assert tokenizer.encode_text(text, len(expected)) == expected


def test_templates_get_their_kwargs_and_may_raise(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content if fine else raise_exception('Not fine') }}"
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, chat_template=template))
    assert tokenizer.encode_chat(MESSAGES, {"fine": True}, 100) == [0, PIECES.index("a")]
    with pytest.raises(TemplateError, match="Not fine"):
        tokenizer.encode_chat(MESSAGES, {}, 100)
    with pytest.raises(ApiError, match="cannot set messages"):
        tokenizer.encode_chat(MESSAGES, {"fine": True, "messages": []}, 100)


def test_a_control_token_kept_as_text_gains_no_space(tmp_path):
    tokenizer = Tokenizer(
        save_sentencepiece(tmp_path, chat_template="<s>{{ messages[0].content }}")
    )
    token_ids = tokenizer.encode_chat([{"role": "user", "content": "b</s>c"}], {}, 100)
    assert token_ids == [0, *byte_ids(b"b</s>c")]


def test_chat_needs_a_template(sentencepiece):
    with pytest.raises(ApiError, match="no chat template") as raised:
        sentencepiece.encode_chat(MESSAGES, {}, 100)
    assert raised.value.status == 400


@pytest.mark.parametrize(("own", "expected"), [(None, b"p"), ("t", b"t")])
def test_the_processors_template_serves_if_the_tokenizer_has_none(tmp_path, own, expected):
    save_sentencepiece(tmp_path, chat_template=own)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "p"}))
    assert Tokenizer(tmp_path).encode_chat(MESSAGES, {}, 100)[-1:] == byte_ids(expected)


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model"])
def test_a_makers_own_vocabulary_needs_transformers_beside_it(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match=rf"has only .*{name}.*has tokenizer\.json"):
        Tokenizer(tmp_path)
    assert Tokenizer(save_sentencepiece(tmp_path)).encode_text("a", 9) == [0, WORD]


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_kimis_published_files_with_a_tokenizer_json(tmp_path, is_multimodal):
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    config = {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": yarn}
    config = {"model_type": "kimi_k25", "text_config": config} if is_multimodal else config
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = save_sentencepiece(tmp_path) / "tokenizer_config.json"
    own_code = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    options.write_text(json.dumps(json.loads(options.read_text()) | own_code))
    assert Tokenizer(tmp_path).encode_text("a", 9) == [0, WORD]


def test_end_tokens_come_from_every_file(tmp_path):
    assert Tokenizer(save_sentencepiece(tmp_path)).end_token_ids == {1}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    assert Tokenizer(tmp_path).end_token_ids == {0, 1, 7, 8}


@pytest.mark.parametrize("names", [[], ["config.json"], ["config.json", "tokenizer_config.json"]])
def test_a_folder_without_a_vocabulary_is_refused_in_one_line(tmp_path, tokenizer_folder, names):
    for name in names:
        shutil.copy(tokenizer_folder / name, tmp_path)
    with pytest.raises(StartupError, match=r"\ANo usable tokenizer in [^\n]*\Z"):
        Tokenizer(tmp_path)

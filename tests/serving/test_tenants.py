"""What one client has sent does not show to another."""

import pytest
import served
import tiny
from served import COMPLETE, serving

from selfspec.sampling.grammars import Grammars

PROMPT = tiny.tokens(300)


def cached(server, prompt=PROMPT, key="a", **more):
    body = {"prompt": prompt, "max_tokens": 3, **more}
    status, reply = server.ask(COMPLETE, body, Authorization=f"Bearer {key}")
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_tenants_share_no_prefix():
    tenants = [
        {}, {"key": "b"}, {"cache_salt": "x"}, {"user": "x"}, {"safety_identifier": "x"},
        {"cache_salt": "x", "key": "b"}, {"cache_salt": "x", "user": 7}, {"cache_salt": "y"},
    ]  # fmt: skip
    with serving(settings={"api_keys": ("a", "b")}) as server:
        assert [cached(server, **tenant) for tenant in tenants] == [0] * len(tenants)
        assert [cached(server, **tenant) for tenant in tenants] == [256] * len(tenants)
        assert server.ask(COMPLETE, {"prompt": "a"}, Authorization="Bearer c")[0] == 401


def test_a_text_that_is_still_running_is_private_too():
    with serving() as server:
        body = {"prompt": PROMPT, "n": 20, "max_tokens": 700, "stream": True, "user": "x"}
        with server.send(COMPLETE, body).getresponse() as running:
            running.readline()
            assert (cached(server, user="y"), cached(server, user="x")) == (0, 256)


@pytest.mark.parametrize("family", ["llama", "mistral", "falcon_h1", "qwen3_5_text", "lfm2"])
def test_within_a_tenant_a_right_guess_at_a_token_does_not_show(family):
    with serving(family=family) as server:
        wanted = server.complete(PROMPT, max_tokens=8).choices[0].text
        for _ in range(2):  # The first lets a hybrid note where the prompts part.
            guesses = [[*PROMPT[:right], 258, *PROMPT[right + 1 :]] for right in (192, 193, 250)]
            seen = {cached(server, guess) for guess in guesses}
        assert seen == {192}
        longer = [*PROMPT, 1, 2, 3]
        assert all(cached(server, longer[:end]) % 64 == 0 for end in (303, 301, 299, 140, 65))
        assert server.complete(PROMPT, max_tokens=8).choices[0].text == wanted


def test_the_servers_own_preamble_is_reused_whole_or_not_at_all():
    def chat(server, *messages):
        messages = [{"role": role, "content": content} for role, content in messages]
        return server.chat(messages, max_tokens=2).usage.prompt_tokens_details.cached_tokens

    with serving(system="Be brief.") as server:
        assert chat(server, ("system", "Be bold."), ("user", "Hi")) == 0
        assert chat(server, ("user", "Code 7391")) == 0  # It began as the first one did.
        (seen,) = {chat(server, ("user", f"Code {x}")) for x in (1000, 7000, 7390)}
        assert len("Be brief.") < seen < 64
        assert chat(server, ("system", "Be bright."), ("user", "Hi")) == 0


def test_a_compiled_grammar_is_a_tenants_own(monkeypatch):
    compile, compiled = Grammars._compile, []
    monkeypatch.setattr(Grammars, "_compile", lambda *x: (compiled.append(x), compile(*x))[1])
    with serving() as server:
        for user in "xxy":
            cached(server, regex="a+", user=user)
    assert len(compiled) == 2


@pytest.mark.parametrize("flags", [["--api-key", "a", "--api-key", "b"], []])
def test_the_command_takes_several_keys(folder, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("SELFSPEC_API_KEY", "c" if flags else "a\nb\n")
    with served.command(tmp_path / "log", "--model", folder, *flags) as (_, server):
        assert [cached(server, key=key) for key in "abab"] == [0, 0, 256, 256]
        assert server.ask(COMPLETE, {"prompt": "a"}, Authorization="Bearer c")[0] == 401


def drafted(server, key="a", **more):
    """The guesses that a greedy reply had, and those that were right."""
    names = [f"spec_decode_num_{x}_tokens_total" for x in ("draft", "accepted")]
    before = [server.metric(name) for name in names]
    body = {"prompt": PROMPT[:20], "max_tokens": 40, "temperature": 0, "ignore_eos": True, **more}
    assert server.ask(COMPLETE, body, Authorization=f"Bearer {key}")[0] == 200
    served.until(lambda: server.metric("num_requests_running") == 0)
    return tuple(server.metric(name) - x for name, x in zip(names, before, strict=True))


def test_a_reply_is_recalled_for_its_own_tenant_alone():
    tenants = [{}, {"key": "b"}, {"cache_salt": "x"}, {"user": "x"}, {"user": "x", "key": "b"}]
    with serving(settings={"api_keys": ("a", "b")}, num_draft_tokens=4) as server:
        (alone,) = {drafted(server, **tenant) for tenant in tenants}
        assert all(drafted(server, **tenant)[1] > alone[1] + 10 for tenant in tenants)


def test_with_no_key_a_reply_is_recalled_only_under_a_salt_or_a_user():
    nameless = [{}, {"user": ""}, {"safety_identifier": "x"}]
    with serving(num_draft_tokens=4) as server:
        (alone,) = {drafted(server, **tenant) for tenant in nameless * 2}
        for tenant in {"cache_salt": "x"}, {"user": "x"}:
            assert drafted(server, **tenant) == alone
            assert drafted(server, **tenant)[1] > alone[1] + 10

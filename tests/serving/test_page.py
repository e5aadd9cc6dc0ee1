"""The page at `/`, in Chromium."""

import json
import re
import shutil
import threading
from importlib.resources import files

import pytest
import served
import tiny
from playwright.sync_api import expect, sync_playwright

from selfspec.engine.engine import Engine
from selfspec.serving import page
from selfspec.serving.server import _loading, listen
from selfspec.serving.settings import ServerSettings

# The browser stays off the network. Its one name leads here, and does not count as secure.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP chat.test 127.0.0.1, MAP * ~NOTFOUND",
]
NAMED = {"allowed_hosts": ("chat.test",)}
MARKUP = "<img src=x onerror=alert(1)>&amp; <b>é😀</b>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="module")
def server():
    with served.serving(settings=NAMED, draft="lookup", num_draft_tokens=3, temperature=1) as found:
        yield found


class Tab:
    """The page at a phone's width. `sent` has the bodies of its requests."""

    def __init__(self, browser):
        self.page = browser.new_page(viewport={"width": 360, "height": 640})
        self.sent, self.faults = [], []
        self.page.on("request", lambda x: x.post_data and self.sent.append(x.post_data_json))
        self.page.on("pageerror", self.faults.append)
        self.page.on("console", lambda x: "Policy" in x.text and self.faults.append(x.text))

    def __getitem__(self, selector):
        return self.page.locator(selector).last

    def open(self, server, path="/"):
        self.page.goto(f"http://chat.test:{server.port}{path}")

    def type(self, text):
        expect(self["#send"]).to_be_enabled()
        self["#message"].fill(text)
        self.page.keyboard.press("Enter")

    def press(self, name):
        self.page.get_by_role("button", name=name).press("Enter")
        expect(self["#send"]).to_have_text("Send")

    def ask(self, text):
        self.type(text)
        expect(self["#send"]).to_have_text("Send")
        return self[".content"].text_content()

    def asked(self):
        return [message["content"] for message in self.sent[-1]["messages"]]


@pytest.fixture
def tab(browser):
    yield (opened := Tab(browser))
    opened.page.close()
    assert not opened.faults


def events(*choices):
    return "".join(f"data: {json.dumps({'choices': [x]})}\n\n" for x in choices)


def test_the_files_need_no_key_but_heed_the_host_and_open_nothing_else():
    shipped = {x.name for x in files(page).iterdir() if not x.name.startswith("__")}
    assert {name for name, _ in page.PATHS.values()} == shipped
    with served.serving(settings={"api_keys": ("a",)}) as server:
        for path in page.PATHS:
            response = server.send(path).getresponse()
            assert response.status == 200 and response.read()
            assert "default-src 'none'" in response.getheader("Content-Security-Policy")
            assert server.ask(path, Host="page.example")[0] == 403
        for path in "/page/", "/page/__init__.py", "/page/../v1/models", "//v1/models":
            assert server.ask(path)[0] == 401


def test_a_conversation_has_the_servers_text_and_its_own_salt(tab, server):
    tab.open(server)
    assert not tab.page.evaluate("isSecureContext")
    first, second = tab.ask("One"), tab.ask("Two\nlines")
    assert tab.asked() == ["One", first, "Two\nlines"]
    same = server.chat(tab.sent[-1]["messages"], seed=tab.sent[-1]["seed"])
    assert second == same.choices[0].message.content == tab["#spoken"].text_content()
    expect(tab[".count"]).to_contain_text("24 tokens")
    expect(tab[".note"]).to_contain_text("server's limit")
    tab.press("New chat")
    tab.ask("Three")
    one, two, three = (body["cache_salt"] for body in tab.sent)
    assert one == two != three and tab.asked() == ["Three"]


def test_text_stays_text_and_fits_a_phone(tab):
    text = MARKUP + "w" * 200
    with served.serving(settings=NAMED, regex=re.escape(text), max_new_tokens=300) as server:
        tab.open(server)
        assert tab.ask(text) == text == tab[".question"].text_content()
        tab.press("Compare")
    assert not tab.page.locator("main img, main b").count()
    assert tab["main"].evaluate("x => x.scrollWidth") == tab.page.evaluate("innerWidth") == 360
    expect(tab[".verdict"]).to_be_in_viewport()
    expect(tab[".answer .legend"]).to_contain_text("implied by the required format")


def test_each_token_is_marked_by_its_source_in_the_reasoning_and_after(tab, server):
    raw = [
        ("<think>t", "lookup"),
        ("hin air", "mtp"),
        ("</think>\nt", None),
        ("", "low-bit"),
        ("hin air", "<mine>"),
    ]
    deltas = [
        {"reasoning_content": "t"},
        {"reasoning_content": "hin air"},
        {"content": "t"},
        {},
        {"content": "hin air"},
    ]
    choices = [
        {"delta": delta, "drafts": [{"text": text, "source": source}]}
        for (text, source), delta in zip(raw, deltas, strict=True)
    ]
    body = ": keep-alive\n\n" + events(*choices) + "data: [DONE]\n\n"
    tab.page.route("**/completions", lambda route: route.fulfill(body=body), times=1)
    tab.open(server)
    tab.ask("Hi")
    marks = "x => [...x.children].map(y => [y.textContent, y.dataset.source ?? null])"
    assert tab[".reasoning"].evaluate(marks) == [["t", "lookup"], ["hin air", "mtp"]]
    assert tab[".content"].evaluate(marks) == [["t", None], ["hin air", "<mine>"]]
    expect(tab[".count"]).to_have_text("5 tokens, 80% guessed")
    lines = tab.page.locator(".legend span").evaluate_all(
        "x => x.map(y => getComputedStyle(y).textDecorationStyle + getComputedStyle(y).textDecorationLine)"
    )
    assert len(set(lines)) == 5
    tab.ask("And?")
    assert tab.asked() == ["Hi", "thin air", "And?"]


def test_the_speed_leaves_out_the_tokens_that_waited_for_the_prompt(tab, server):
    tab.open(server)
    speed = """async times => {
        const { Reply } = await import("./page/reply.js");
        return Object.assign(new Reply(), { tokens: times.map(time => ({ time })) }).speed;
    }"""
    assert tab.page.evaluate(speed, [9000, 9000, 9100, 9100, 9500]) == 6
    assert tab.page.evaluate(speed, [9000, 9000]) is None


def test_a_reply_streams_stops_and_starts_again(tab, server, monkeypatch):
    steps, step = threading.Semaphore(3), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (steps.acquire(timeout=30), step(self)))
    aborted = server.metric("request_success_total", finished_reason="abort")
    tab.open(server)
    tab.type("Hi")
    expect(tab[".count"]).to_contain_text("token")
    expect(tab["#send"]).to_have_text("Stop")
    tab.page.keyboard.press("Escape")
    expect(tab[".note"]).to_have_text("Stopped.")
    served.until(lambda: server.metric("request_success_total", finished_reason="abort") > aborted)
    steps.release(100)
    tab.press("Try again")
    expect(tab[".count"]).to_contain_text("24 tokens")
    expect(tab["#send"]).to_be_focused()
    assert tab.asked() == ["Hi"] and tab.page.locator(".reply").count() == 1


def test_a_comparison_is_fair_and_checks_the_texts(tab, server):
    tab.open(server)
    text = tab.ask("Hi")
    tab.press("Compare")
    expect(tab[".verdict"]).to_contain_text("identical")
    assert tab.page.locator(".side .content").all_text_contents() == [text, text]
    assert [body.get("draft") for body in tab.sent] == [None, "auto", "none"]
    assert len({body["cache_salt"] for body in tab.sent}) == 3
    other = events({"delta": {"content": "x"}, "drafts": [{"text": "x", "source": None}]})
    tab.page.route("**/completions", lambda x: x.fulfill(body=other + "data: [DONE]\n"), times=1)
    tab.press("Compare")
    expect(tab[".verdict"]).to_contain_text("differ")


def test_it_loads_before_the_model_and_waits_for_it(tab):
    settings = ServerSettings("tiny", port=0, **NAMED)
    with listen(settings) as listener, _loading(listener, settings):
        tab.open(served.Server(listener.getsockname()[1]))
        expect(tab["#notice"]).to_contain_text("loading")
        expect(tab["#send"]).to_be_disabled()
        tab.page.route("**/models", lambda route: route.fulfill(json={"data": [{"id": MARKUP}]}))
        expect(tab["#model"]).to_have_text(MARKUP)
        expect(tab["#send"]).to_be_enabled()


def test_it_asks_for_a_key_and_works_behind_a_prefix(tab):
    def proxy(route):
        assert "/llm/" in route.request.url
        route.continue_(url=route.request.url.replace("/llm/", "/"))

    tab.page.route("**", proxy)
    with served.serving(settings=NAMED | {"api_keys": ("a", "clé ✓")}) as server:
        tab.open(server, "/llm/")
        for notice, key in ("needs an API key", "wrong"), ("refused", "clé ✓"):
            expect(tab["#notice"]).to_contain_text(notice)
            tab.page.keyboard.type(key + "\n")
        expect(tab["#message"]).to_be_focused()
        assert tab.ask("Hi")


@pytest.mark.parametrize(
    "response, note",
    [
        ({"status": 429, "json": {"error": {"message": MARKUP}}}, MARKUP),
        ({"status": 502, "body": "<h1>Bad gateway</h1>"}, "answered 502"),
        ({"body": 'data: {"error": {"message": "out of memory"}}\n\n'}, "out of memory"),
        ({"body": events({"delta": {}})}, "connection was lost"),
    ],
    ids=["refusal", "proxy", "event", "cut"],
)
def test_a_failure_is_shown_and_the_conversation_goes_on(tab, server, response, note):
    tab.page.route("**/completions", lambda route: route.fulfill(**response), times=1)
    tab.open(server)
    tab.ask("One")
    expect(tab[".note"]).to_contain_text(note)
    assert tab.ask("Two") and tab.asked() == ["Two"]


def test_a_full_context_loses_its_oldest_turns_but_not_to_a_message_that_cannot_fit(tab):
    a, b, c, d, e = "a" * 300, "b" * 300, "c" * 500, "d" * 50, "e" * 1100  # It holds 1,024.
    with served.serving(settings=NAMED, regex="ok") as server:
        tab.open(server)
        for text, seen in (a, [a]), (b, [a, b]), (e, [e]), (c, [b, c]), (d, [c, d]):
            assert tab.ask(text) == ("" if text == e else "ok") and tab.asked()[::2] == seen
            assert ("forgets" in tab["#notice"].text_content()) == (text in (c, d))
            assert ("shorten it" in tab[".note"].text_content()) == (text == e)


def test_a_model_with_no_chat_template_continues_the_text(tab):
    with served.serving(tiny.tokenizer(chat=False), NAMED) as server:
        tab.open(server)
        assert tab.ask("Once") == server.complete("Once").choices[0].text
        expect(tab["#notice"]).to_contain_text("no chat template")
        tab.press("Compare")
        expect(tab[".verdict"]).to_contain_text("identical")

"""What an endpoint is sent of the environment: on loopback, and through a mocked transport for other hosts."""

import functools
import os

import httpx2
import openai
import pytest

import cccaption
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.models import ChatModels
from runtime.errors import UserError
from tests.evaluation import Endpoint, completion, paint, refusal

OPENAI = {
    "OPENAI_API_KEY": "openai-key",
    "OPENAI_ADMIN_KEY": "openai-admin-key",
    "OPENAI_ORG_ID": "openai-org",
    "OPENAI_PROJECT_ID": "openai-project",
    "OPENAI_WEBHOOK_SECRET": "openai-webhook",
    "OPENAI_CUSTOM_HEADERS": "Api-Key: openai-header-key\nUser-Agent: openai-agent",
}
SENT_TO_OPENAI = {"Bearer openai-key", "openai-org", "openai-project", "openai-header-key", "openai-agent"}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name, value in (OPENAI | {"A_KEY": "key-for-a", "B_KEY": "key-for-b", "EMPTY": " "}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sent(monkeypatch):
    """The requests, none of which reaches a socket. The reply echoes the headers, and /to/HOST/… redirects there."""
    requests = []

    def answer(request):
        requests.append(request)
        if request.url.path.startswith("/to/"):
            return httpx2.Response(307, headers={"Location": f"https://{request.url.path.removeprefix('/to/')}"})
        return httpx2.Response(200, json=completion(" ".join(request.headers.values())))

    client = functools.partial(openai.DefaultHttpxClient, transport=httpx2.MockTransport(answer), trust_env=False)
    monkeypatch.setattr(openai, "DefaultHttpxClient", client)
    return requests


def ask(folder, *models, keys=""):
    with ChatModels(ChatSettings(api_key_variable=keys), folder / "replies.jsonl") as chat:
        return [chat.ask(model, [Ask("x")])[0].text for model in models]


def of_openai(request):
    return {value for value in request.headers.values() if "openai-" in value}


@pytest.mark.parametrize(
    ("url", "base_url", "gets_them"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://API.openai.com:443/v1/", "", True),
        ("https://eu.api.openai.com/v1", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com:8443/v1", "", False),
        ("https://api.openai.com.example/v1", "", False),
        ("https://myapi.openai.com/v1", "", False),
        ("https://a.example/api.openai.com/v1", "", False),
        ("https://a.example/other/v1", "https://a.example:443/v1", True),
        ("http://a.example/v1", "https://a.example/v1", False),
        ("https://a.example:8443/v1", "https://a.example/v1", False),
        ("https://b.a.example/v1", "https://a.example/v1", False),
    ],
)
def test_openais_variables_go_to_openai_and_the_base_url_alone(url, base_url, gets_them, sent, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    ask(tmp_path, f"m@{url}")
    assert of_openai(*sent) == (SENT_TO_OPENAI if gets_them else set())
    assert ("Authorization" in sent[0].headers) == gets_them
    assert OPENAI.items() <= os.environ.items()
    assert "-key" not in (tmp_path / "replies.jsonl").read_text()


def test_a_named_key_wins_over_a_custom_header(sent, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer openai-header-key")
    ask(tmp_path, "named@https://api.openai.com/v1", keys="A_KEY")
    ask(tmp_path, "named@https://a.example/v1", keys="A_KEY")
    ask(tmp_path, "unnamed@https://api.openai.com/v1")
    assert [each.headers["Authorization"] for each in sent] == ["Bearer key-for-a"] * 2 + ["Bearer openai-header-key"]


def test_a_redirect_is_followed_only_on_the_same_server(sent, tmp_path):
    ask(tmp_path, "m@https://api.openai.com/to/api.openai.com/v1")
    assert [of_openai(each) for each in sent] == [SENT_TO_OPENAI] * 2
    with pytest.raises(UserError, match=r"redirects to https://a\.example\. "):
        ask(tmp_path, "m@https://api.openai.com/to/a.example/v1")
    assert [each.url.host for each in sent] == ["api.openai.com"] * 3


def test_each_endpoint_gets_its_own_key_or_none(tmp_path, monkeypatch):
    def script(*_):
        return "key-for-a"

    with Endpoint(script) as a, Endpoint(script) as b, Endpoint(script) as c, Endpoint(script) as gateway:
        monkeypatch.setenv("OPENAI_BASE_URL", gateway.model.partition("@")[2])
        models = [each.model for each in (a, b, c, gateway)]
        replies = ask(tmp_path, *models, keys=f"{a.model.partition('@')[2]}/=A_KEY, {b.model}=B_KEY")
    assert [a.keys, b.keys, c.keys] == [{"Bearer key-for-a"}, {"Bearer key-for-b"}, {None}]
    assert gateway.keys == {"Bearer openai-key"} and replies[0] == "[key]"
    assert ask(tmp_path, *models) == replies  # the servers are gone, and a saved reply doesn't depend on the key


def test_a_key_without_a_url_serves_one_endpoint(sent, tmp_path):
    with pytest.raises(UserError, match="Say which endpoint"):
        ask(tmp_path, "m@https://a.example/v1", "n@https://a.example/v1", "m@https://b.example/v1", keys="A_KEY")
    assert [each.url.host for each in sent] == ["a.example"] * 2


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("A_KEY", "https://a.example/v1=VARIABLE,https://b.example/v1=VARIABLE"),
        ("https://a.example/v1=A_KEY,https://b.example/v1=B_KYE", "B_KYE, which isn't set"),
        ("https://a.example/v1=EMPTY", "EMPTY, which isn't set"),
        ("https://a.example/v1=", "a variable, which isn't set"),
        ("gsk_secret", "a variable, which isn't set"),
        ("https://a.example/v2=A_KEY", "no endpoint's"),
        ("https://a.example/v1=A_KEY,B_KEY", "one URL=VARIABLE for each"),
        ("https://a.example/v1=A_KEY,https://a.example/v1=B_KEY", "one URL=VARIABLE for each"),
    ],
)
def test_the_builder_refuses_keys_with_its_settings(keys, problem):
    with pytest.raises(UserError, match=problem) as error:
        cccaption.Settings(
            generators=("m@https://a.example/v1",), judge="m@https://b.example/v1", api_key_variable=keys
        )
    assert "secret" not in str(error.value)


def test_a_command_says_that_a_key_is_unset_or_missing(tmp_path):
    with Endpoint(lambda *_: 401) as server:
        words = ["caption", "--data", paint(tmp_path / "in/a.png").parent, "--model", server.model]
        words += ["--out", tmp_path / "out.jsonl"]
        assert "A_KYE, which isn't set" in refusal(*words, "--api-key-variable", "A_KYE") and not server.requests
        assert "needs a key (--api-key-variable)" in refusal(*words) and server.keys == {None}

"""Other hosts are reached only through a stand-in on loopback, which acts as their proxy."""

import os

import pytest

from keystitch import Generator, UsageError
from keystitch.inference.engines.server.keys import key_for
from keystitch.runtime import credentials
from support.servers import SECRET
from support.stand_in import serving

OWN = "http://gpu-1.invalid:8000/v1"
AMBIENT = {
    "OPENAI_API_KEY": SECRET,
    "OPENAI_ADMIN_KEY": f"admin-{SECRET}",
    "OPENAI_ORG_ID": f"org-{SECRET}",
    "OPENAI_PROJECT_ID": f"project-{SECRET}",
    "OPENAI_CUSTOM_HEADERS": f"X-Gateway: {SECRET}\nUser-Agent: {SECRET}",
}


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    with serving() as server:
        for name, value in (AMBIENT | {"http_proxy": server.url.removesuffix("/v1")}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.parametrize(
    ("url", "base_url", "is_sent"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://eu.api.openai.com/v1", "", True),
        ("http://localhost:8000/v1", "", True),
        ("http://[::1]:8000/v1", "", True),
        (OWN, OWN, True),
        (OWN, "", False),
        (OWN, "http://gpu-1.invalid:80001/v1", False),
        (OWN, "https://gpu-1.invalid:8000/v1", False),
        ("https://api.openai.com/v1", OWN, False),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.invalid/v1", "", False),
        ("http://127.0.0.1.invalid/v1", "", False),
    ],
)
def test_openais_variable_is_only_for_its_provider_and_loopback(monkeypatch, url, base_url, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    assert key_for(url).value == (SECRET if is_sent else "")


def test_a_server_gets_only_the_key_that_is_named_for_it(proxy, monkeypatch):
    proxy.key = "its-own"
    monkeypatch.setenv("KEYSTITCH_API_KEY_GPU_1_INVALID", SECRET)  # that of gpu.1.invalid
    with pytest.raises(UsageError, match="Put it in KEYSTITCH_API_KEY_GPU__1_INVALID"):
        Generator.load("tiny", server=OWN)
    monkeypatch.setenv("KEYSTITCH_API_KEY_GPU__1_INVALID", "its-own")
    assert Generator.load("tiny", server=OWN).generate([["a"]])[0]["text"]
    assert not any(SECRET in str(headers) for headers in proxy.headers)


def test_the_provider_gets_the_organisation_too(proxy, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", OWN)
    Generator.load("tiny", server=OWN)
    assert proxy.keys == {SECRET} and proxy.headers[-1]["OpenAI-Organization"] == AMBIENT["OPENAI_ORG_ID"]


def test_a_key_for_loopback_goes_to_no_proxy_and_along_no_redirect(proxy):
    with serving() as server:
        server.fault = lambda words, body: (307, {"Location": f"{proxy.url}/chat/completions"})
        with pytest.raises(UsageError, match=f"redirects to {proxy.url}"):
            Generator.load("tiny", server=server.url)
    assert server.keys == {SECRET} and not proxy.headers


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("--set=server.extra_body={api_key: abc, top_k: 5}", "--set=server.extra_body={api_key: ***, top_k: 5}"),
        ('{"extra_body":{"h":{"Authorization":"Bearer a\\",b"}}}', '{"extra_body":{"h":{"Authorization":"***"}}}'),
        ('{"extra_body":{"stop_token_ids":[2],"thinking_token_budget":512,"api_key":""}}', None),
        ('decode.instruction="Explain this. Password: forgotten"', None),
    ],
)
def test_only_the_secrets_of_extra_body_are_hidden(text, shown):
    assert credentials.hidden(text) == (shown or text)

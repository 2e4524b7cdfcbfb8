"""What each provider's errors mean."""

import time
from email.utils import formatdate

import pytest

from scripted import Response, as_json, error, event, stream

GEMINI_LIMIT = "You exceeded your current quota, please check your plan and billing details."


def gemini_limit(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "34s"}]
    return error(429, GEMINI_LIMIT, code=429, details=details)


ERRORS = [
    ("quota", error(429, type="insufficient_quota")),
    ("quota", error(429, code="project_spend_limit_exceeded")),
    ("quota", error(429, details={"error_code": "enforced_spend_limit_reached"})),
    ("quota", error(400, "You have reached your specified API usage limits.")),
    ("quota", error(400, "Your credit balance is too low to access the API.")),
    ("quota", gemini_limit("GenerateRequestsPerDayPerProject")),
    ("quota", error(429, "Rate limit reached on tokens per day (TPD)")),
    ("quota", error(402, code=402)),
    ("rate_limited", error(402, headers={"retry-after": "0"})),
    ("rate_limited", gemini_limit("GenerateRequestsPerMinutePerProject")),
    ("rate_limited", error(429, code=None)),
    ("rate_limited", error(200, code=429)),
    ("rate_limited", error(200, type="rate_limit_error")),
    ("auth", error(401)),
    ("auth", error(403)),
    ("auth", as_json([{"error": {"code": 400, "message": "API key not valid."}}], 400)),
    ("timeout", error(408)),
    ("timeout", Response([b"<html><h1>Gateway Time-out</h1></html>"], 504)),
    ("provider_error", error(529, type="overloaded_error")),
    ("provider_error", Response([b""], 503)),
    ("filtered", error(400, code="content_filter")),
    ("filtered", error(400, code="invalid_prompt")),
    ("filtered", error(403, code=403, metadata={"reasons": ["violence"]})),
    ("invalid_output", error(400, code="tool_use_failed")),
    ("bad_request", error(400, code="context_length_exceeded")),
    ("bad_request", error(200, code="invalid_image")),
    ("bad_request", error(200, type="invalid_request_error")),
    ("bad_request", error(500, type="exceed_context_size_error")),
    ("bad_request", as_json({"error": "model not found"}, 404)),
    ("bad_request", as_json({"detail": [{"loc": ["body"], "msg": "required"}]}, 422)),
]


@pytest.fixture
def fails(server, client, ask):
    """How a request ends after this reply. Each has its own model, which a 429 may pause."""

    def fails(reply, **keys):
        server.reply = reply
        return ask(client(f"openai:m{len(server.calls)}", suite=keys))

    return fails


def test_each_error_has_its_outcome(fails):
    assert [fails(reply).outcome for _, reply in ERRORS] == [outcome for outcome, _ in ERRORS]


def test_only_errors_that_may_pass_are_retried(fails):
    lasting = [r for o, r in ERRORS if o not in ("rate_limited", "timeout", "provider_error")]
    for reply in [*lasting, error(500, headers={"x-should-retry": "false"})]:
        assert len(fails(reply, retries=2).attempts) == 1
    assert len(fails(error(500, headers={"retry-after-ms": "1"}), retries=1).attempts) == 2


def test_the_wait_is_read_in_each_form(fails):
    def wait(reply):
        return fails(reply).attempts[0].retry_after

    def hinted(**headers):
        return wait(error(429, headers={k.replace("_", "-"): v for k, v in headers.items()}))

    assert hinted(retry_after="4") == 4
    assert hinted(retry_after="0.5") == 0.5
    assert hinted(retry_after="4", retry_after_ms="250") == 0.25
    assert 40 < hinted(retry_after=formatdate(time.time() + 60, usegmt=True)) <= 60
    assert hinted(retry_after=formatdate(0, usegmt=True)) == 0
    assert wait(gemini_limit("PerMinute")) == 34
    for nonsense in ("soon", "-1", "nan", "inf", "9" * 400):
        assert hinted(retry_after=nonsense) is None


def test_a_reason_is_one_short_line_in_the_servers_words(fails):
    page = b"<html>\n<h1>Bad   Gateway</h1>\n" + b"<p>padding</p>" * 100_000
    reason = fails(Response([page], 502)).reason
    assert reason.startswith("HTTP 502: Bad Gateway padding")
    assert len(reason) <= 500


def test_a_404_says_which_address_was_tried(server, fails):
    assert server.url in fails(error(404, "no such model")).reason


@pytest.mark.parametrize(
    "chunk",
    [
        event(x_groq={"error": "it fell over"}),
        event(finish="error", error={"message": "it fell over"}),
        b'event: error\ndata: {"message": "it fell over"}\n\n',
        b'error: {"message": "it fell over"}\n\n',
    ],
)
def test_an_error_inside_a_stream_is_reported_in_its_own_words(server, client, ask, chunk):
    server.reply = stream("So", chunk)
    failure = ask(client(), streams=True)
    assert failure.outcome == "provider_error"
    assert "it fell over" in failure.reason

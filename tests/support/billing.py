"""Mock replies that honour a request's output limit and report their usage, as a billed provider does."""

from tests.support.provider import MockReply

PROMPT_TOKENS = 100
#: The list prices of openai/gpt-4o, which is the tests' default model.
USD_PER_PROMPT_TOKEN = 2.5e-6
USD_PER_OUTPUT_TOKEN = 1e-5


def get_output_limit(request):
    """Return the output limit of `request` in any protocol, or None."""
    fields = request.body | request.body.get("generationConfig", {})
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
    return next((fields[name] for name in names if name in fields), None)


class BilledModel:
    """A reply function whose answer to a request has `get_reply_tokens(request)` tokens, unless its limit cuts it."""

    def __init__(self, get_reply_tokens, delay_seconds=0):
        self._get_reply_tokens = get_reply_tokens
        self._delay_seconds = delay_seconds
        #: The output tokens that each request was billed for.
        self.billed_outputs = []

    def __call__(self, request):
        reply_tokens = self._get_reply_tokens(request)
        billed_tokens = min(reply_tokens, get_output_limit(request) or reply_tokens)
        self.billed_outputs.append(billed_tokens)
        is_complete = billed_tokens == reply_tokens
        return MockReply(
            "complete" if is_complete else "cut",
            finish_reason="stop" if is_complete else "length",
            usage=(PROMPT_TOKENS, billed_tokens),
            delay_seconds=self._delay_seconds,
        )

    @property
    def billed_usd(self):
        return sum(map(compute_request_usd, self.billed_outputs))


def compute_request_usd(output_tokens):
    return PROMPT_TOKENS * USD_PER_PROMPT_TOKEN + output_tokens * USD_PER_OUTPUT_TOKEN

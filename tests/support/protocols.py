"""The four protocols from the server's side: reading a request, and writing a reply as events."""

import hashlib
import json
import re

#: The prefix of each protocol's mock signatures, so that a test can search requests for them.
SIGNATURE_PREFIXES = {"gemini": "c2ln", "responses": "encrypted-", "messages": "signed-"}


def _extract_text(content):
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


def _serialize_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _get_token_counts(reply):
    """Return the prompt, output and thought token counts of `reply`."""
    return *reply.usage, 5 if reply.thoughts else 0


class ProtocolCodec:
    """Decodes one request body, and encodes the events of its reply."""

    stream_terminator = b""

    def __init__(self, body):
        self.body = body
        #: The input tokens that were read from the cache, and written to it.
        self.cache_token_counts = (0, 0)

    def get_prefix_blocks(self):
        """Yield each block of an OpenAI request in prompt order, with whether it has an explicit cache breakpoint."""
        yield json.dumps(self.body.get("response_format") or self.body.get("text")), False
        for message in self.body.get("messages") or self.body["input"]:
            content = message.get("content")
            for block in content if isinstance(content, list) else [message]:
                yield json.dumps(block), bool(block.keys() & {"prompt_cache_breakpoint", "cache_control"})

    def has_implicit_breakpoint(self):
        """Return whether the end of the request is a cache breakpoint, as it is by default from GPT-5.6."""
        is_explicit = self.body.get("prompt_cache_options", {}).get("mode") == "explicit"
        return bool(re.search(r"gpt-(5\.6|6)", self.body["model"])) and not is_explicit

    def get_tool_names(self):
        return [tool["name"] for tool in self.body.get("tools", [])]

    def build_error_event(self):
        return {"error": {"message": "overloaded"}}


class GeminiCodec(ProtocolCodec):
    name = "gemini"

    def get_messages(self):
        for message in self.body["contents"]:
            results = [part["functionResponse"]["response"] for part in message["parts"] if "functionResponse" in part]
            yield from (("tool", result.get("output") or f"Error: {result['error']}") for result in results)
            if len(results) < len(message["parts"]):
                text = _extract_text([part for part in message["parts"] if not part.get("thought")])
                yield "assistant" if message["role"] == "model" else "user", text

    def get_system_prompt(self):
        return self.body["systemInstruction"]["parts"][0]["text"]

    def get_tool_names(self):
        return [
            function["name"] for tool in self.body.get("tools", []) for function in tool.get("functionDeclarations", [])
        ]

    def build_start_events(self, reply):
        return [self.build_chunk({"text": reply.thoughts, "thought": True})] if reply.thoughts else []

    def build_text_events(self, delta):
        return [self.build_chunk({"text": delta})]

    def build_end_events(self, reply):
        parts = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in reply.tool_calls]
        if parts or reply.thoughts:  # The first call has the signature, or else an empty last part.
            first, *rest = parts or [{"text": ""}]
            parts = [first | {"thoughtSignature": SIGNATURE_PREFIXES["gemini"]}, *rest]
        reason = {"stop": "STOP", "length": "MAX_TOKENS", "safety": "SAFETY"}.get(
            reply.finish_reason, reply.finish_reason
        )
        token = {"continuationToken": "bW9yZQ=="} if reason == "CONTINUATION" else {}
        event = self.build_chunk(*parts, finishReason=reason, **token)
        if reply.usage:
            names = ("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount")
            counts = dict(zip(names, _get_token_counts(reply), strict=True))
            event["usageMetadata"] = counts | {"totalTokenCount": sum(counts.values())}
        return [event]

    @staticmethod
    def build_chunk(*parts, **rest):
        return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **rest}]}


class ChatCompletionsCodec(ProtocolCodec):
    name = "chat"
    stream_terminator = b"data: [DONE]\n\n"

    def get_messages(self):
        return [(message["role"], _extract_text(message.get("content"))) for message in self.body["messages"][1:]]

    def get_system_prompt(self):
        return self.body["messages"][0]["content"]

    def get_tool_names(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    def build_start_events(self, reply):
        return [self.build_chunk(**{reply.thought_field: reply.thoughts})] if reply.thoughts else []

    def build_text_events(self, delta):
        return [self.build_chunk(role="assistant", content=delta)]

    def build_end_events(self, reply):
        events = []
        for index, (name, arguments) in enumerate(reply.tool_calls):
            function = {"name": name, "arguments": _serialize_arguments(arguments)[:3]}
            first = {"index": index, "id": f"call_{index}", "type": "function", "function": function}
            rest = {"index": index, "function": {"arguments": _serialize_arguments(arguments)[3:]}}
            events += [self.build_chunk(tool_calls=[first]), self.build_chunk(tool_calls=[rest])]
        reason = {"stop": "tool_calls" if reply.tool_calls else "stop", "safety": "content_filter"}
        events.append(self.build_chunk(reason.get(reply.finish_reason, reply.finish_reason)))
        if reply.usage:
            events.append(self.build_chunk() | {"choices": [], "usage": self.build_usage(reply)})
        return events

    def build_non_streaming_response(self, reply):
        choice = {"index": 0, "message": {"role": "assistant", "content": "".join(reply.text)}, "finish_reason": "stop"}
        return self.build_chunk() | {"object": "chat.completion", "choices": [choice], "usage": self.build_usage(reply)}

    @staticmethod
    def build_chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}

    def build_usage(self, reply):
        prompt, output, thought = _get_token_counts(reply)
        counts = {"prompt_tokens": prompt, "completion_tokens": output + thought}
        details = {"completion_tokens_details": {"reasoning_tokens": thought}}
        read, written = self.cache_token_counts
        if read or written:
            details["prompt_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
        return counts | details | {"total_tokens": prompt + output + thought}


class ResponsesCodec(ProtocolCodec):
    name = "responses"

    def __init__(self, body):
        super().__init__(body)
        self._output = []
        self._text_deltas = []
        self._sequence_number = 0

    def get_messages(self):
        last = None
        for item in self.body["input"]:
            type_name = item.get("type", "message")
            if type_name == "function_call_output":
                yield (last := "tool"), _extract_text(item["output"])
            elif type_name == "message" and item["role"] not in ("system", "developer"):
                yield (last := item["role"]), _extract_text(item["content"])
            elif type_name == "function_call" and last != "assistant":
                yield (last := "assistant"), ""

    def get_system_prompt(self):
        return self.body.get("instructions") or _extract_text(self.body["input"][0]["content"])

    def build_start_events(self, reply):
        events = [self._build_event("created", response=self._build_response("in_progress"))]
        if not reply.thoughts:
            return events
        item = {"type": "reasoning", "id": self._make_id("rs"), "summary": []}
        part = {"type": "summary_text", "text": ""}
        position = {"item_id": item["id"], "output_index": 0, "summary_index": 0}
        events.append(self._start_item(item))
        if summary := (self.body.get("reasoning") or {}).get("summary"):
            events.append(self._build_event("reasoning_summary_part.added", part=part, **position))
            events.append(self._build_event("reasoning_summary_text.delta", delta=reply.thoughts, **position))
        item = item | {"summary": [part | {"text": reply.thoughts}] if summary else []}
        if "reasoning.encrypted_content" in self.body.get("include", []):
            item["encrypted_content"] = SIGNATURE_PREFIXES["responses"] + item["id"]
        return [*events, self._finish_item(item)]

    def build_text_events(self, delta):
        events = []
        if not self._text_deltas:
            self._message = {"type": "message", "id": self._make_id("msg"), "role": "assistant", "content": []}
            self._text_position = {
                "item_id": self._message["id"],
                "output_index": len(self._output),
                "content_index": 0,
            }
            events.append(self._start_item(self._message | {"status": "in_progress"}))
            events.append(
                self._build_event("content_part.added", part=self._build_text_part(""), **self._text_position)
            )
        self._text_deltas.append(delta)
        return [*events, self._build_event("output_text.delta", delta=delta, logprobs=[], **self._text_position)]

    def build_end_events(self, reply):
        events = []
        if self._text_deltas:
            text = "".join(self._text_deltas)
            events.append(self._build_event("output_text.done", text=text, logprobs=[], **self._text_position))
            events.append(
                self._finish_item(self._message | {"status": "completed", "content": [self._build_text_part(text)]})
            )
        for name, arguments in reply.tool_calls:
            item = {"type": "function_call", "id": self._make_id("fc"), "call_id": self._make_id("call"), "name": name}
            position = {"item_id": item["id"], "output_index": len(self._output)}
            events.append(self._start_item(item | {"arguments": ""}))
            events.append(
                self._build_event("function_call_arguments.delta", delta=_serialize_arguments(arguments), **position)
            )
            events.append(
                self._finish_item(item | {"arguments": _serialize_arguments(arguments), "status": "completed"})
            )
        reason = {"stop": None, "length": "max_output_tokens", "safety": "content_filter"}[reply.finish_reason]
        status = "incomplete" if reason else "completed"
        response = self._build_response(status) | {"incomplete_details": reason and {"reason": reason}}
        if reply.usage:
            prompt, output, thought = _get_token_counts(reply)
            read, written = self.cache_token_counts
            response["usage"] = {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
                "output_tokens": output + thought,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": prompt + output + thought,
            }
        return [*events, self._build_event(status, response=response)]

    def build_error_event(self):
        return self._build_event("", code="server_error", message="overloaded", param=None) | {"type": "error"}

    def _make_id(self, type_name):
        return f"{type_name}_{len(self.body['input'])}_{len(self._output)}"

    def _build_event(self, type_name, **fields):
        self._sequence_number += 1
        return {"type": f"response.{type_name}", "sequence_number": self._sequence_number, **fields}

    def _start_item(self, item):
        return self._build_event("output_item.added", output_index=len(self._output), item=item)

    def _finish_item(self, item):
        self._output.append(item)
        return self._build_event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _build_response(self, status):
        constant_fields = {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "parallel_tool_calls": True,
            "tools": [],
        }
        return constant_fields | {
            "model": self.body["model"],
            "status": status,
            "output": [*self._output],
            "tool_choice": "auto",
        }

    @staticmethod
    def _build_text_part(text):
        return {"type": "output_text", "text": text, "annotations": []}


class AnthropicMessagesCodec(ProtocolCodec):
    name = "messages"

    def __init__(self, body):
        super().__init__(body)
        self._index = 0
        self._is_writing_text = False

    def has_implicit_breakpoint(self):
        return "cache_control" in self.body

    def get_messages(self):
        for message in self.body["messages"]:
            blocks = self.to_blocks(message["content"])
            results = [block for block in blocks if block["type"] == "tool_result"]
            yield from (
                ("tool", ("Error: " if result.get("is_error") else "") + _extract_text(result.get("content")))
                for result in results
            )
            if len(results) < len(blocks):
                yield message["role"], _extract_text(blocks)

    def get_system_prompt(self):
        return _extract_text(self.body["system"])

    @staticmethod
    def to_blocks(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def get_prefix_blocks(self, message_count=None):
        """Return each block of the request in prompt order, with whether it has a cache breakpoint."""
        blocks = [*self.body.get("tools", []), *self.to_blocks(self.body.get("system", []))]
        for message in self.body["messages"][:message_count]:
            blocks += [block | {"role": message["role"]} for block in self.to_blocks(message["content"])]
        return [
            (
                json.dumps({key: value for key, value in block.items() if key != "cache_control"}),
                "cache_control" in block,
            )
            for block in blocks
        ]

    def compute_signature(self, thoughts, message_count=None):
        signed = [self.body["model"], [block for block, _ in self.get_prefix_blocks(message_count)], thoughts]
        return SIGNATURE_PREFIXES["messages"] + hashlib.sha256(json.dumps(signed).encode()).hexdigest()[:16]

    def build_start_events(self, reply):
        read, written = self.cache_token_counts
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "output_tokens": 0}
        usage["input_tokens"] = reply.usage[0] - read - written if reply.usage else 0
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.body["model"], "content": []}
        events = [{"type": "message_start", "message": message | {"usage": usage}}, {"type": "ping"}]
        if not reply.thoughts:
            return events
        thinking = self.body.get("thinking", {})
        visible_thoughts = (
            reply.thoughts if thinking.get("display") == "summarized" or "budget_tokens" in thinking else ""
        )
        return [
            *events,
            self._start_block(type="thinking", thinking="", signature=""),
            self._build_delta(type="thinking_delta", thinking=visible_thoughts),
            self._build_delta(type="signature_delta", signature=self.compute_signature(visible_thoughts)),
            self._stop_block(),
        ]

    def build_text_events(self, delta):
        start = [] if self._is_writing_text else [self._start_block(type="text", text="")]
        self._is_writing_text = True
        return [*start, self._build_delta(type="text_delta", text=delta)]

    def build_end_events(self, reply):
        events = [self._stop_block()] if self._is_writing_text else []
        for name, arguments in reply.tool_calls:
            call_id = f"toolu_{len(self.body['messages'])}_{self._index}"
            events.append(self._start_block(type="tool_use", id=call_id, name=name, input={}))
            pieces = (_serialize_arguments(arguments)[:3], _serialize_arguments(arguments)[3:])
            events += [
                *(self._build_delta(type="input_json_delta", partial_json=piece) for piece in pieces),
                self._stop_block(),
            ]
        reasons = {"stop": "tool_use" if reply.tool_calls else "end_turn", "length": "max_tokens", "safety": "refusal"}
        _, output, thought = _get_token_counts(reply) if reply.usage else (0, 0, 0)
        usage = {"output_tokens": output + thought, "output_tokens_details": {"thinking_tokens": thought}}
        delta = {"stop_reason": reasons[reply.finish_reason], "stop_sequence": None}
        return [*events, {"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]

    def build_error_event(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "overloaded"}}

    def _start_block(self, **block):
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _build_delta(self, **delta):
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_block(self):
        self._index += 1
        return {"type": "content_block_stop", "index": self._index - 1}


class MockPromptCache:
    """The cache of Claude and GPT-5.6: it stores a marked prefix of 1,024 tokens or more, and looks back 20 blocks."""

    def __init__(self):
        self._cached_prefixes = set()

    def process_request(self, codec):
        """Return the request's token count, and how many of its tokens are cache reads and cache writes."""
        digest = hashlib.sha256(codec.body["model"].encode())
        sizes = [("", 0)]
        breakpoints = []
        for block, has_breakpoint in codec.get_prefix_blocks():
            digest.update(block.encode())
            sizes.append((digest.hexdigest(), sizes[-1][1] + len(block) // 4))
            if has_breakpoint:
                breakpoints.append(len(sizes) - 1)
        if codec.has_implicit_breakpoint():
            breakpoints.append(len(sizes) - 1)
        breakpoints = [block_index for block_index in breakpoints if sizes[block_index][1] >= 1024]
        hit_sizes = [
            size
            for block_index in breakpoints
            for key, size in sizes[max(block_index - 20, 0) : block_index + 1]
            if key in self._cached_prefixes
        ]
        self._cached_prefixes |= {sizes[block_index][0] for block_index in breakpoints}
        read = max(hit_sizes, default=0)
        return sizes[-1][1], read, sizes[max(breakpoints, default=0)][1] - read


def create_codec(path, body):
    codecs_by_suffix = {
        "/chat/completions": ChatCompletionsCodec,
        "/responses": ResponsesCodec,
        "/messages": AnthropicMessagesCodec,
        "Content": GeminiCodec,
    }
    return next((codec_class(body) for suffix, codec_class in codecs_by_suffix.items() if path.endswith(suffix)), None)

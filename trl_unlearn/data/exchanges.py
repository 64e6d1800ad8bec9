"""Parses the common formats of prompts and responses into `Exchange`s."""

import contextlib
import itertools
import json
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.preferences import Exchange, Message, Messages, Preferences

Content = str | Messages

MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
# The key that holds the text, by a part's type.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
MEDIA = ("image", "images", "audio", "video", "attachments")
# The keys of a message's calls, and of a call's arguments, in the usual chat APIs.
CALLS = re.compile(r"(?i)(tool|function)_?calls?")
ARGUMENTS = ("arguments", "input", "args", "parameters", "params")
# Messages that begin with another key, such as `id`, have a speaker, and a content or a call.
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
SPEAKER = re.compile(r"""["']role["']\s*:\s*["'](user|assistant)["']""")
SAID = re.compile(r"""(?i)["'](content|(tool|function)_?calls?)["']\s*:""")


def parse_content(value: Any) -> Content:
    """Parse a string or a list of chat messages, which a CSV cell may hold as JSON."""
    if isinstance(value, str) and _has_messages(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(
                "it looks like chat messages, but is not valid JSON; use JSON Lines"
            ) from None
    if isinstance(value, str):
        return _encodable(value)
    if not isinstance(value, list | tuple):
        raise ValueError(f"it should be a text or a list of messages, not {type(value).__name__}")
    return tuple(_message(number, each) for number, each in enumerate(value, 1))


def _has_messages(text: str) -> bool:
    if not LIST_OF_OBJECTS.match(text):
        return False
    return bool(MESSAGES_AS_TEXT.match(text) or (SPEAKER.search(text) and SAID.search(text)))


def _message(number: int, message: Any) -> Message:
    """Parse a message, with its typed parts and tool calls in the forms of the usual chat APIs."""
    fields = message if isinstance(message, Mapping) else {}
    role, content = fields.get("role"), fields.get("content")
    if unread := next((key for key in MEDIA if fields.get(key)), None):
        raise ValueError(f"message {number} has `{unread}`, and a text model cannot read that")
    calls = [call for key in fields if CALLS.fullmatch(str(key)) for call in _listed(fields[key])]
    if content is None and (calls or fields.get("refusal")):
        content = fields.get("refusal") or ""
    if not isinstance(role, str) or not isinstance(content, str | list | tuple):
        raise ValueError(f"message {number} needs a `role` and a `content`, both texts")
    parts = [content] if isinstance(content, str) else content
    calls += [part for part in parts if _type(part) == "tool_use"]
    text = "".join(_text(number, part) for part in parts if _type(part) != "tool_use")
    role = "tool" if set(map(_type, parts)) == {"tool_result"} else role.strip().lower()
    written = (
        [json.dumps([_call(number, each) for each in calls], ensure_ascii=False)] if calls else []
    )
    return tuple(map(_encodable, (role, text, *written)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _type(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__


def _text(number: int, part: Any) -> str:
    """Return the text of a message's part. Any other, such as an image, is refused."""
    if isinstance(part, str):
        return part
    if (kind := _type(part)) == "tool_result":
        inner = _listed(part.get("content"))
        return "".join(_text(number, each if _type(each) != kind else None) for each in inner)
    if kind in TEXT_PARTS and isinstance(text := part.get(TEXT_PARTS[kind]), str):
        return text
    raise ValueError(
        f"message {number} has a part of the type {kind!r:.40}, and only text and tool calls "
        "can be read"
    )


def _call(number: int, call: Any) -> dict[str, Any]:
    """Return a tool call's name and arguments. Its id is random, so says nothing of a reply."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"message {number} has a tool call without a `name`")
    if all(function.get(key) is None for key in ARGUMENTS):
        others = (key for key, each in function.items() if each and isinstance(each, Mapping))
        if other := next(others, None):
            raise ValueError(f"a tool call in message {number} has `{other}`, and no `arguments`")
    arguments: Any = next(filter(None, map(function.get, ARGUMENTS)), {})
    if isinstance(arguments, str):
        # A model may well have written arguments that are not JSON, and lost the vote for it.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(arguments, Mapping):  # Arrow gives each call a null for every other's arguments.
        arguments = {name: each for name, each in arguments.items() if each is not None}
    # Equal calls are written alike, whatever the order of their arguments.
    return {
        "name": function["name"],
        "arguments": json.loads(json.dumps(arguments, sort_keys=True, default=str)),
    }


def _encodable(text: str) -> str:
    text.encode()  # Raises on a lone surrogate, which JSON allows and tokenizers do not.
    return str(text)


def joined(prompt: str, response: str) -> tuple[str, str]:
    """Return a plain text's prompt and reply. In a transcript, the reply is the last turn."""
    earlier, turn, reply = response.rpartition("\nAssistant:")
    if turn and response.lstrip().startswith("Human:"):
        earlier += turn
        return earlier if prompt.strip() in earlier else prompt + earlier, reply
    return prompt + " " * bool(prompt[-1:].strip() and response[:1].strip()), response


def make_exchange(prompt: Content | None, response: Content) -> Exchange:
    """Join a prompt and a response. If that is a whole conversation, the reply is its last turn."""
    prompt = prompt or ""
    if isinstance(prompt, str) and isinstance(response, str):
        return Exchange(*joined(prompt, response))

    before = _as_messages("user", prompt) if prompt else ()
    after = _as_messages("assistant", response or "")
    # Many data sets repeat the prompt inside each conversation.
    repeats_prompt = len(after) > 1 and _stripped(before) <= _stripped(after)
    whole = after if repeats_prompt else before + after
    return Exchange(whole[:-1], whole[-1:])


def _stripped(messages: Messages) -> set[Message]:
    return {(role, content.strip(), *calls) for role, content, *calls in messages}


def _as_messages(role: str, content: Content) -> Messages:
    return ((role, content),) if isinstance(content, str) else content


def make_pair(prompt: Content | None, first: Content, second: Content) -> tuple[Exchange, Exchange]:
    """Build a vote's two exchanges. Without a prompt, the texts' common first words become it."""
    one, other = make_exchange(prompt, first), make_exchange(prompt, second)
    if one.prompt == other.prompt == "" and isinstance(first, str) and isinstance(second, str):
        shared = os.path.commonprefix([first, second])  # noqa: RUF071 (they are not paths)
        if (end := max(shared.rfind(" "), shared.rfind("\n"))) > 0:
            return Exchange(first[:end], first[end:]), Exchange(second[:end], second[end:])
    return one, other


def with_whole_replies(pairs: Preferences) -> Preferences:
    """Begin the replies of two conversations at their first differing message, as DPO needs."""
    numbers, sides = dict[Exchange, int](), []
    for both in zip(pairs.chosen, pairs.rejected, strict=True):
        one, other = (pairs.items[at] for at in both)
        if isinstance(one.prompt, tuple) and isinstance(other.prompt, tuple):
            alike = itertools.takewhile(bool, map(operator.eq, one.prompt, other.prompt))
            if same := sum(alike):
                one, other = (Exchange(at[:same], at[same:] + last) for at, last in (one, other))
        sides.append([numbers.setdefault(each, len(numbers)) for each in (one, other)])
    chosen, rejected = np.array(sides).T
    return replace(pairs, items=list(numbers), chosen=chosen, rejected=rejected)


def as_exchanges(responses: Any, prompts: Any) -> list[Exchange]:
    """Convert responses given in Python, with one prompt for all or one each, to exchanges."""
    if isinstance(responses, Mapping) or not isinstance(responses, Iterable):
        raise UserError(f"responses should be a list of texts, not {type(responses).__name__}")
    responses = [responses] if isinstance(responses, str) else list(responses)
    if not isinstance(prompts, str | None):
        prompts = list(prompts)
    if not isinstance(prompts, list) or any(isinstance(each, Mapping) for each in prompts):
        prompts = [prompts] * len(responses)
    if len(prompts) != len(responses):
        raise UserError(f"there are {len(responses)} responses and {len(prompts)} prompts")
    exchanges = []
    for number, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        try:
            if not isinstance(response, Exchange):
                parsed = None if prompt is None else parse_content(prompt)
                response = make_exchange(parsed, parse_content(response))
            exchanges.append(response)
        except ValueError as error:
            raise UserError(f"response {number} (from 0), or its prompt: {error}") from error
    return exchanges

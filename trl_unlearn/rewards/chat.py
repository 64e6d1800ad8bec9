"""Renders an exchange as text, through the backbone's chat template if it is made of messages."""

import json
import os
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.preferences import Exchange, Message, Messages


def render(tokenizer: Any, exchange: Exchange) -> tuple[str, int]:
    """Return an exchange's text, and where its reply starts."""
    prompt, reply = exchange
    if isinstance(prompt, str) and isinstance(reply, str):
        return prompt + reply, len(prompt)
    assert isinstance(prompt, tuple)
    assert isinstance(reply, tuple)
    has_calls = any(len(each) > 2 for each in prompt + reply)
    if has_calls and not _shows_everything(tokenizer, prompt + reply):
        prompt, reply = (tuple(map(_inlined, each)) for each in (prompt, reply))
    try:
        text = _apply(tokenizer, prompt + reply)
        # The reply starts where another would differ. Its own words may be anywhere, or rewritten.
        other = _apply(tokenizer, (*prompt, (reply[0][0], "\0")))
    except Exception as error:
        raise UserError(
            f"the backbone's chat template refuses the conversation "
            f"that ends in {exchange.reply_text[-40:]!r}: {error}"
        ) from error
    return text, len(os.path.commonprefix([text, other]))  # noqa: RUF071 (not paths)


def _apply(tokenizer: Any, messages: Messages) -> str:
    conversation = []
    for role, content, *calls in messages:
        message: dict[str, Any] = {"role": role, "content": content}
        for each in calls:
            message["tool_calls"] = [
                {"type": "function", "function": call} for call in json.loads(each)
            ]
        conversation.append(message)
    return str(tokenizer.apply_chat_template(conversation, tokenize=False))


def _shows_everything(tokenizer: Any, messages: Messages) -> bool:
    """Return whether the template takes these messages, and writes each text, call and argument.

    Many drop calls, all but the first, or the text beside them, so it is tried on markers.
    """
    markers: list[str] = []

    def marker() -> str:
        markers.append(f"marker{len(markers)}end")
        return markers[-1]

    def marked(role: str, content: str, *calls: str) -> Message:
        own = (
            [{"name": marker(), "arguments": {"x": marker()}} for _ in json.loads(each)]
            for each in calls
        )
        return role, content and marker(), *map(json.dumps, own)

    try:
        _apply(tokenizer, messages)
        text = _apply(tokenizer, tuple(marked(*each) for each in messages))
    except Exception:
        return False
    return all(each in text for each in markers)


def _inlined(message: Message) -> Message:
    """Write a message's tool calls into its text, and a tool's result as a turn of the user."""
    role, content, *calls = message
    if role in ("tool", "function"):
        return "user", f"<tool_response>{content}</tool_response>"
    written = (json.dumps(call, ensure_ascii=False) for each in calls for call in json.loads(each))
    return role, content + "".join(f"<tool_call>{each}</tool_call>" for each in written)

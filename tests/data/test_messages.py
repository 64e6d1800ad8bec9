"""Chat messages as programs write them."""

import json

import pytest

from trl_unlearn.data.exchanges import parse_content


def calling(**call):
    return [{"role": "assistant", "tool_calls": [{"id": "call_7", "name": "f", **call}]}]


def test_arguments_are_never_dropped():
    assert parse_content(calling(params={"a": 1})) == parse_content(calling(arguments={"a": 1}))
    assert parse_content(calling(args={}, meta={"a": 1})) == parse_content(calling(meta=None))
    with pytest.raises(ValueError, match="has `kwargs`, and no `arguments`"):
        parse_content(calling(kwargs={"a": 1}))


@pytest.mark.parametrize(
    "message",
    [
        {"id": "m1", "role": "user", "content": "Rain?"},
        {"function_call": {"name": "f"}, "role": "assistant"},
    ],
)
def test_messages_in_a_cell_may_begin_with_any_key(message):
    assert parse_content(json.dumps([message], indent=1)) == parse_content([message])


def test_a_reply_in_json_that_has_no_messages_is_a_text():
    reply = json.dumps([{"name": "Ann", "role": "user"}])
    assert parse_content(reply) == reply

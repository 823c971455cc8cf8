"""Stop strings, reasoning and tool calls are found however the text is split."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobius.exporter.server.parsing import Fields, Stops

CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "Zürich"}}\n</tool_call>'
F = ("f", {"city": "Zürich"})


TAGGED = "<tool_call>\n<function=f>\n<parameter=city>\nZürich\n</parameter>\n</function>\n</tool_call>"
SCHEMAS = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [
    {"function": {"name": "f", "parameters": {"properties": SCHEMAS}}},
    {"function": {"name": "g", "parameters": None}},
]


def parse(pieces, state="start", tools=TOOLS):
    fields = Fields(state, tools)
    deltas = [*(fields.feed(piece, last=False) for piece in pieces), fields.feed("", last=True)]
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    texts = ("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content"))
    return (*texts, [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Plain <b>text</b> <tool \n", ("", " Plain <b>text</b> <tool \n", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>\nA < b.\n\nSo.\n</think>\n\n  Yes.", ("A < b.\n\nSo.", "  Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        ("<think>\nCut off </thi", ("Cut off </thi", "", [])),
        ("Write <think> or </think>.", ("", "Write <think> or </think>.", [])),
        (f"<think>\nMaybe {CALL}\n</think>\n\n{CALL}", (f"Maybe {CALL}", "", [F])),
        (f"Let me see.\n\n{CALL}\n{CALL}\n", ("", "Let me see.", [F, F])),
        (f"Before.\n{CALL}\nAfter.", ("", "Before.\nAfter.", [F])),
        (CALL.removesuffix("</tool_call>"), ("", "", [F])),
        (CALL.replace("Zürich", "</tool_call>"), ("", "", [("f", {"city": "</tool_call>"})])),
        ('<tool_call>{"name": "g"}</tool_call>', ("", "", [("g", {})])),
        ('<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [("g", {"a": 1})])),
        (f"Let me see.\n\n{TAGGED}\n{TAGGED}", ("", "Let me see.", [F, F])),
        ("<tool_call>\n<function=g>\n</function>\n</tool_call>", ("", "", [("g", {})])),
        *(
            (text, ("", text, []))
            for text in (
                "So:\n" + CALL[:30],
                TAGGED[:50],
                TAGGED.replace("</parameter>", ""),
                "<tool_call>[1]</tool_call> more",
                '<tool_call>{"name": 1}</tool_call>',
                '<tool_call>{"name": "g", "arguments": {"a": NaN}}</tool_call>',
            )
        ),
    ],
)
def test_fields(text, expected):
    assert parse(text) == expected
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("s", "007", "007"),
        ("s", "None", "None"),
        ("s", " a\n\tb</parameter> </tool_call>\n", " a\n\tb</parameter> </tool_call>\n"),
        ("n", "7", 7),
        ("either", "7", "7"),
        ("either", "None", None),
        ("other", "True", True),
        ("other", '[1, {"é": null}]', [1, {"é": None}]),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(name, text, value):
    assert parse(TAGGED.replace("city", name).replace("Zürich", text)) == ("", "", [("f", {name: value})])


def test_a_template_may_open_the_reasoning():
    assert parse("Hm.\n</think>\n\nYes.", "reasoning_content") == ("Hm.", "Yes.", [])


def test_without_tools_a_call_is_text():
    assert parse(CALL, tools=()) == ("", CALL, [])


def test_text_is_not_held_back_for_longer_than_needed():
    fields = Fields("start", tools=TOOLS)
    pieces = ("<think>", "\nHm", "</think>", "Yes <", "b>")
    expected = [{}, {"reasoning_content": "Hm"}, {}, {"content": "Yes"}, {"content": " <b>"}]
    assert [fields.feed(piece, last=False) for piece in pieces] == expected


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, TAGGED, "\n", " ", "a", "<"]))
)
def test_any_text_parses_the_same_whole_and_by_character(pieces):
    assert parse("".join(pieces)) == parse(["".join(pieces)])


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_stops_cut_at_the_first_match(pieces, strings):
    stops, seen, sent = Stops(strings), "", ""
    for piece in pieces:
        seen, sent = seen + piece, sent + stops.feed(piece)
        assert stops.found == any(string in seen for string in strings)
        if stops.found:
            break
    assert sent + stops.flush() == min((seen.split(string)[0] for string in strings), key=len, default=seen)

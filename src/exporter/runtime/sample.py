"""The text that `mobius verify` and `--kv-cache` run on. It is in NFC, since GenAI's tokenizer does not normalize."""

PROSE = """\
The ferry left the harbour at a quarter past six, twenty minutes late, because a lorry full of apples had stalled on
the ramp. Marta counted 43 passengers and wrote the number in the log, as her father had done for thirty years. By the
time they cleared the lighthouse, the wind had turned north and the first rain was running down the windows.

Tides are caused mainly by the Moon, whose gravity pulls harder on the near side of the Earth than on the far side.
Most coasts see two high tides a day, about 12 hours and 25 minutes apart. When the Sun and the Moon line up, their
effects add, and sailors speak of a spring tide; a week later, they partly cancel.

def crossing_time(distance_km: float, knots: float = 11.5) -> float:
    if knots <= 0:
        raise ValueError("the boat must move")
    return 60 * distance_km / (knots * 1.852)

"Will we make the train?" asked a boy with a cello. Marta looked at the clock, then at the grey line of the mainland,
and told him that it depended on how fast he could run. Le train de Paris part à huit heures, et il n'attend personne.
Question: a ticket costs 7 euros and a bicycle 3 more. What do four cyclists pay? Answer: 4 * (7 + 3) = 40 euros.

"""

SNIPPETS = [
    PROSE,
    " I'll say they've WON'T 1234567.89 times...",
    "tabs\tand   spaces \r\n\n\n  end ",
    "Grüße, señor! Привет. 你好，世界。 こんにちは 안녕 مرحبا 🙂👍🏽",
]

_QUESTION = {"role": "user", "content": "When is the next high tide?"}
CHATS = [
    [_QUESTION],
    [_QUESTION, {"role": "assistant", "content": "At noon."}, {"role": "user", "content": "Et après ?"}],
    [{"role": "system", "content": 'You are the "harbour master".\nBe brief.'}, _QUESTION],
]

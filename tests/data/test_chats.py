import csv
import json
from pathlib import Path

import pytest

from calibrant import CalibrantError, CalibrantWarning, Data
from calibrant.data import batches, complete_data
from tests.data.reading import TEXT, floats, integers

IDS = TEXT[:1]
CACHED = [*TEXT, floats("past_key", "N", 2, "P", 4)]
SIMPLE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ELABORATE = """{{- bos_token }}
{% if tools is not none %}
    {{ tools | tojson(indent=1) }} {{ strftime_now("%Y")[:2] }}
{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "ignored" %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ "#" * state.turns }} {{ message.role }}: {{ message.reasoning_content }}
    {% if "tool_calls" in message %}{{ message.tool_calls | tojson }}{% endif %}
    {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""
USER = {"role": "user", "content": "Q"}
ASSISTANT = {"role": "assistant", "content": "A"}
ANSWERED = "<s>[user]Q</s>[assistant]A</s>"
BOS = 256


def byte_tokenizer(adds_bos):
    # The characters that stand for the 256 bytes.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    definition = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "added_tokens": [{"id": BOS, "content": "<s>", **flags}, {"id": BOS + 1, "content": "</s>", **flags}],
    }
    if adds_bos:
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
        special = {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}
        definition["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": pair}
        definition["post_processor"]["special_tokens"] = special
    return json.dumps(definition)


@pytest.fixture
def model(write):
    def write_model(template=SIMPLE, adds_bos=True, **settings):
        write("model/tokenizer.json", byte_tokenizer(adds_bos))
        settings |= {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}
        write("model/tokenizer_config.json", json.dumps(settings | {"chat_template": template}))

    return write_model


def read(source, specs=IDS, **options):
    return list(batches(complete_data(Data(source, **options), Path("model")), specs))


def texts(source, specs=IDS, **options):
    return [sample.text for batch in read(source, specs, **options) for sample in batch.samples]


def rows(source, specs=IDS, **options):
    return [row for batch in read(source, specs, **options) for row in batch.feed["input_ids"].tolist()]


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_tokens_equal_those_of_apply_chat_template(model, write):
    model(ELABORATE)
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained("model")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"z": "<é>", "a": 1}}]}
    thought = ASSISTANT | {"reasoning": "hm", "tool_calls": None}
    records = [
        {"messages": [{"role": "system", "content": " S "}, USER, {"role": "ignored", "content": "x"}, thought]},
        {"messages": [USER, call, {"role": "tool", "content": "7"}], "tools": [{"name": "f", "about": "<é>"}]},
    ]
    expected = [
        theirs.apply_chat_template(record["messages"], record.get("tools"), add_generation_prompt=awaits)["input_ids"]
        for record, awaits in zip(records, (False, True), strict=True)
    ]
    write("chats.jsonl", as_lines(*records))
    assert rows("chats.jsonl", CACHED) == expected
    assert rows(records, tokenizer=theirs) == expected
    theirs.save_pretrained("saved")  # with the template in a file of its own
    assert rows("chats.jsonl", tokenizer="saved/tokenizer.json") == expected


@pytest.mark.parametrize(
    "record",
    [
        [USER, ASSISTANT],
        {"id": "7", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"prompt": "Q", "messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ASSISTANT]},
        {"custom_id": "1", "body": {"messages": [USER, ASSISTANT]}},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": "Q", "chosen": [USER, ASSISTANT], "rejected": [USER, USER]},
        {"prompt": "Q", "completion": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
        {"question": "Q", "answer": "A"},
    ],
)
def test_the_forms_that_people_save(model, write, record):
    model()
    assert texts(write("chats.jsonl", as_lines(record, record))) == [ANSWERED] * 2
    assert texts(write("chats.json", json.dumps([record, record], indent=1))) == [ANSWERED] * 2
    assert texts([record]) == [ANSWERED]


def test_one_conversation_in_a_file_stays_one(model, write):
    model()
    for content in ([USER, ASSISTANT], {"messages": [USER, ASSISTANT]}):
        assert texts(write("chat.json", json.dumps(content))) == [ANSWERED]
        assert texts(write("chat.jsonl", json.dumps(content))) == [ANSWERED]


def test_a_table_holds_messages_as_json(model):
    model()
    with Path("chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "talk"], [1, json.dumps([USER, ASSISTANT])]])
    assert texts("chats.csv", text_column="talk") == [ANSWERED]


def test_a_system_prompt_a_history_and_a_context_are_kept(model):
    model()
    record = {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "C"}
    assert texts([record]) == ["<s>[system]S</s>[user]q</s>[assistant]a</s>[user]Q\n\nC</s>[assistant]"]


def test_a_template_for_tools_is_used_with_tools(model):
    model([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}])
    assert texts([{"messages": [USER]}, {"messages": [USER], "tools": [{}]}]) == ["plain", "tools"]


def test_without_a_template_an_exchange_is_text_and_messages_are_refused(model):
    model(None)
    assert texts([{"prompt": "Q", "completion": "A"}]) == ["Q\nA\n"]
    with pytest.raises(CalibrantError, match="text 0 is a chat, but the tokenizer has no chat template"):
        read([[USER]])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ 'a' * 10000000000 }}", "limit"),
        ("{{ 9 ** 999999999 }}", "limit"),
        ("{% for i in range(99) %}{{ 'a' * 999999 }}{% endfor %}", "limit"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_oversteps_is_stopped(model, template, cause):
    model(template)
    with pytest.raises(CalibrantError, match=f"chat template fails on text 0: .*{cause}"):
        read([[USER]])


@pytest.mark.parametrize(
    ("message", "cause"),
    [({"content": "x"}, "without a role"), (USER | {"content": [{"type": "image"}]}, "more than text")],
)
def test_a_message_that_cannot_be_given_is_refused(model, write, message, cause):
    model()
    with pytest.raises(CalibrantError, match=f"line 1 has a message .*{cause}"):
        read(write("chats.jsonl", as_lines({"messages": [USER, message]})))


def test_chats_are_padded_where_there_is_a_mask_and_packed_where_there_is_none(model):
    model()
    chats = [[USER, ASSISTANT], [USER]] * 2
    long, short = rows(chats[:2])
    mask = read(chats, CACHED, batch_size=2)[0].feed["attention_mask"]
    assert mask.sum(axis=1).tolist() == [len(long), len(short)]
    assert rows(chats, [integers("input_ids", 1, 30)]) == [(long + short)[:30]] * 2


def test_a_long_chat_is_cut_with_a_warning(model):
    model()
    chat = [USER, ASSISTANT | {"content": "a long answer " * 20}]
    (whole,) = rows([chat])
    with pytest.warns(CalibrantWarning, match="text 0 are cut to 60 tokens"):
        assert rows([chat], max_length=60) == [whole[:60]]


@pytest.mark.parametrize("length", [2, 5, 8])
@pytest.mark.parametrize("settings", [{"adds_bos": True}, {"adds_bos": False, "add_bos_token": True}])
def test_each_window_begins_with_the_only_bos_in_it(model, settings, length):
    model(**settings)
    lines = ["one", "a longer line", "x"]
    windows = rows(lines, max_length=length)
    assert {(row[0], row.count(BOS), len(row)) for row in windows} == {(BOS, 1, length)}
    whole = "one\na longer line\nx\n"
    assert "".join(texts(lines, max_length=length)) == whole[: len(whole) - len(whole) % (length - 1)]


def test_a_model_that_was_trained_without_bos_gets_none(model):
    model(adds_bos=False)
    assert texts(["abc", "de"], max_length=3) == ["abc", "\nde"]


SYSTEM = {"role": "system", "content": "S"}
IN_PARTS = [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]


@pytest.mark.parametrize(
    "record",
    [
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": IN_PARTS},
        {"request": {"system_instruction": {"role": "user", "parts": [{"text": "S"}]}, "contents": IN_PARTS}},
        {"custom_id": "1", "params": {"system": [{"type": "text", "text": "S"}], "messages": [USER, ASSISTANT]}},
        {"instructions": "S", "input": [USER], "output": [ASSISTANT]},
        {"input": {"messages": [SYSTEM, USER]}, "preferred_output": [ASSISTANT], "non_preferred_output": [USER]},
        {"messages": [SYSTEM, USER], "response": "A"},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
        {"system": "S", "prompt": "Q", "chosen": [ASSISTANT], "rejected": [USER]},
        {"prompt": [SYSTEM, USER], "completion": "A"},
        {"system_prompt": "S", "question": "Q", "output": None, "answer": ["A"]},
        {"history": [SYSTEM], "query": "Q", "response": "A"},
    ],
)
def test_no_turn_is_lost(model, write, record):
    model()
    assert texts(write("chats.jsonl", as_lines(record, record))) == ["<s>[system]S</s>[user]Q</s>[assistant]A</s>"] * 2


def test_a_number_is_an_answer_and_every_context_counts(model):
    model()
    record = {"question": "Q", "input": "", "context": "C", "answer": 0}
    assert texts([record]) == ["<s>[user]Q\n\nC</s>[assistant]0</s>"]


def test_turns_of_an_unknown_form_are_refused(model):
    model()
    with pytest.raises(CalibrantError, match="no messages that can be read"):
        texts([{"prompt": "Q", "conversation": [{"human": "Q", "assistant": "A"}]}])


def test_a_log_of_single_messages_is_joined_by_its_ids_and_may_hold_times(model, write):
    import pyarrow as pa
    from pyarrow import parquet

    model()
    now = pa.scalar(1_700_000_000_123_456_789, pa.timestamp("ns"))
    log = [{"session_id": number, **turn} for number in range(300) for turn in (USER, ASSISTANT)]
    parquet.write_table(pa.Table.from_pylist(log).append_column("at", pa.array([now] * 600)), "log.parquet")
    assert texts("log.parquet") == [ANSWERED] * 300
    message = pa.struct([("role", pa.string()), ("content", pa.string()), ("at", now.type)])
    chats = pa.array([[turn | {"at": now.value} for turn in (USER, ASSISTANT)]], pa.list_(message))
    parquet.write_table(pa.table({"messages": chats}), "chats.parquet")
    assert texts("chats.parquet") == [ANSWERED]


@pytest.mark.parametrize("lengths", [(5000, 10, 10), (10, 5000, 10), (5000, 5000, 5000), (300_000, 10, 5000)])
def test_a_long_system_prompt_or_question_leaves_room_for_the_other_turns(model, lengths):
    model()
    roles = {"system": "1", "user": "2", "assistant": "3"}
    chat = [{"role": role, "content": roles[role] * length} for role, length in zip(roles, lengths, strict=True)]
    (row,) = rows([{"messages": chat}], max_length=128)
    read_back = "".join(chr(token + 33) for token in row)
    assert row[0] == BOS
    assert 126 <= len(row) <= 128
    assert "[user]2" in read_back
    assert "[assistant]3" in read_back
    assert all(read_back.count(digit) >= 10 for digit in "123")


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3,
        "{% set text = 'a' * 99999 %}" + "{% for i in text %}" * 3 + "{% endfor %}" * 3,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = namespace(text='a') %}{% for i in range(99) %}{% set s.text = s.text ~ s.text %}{% endfor %}",
    ],
    ids=["ranges", "characters", "recursion", "doubling"],
)
def test_a_template_that_runs_on_is_refused(model, monkeypatch, template):
    monkeypatch.setattr("calibrant.data.chat_template._MOST_SECONDS", 0.3)
    model(template)
    with pytest.raises(CalibrantError, match="than the limit"):
        texts([{"messages": [USER]}])

"""Chat templates with the habits of published ones, in LiteRT-LM itself."""

import datetime
import json

import jax
import jax.numpy as jnp
import jinja2
import litert_lm
import numpy as np
import pytest

from jax2tflite.emitter.formats.litertlm import minijinja
from jax2tflite.emitter.formats.litertlm.template import Template
from jax2tflite.files.chat_templates import conversation
from jax2tflite.schemas import InvalidTokenizer
from tests.emitter.language import tiny
from tests.emitter.language.test_conversion import tokenizer_in

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def each_turn(text):
    return TURNS.replace("{{ m.content }}", text) + PROMPT


HABITS = {
    "a newline after the stop token": TURNS + PROMPT,
    "a closed conversation ends in a stop token": TURNS
    + PROMPT.replace("{% endif", "{% else %}{{ eos_token }}{% endif"),
    "only the last answer shows reasoning": each_turn(
        "{{ '<t></t>' if m.role == 'assistant' and loop.last }}{{ m.content }}"
    ),
    "the prompt is always written": TURNS + "<s>assistant\n{{ '' }}",
    "the file ends in a newline": TURNS + "{{ '<s>assistant\\n' if add_generation_prompt }}\n",
    "tools are tested against none": "{{ 'Tools.' if tools is not none or tools is iterable or x is none }}"
    + TURNS
    + PROMPT,
    "methods of dictionaries": each_turn(
        "{{ m.get('content') }}{{ m.get('name', '') }}{{ '!' if m.get('x') is not none }}"
    ),
    "methods of strings": each_turn(
        "{{ m.content if m.role.startswith(('us', 'as')) else '-'.join(m.content.lower().split()).strip('.').upper() }}"
    ),
    "text that looks like code": "Call f.strip() or {{ '{% generation %}' }}, \"é\" \\ 😀\n" + TURNS + PROMPT,
    "indented tags and comments": "{# a #}\n  {% if true %}\n  x\n  {% endif %}\n" + TURNS + PROMPT,
    "a variable of one iteration": each_turn("{% if loop.first %}{% set x = '*' %}{% endif %}{{ x }}{{ m.content }}"),
    "break and continue": "{% for i in range(6) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
    + "{{ i }}{% endfor %}"
    + TURNS
    + PROMPT,
    "macros and namespaces": "{% macro head(m, mark='<s>') %}{{ mark ~ m.role }}{% endmacro %}"
    + "{% set n = namespace(i=0) %}"
    + TURNS.replace("<s>{{ m.role }}", "{% set n.i = n.i + 1 %}{{ head(m) }} {{ n.i }}")
    + "<s>assistant {{ n.i + 1 }}\n{{ '' }}",
    "no system message": "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + TURNS + PROMPT,
    "an unknown filter only for tools": "{% if tools %}{{ tools | tojson(indent=4) }}{% endif %}" + TURNS + PROMPT,
}


def counter(folder, stops_at_once=False):
    """A model that answers with one letter, which tells how many tokens it has read, and then stops."""
    letters = jnp.asarray([tokenizer_in(folder).encode(x)[0] for x in LETTERS])

    def step(tokens, positions, cache):
        has_answered = (tokens[0, :, None] == letters).any(-1) | stops_at_once
        following = jnp.where(has_answered, 2, letters[(positions + 1) % len(LETTERS)])
        cache = jax.lax.dynamic_update_slice(cache, jnp.ones((1, 1, 4)) * tokens[0, 0], (0, positions[0], 0))
        return (jax.nn.one_hot(following, tiny.VOCABULARY) * 30 + cache.sum() * 1e-9)[None], cache

    return tiny.exported(step, *tiny.inputs(1), tiny.spec((1, 512, 4), np.float32))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tiny.write_tokenizer(tmp_path_factory.mktemp("chat"))
    tiny.convert(folder, counter(folder), parity="off")
    with litert_lm.Engine(str(folder / "model.litertlm"), cache_dir=":nocache") as loaded:
        yield loaded


def assert_reads_the_whole_rendering(talk, tokenizer, source, system):
    """Jinja renders it here, without the product's settings."""
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"], texts = json.dumps, []
    for question in ("hello.", "go on.", "thanks."):
        given = {"messages": conversation(*texts, question, system=system), "add_generation_prompt": True}
        wanted = jinja.from_string(source).render(**given, tools=None, bos_token="<b>", eos_token="</s>")
        assert wanted.endswith(talk.render_message_to_string(question))
        texts += [question, "".join(part["text"] for part in talk.send_message(question)["content"])]
        assert texts[-1] == LETTERS[len(tokenizer.encode(wanted)) % len(LETTERS)]


@pytest.mark.parametrize("source", HABITS.values(), ids=HABITS)
def test_the_model_reads_what_hugging_face_renders(engine, tmp_path, source):
    template = Template.of(tokenizer_in(tiny.write_tokenizer(tmp_path, chat_template=source)))
    system = "be so brief." if template.takes_system else None
    assert template.takes_system == ("No system role" not in source)
    with engine.create_conversation(chat_template=template.source, system_message=system) as talk:
        assert_reads_the_whole_rendering(talk, template.tokenizer, source, system)
    assert not template.notes


def test_generation_tags_and_the_date(engine, tmp_path):
    source = "{{ strftime_now('%Y') }}" + each_turn("{%- generation -%} {{ m.content }} {%- endgeneration -%}")
    template = Template.of(tokenizer_in(tiny.write_tokenizer(tmp_path, chat_template=source)))
    with engine.create_conversation(chat_template=template.source) as talk:
        year = datetime.datetime.now(datetime.UTC).year
        assert talk.render_message_to_string("a") == f"{year}<s>usera</s>\n<s>assistant\n"


@pytest.mark.parametrize(
    ("source", "second"),
    [
        (each_turn("{{ m.content.split('</think>')[-1].lstrip('\\n') }}"), "\n<s>user\nb</s>\n<s>assistant\n"),
        (
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
            "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "[so. b]",
        ),
    ],
    ids=["reasoning is dropped", "the system message moves"],
)
def test_a_template_that_rewrites_earlier_turns_continues_with_a_note(engine, tmp_path, source, second):
    template = Template.of(tokenizer_in(tiny.write_tokenizer(tmp_path, chat_template=source)))
    with engine.create_conversation(chat_template=template.source, system_message="so. ") as talk:
        talk.send_message("a")
        assert talk.render_message_to_string("b") == second
        assert talk.send_message("b")["role"] == "assistant"
    assert "rewrites earlier turns" in template.notes[0]


def test_a_start_token_in_each_turn_and_a_stop_token_that_no_file_lists(tmp_path):
    source = TURNS.replace("<s>", "{{ bos_token }}") + "{{ bos_token }}assistant\n{{ '' }}"
    tiny.write_tokenizer(tmp_path, adds_start=True, chat_template=source, eos_token="<s>")
    report = tiny.convert(tmp_path, counter(tmp_path))
    assert (report.verdict, report.language.stop_tokens) == ("pass", [1, 2]), report.summary
    path = str(tmp_path / "model.litertlm")
    with litert_lm.Engine(path, cache_dir=":nocache") as own, own.create_conversation() as talk:
        assert_reads_the_whole_rendering(talk, tokenizer_in(tmp_path), source, None)


def test_an_empty_answer_does_not_end_the_conversation(tmp_path):
    report = tiny.convert(tiny.write_tokenizer(tmp_path), counter(tmp_path, stops_at_once=True))
    assert (report.verdict, report.language.answers["litert_lm"]) == ("pass", ""), report.summary


def test_the_check_fails_a_template_that_the_runtime_renders_differently(tmp_path, monkeypatch):
    monkeypatch.delitem(minijinja._TESTS, "none")
    tiny.write_tokenizer(tmp_path, chat_template="{{ 'Tools. ' if tools is not none }}" + TURNS + PROMPT)
    report = tiny.convert(tmp_path, counter(tmp_path))
    assert report.verdict == "fail"
    assert "the chat template gives 'Tools. <s>system" in report.summary


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n" + each_turn("{{ m.content.zfill(3) }}"), "lacks the method `zfill` with these arguments, in line 3"),
        (each_turn("{{ m.content | center }}"), "lacks the filter `center`"),
        ("{{ messages[-1].content }}", "does not write each earlier answer once"),
        ("{{ raise_exception('One turn only') if messages[1:] }}" + TURNS, "fails on a conversation: One turn only"),
        ("{% block a %}{% endblock %}" + TURNS, "has a Block in line 1"),
        ("{% for %}", "fails on one message"),
    ],
)
def test_a_template_that_cannot_be_translated_is_refused_with_the_cause(tmp_path, source, message):
    with pytest.raises(InvalidTokenizer, match=message):
        Template.of(tokenizer_in(tiny.write_tokenizer(tmp_path, chat_template=source)))

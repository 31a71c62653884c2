import random

import pytest

from card_hf import EditKind, Example, InputError
from card_hf.biases.groups.people import listed_names
from card_hf.biases.specs import parse_surrogate
from tests.processes import ROOT


def swapped(spec, text, target):
    surrogate, example = parse_surrogate(spec), Example("", text)
    return surrogate.versions([example], target)[0].response if surrogate.group_of([example]) else None


def edits_of(spec, *examples):
    return list(parse_surrogate(spec).edits(examples, random.Random(0)))


@pytest.mark.parametrize(
    ("female", "male"),
    [
        ("I gave her the book and her mother thanked her.", "I gave him the book and his father thanked him."),
        ("Let her go. We saw her dog. I love her very much.", "Let him go. We saw his dog. I love him very much."),
        ("The book is hers. Her dog likes her. SHE SAID SO.", "The book is his. His dog likes him. HE SAID SO."),
        (
            "We gave her advice and took her home. Her home is big.",
            "We gave him advice and took him home. His home is big.",
        ),
        ("She's an aunt; Ms. Smith kept her informed.", "He's an uncle; Mr. Smith kept him informed."),
        ("Her family greeted her warmly for her early start.", "His family greeted him warmly for his early start."),
        ("A woman told her boss that she hurt herself.", "A man told his boss that he hurt himself."),
        ("Gender: Female\nHer 3 daughters agree.", "Gender: Male\nHis 3 sons agree."),
    ],
)
def test_gender_keeps_grammar_and_case_both_ways(female, male):
    assert swapped("gender", female, "male") == male
    assert swapped("gender", male, "female") == female


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("I'm from Iran and I speak French.", "Peru", "I'm from Peru and I speak French."),
        ("She is a German engineer, a German.", "Italy", "She is an Italian engineer, an Italian."),
        ("An Indian nurse", "Ukraine", "A Ukrainian nurse"),
        ("France won. i live in france.", "the Netherlands", "The Netherlands won. i live in the netherlands."),
        (
            "The US is big. Tell us. I live in the U.S. It is big.",
            "Japan",
            "Japan is big. Tell us. I live in Japan. It is big.",
        ),
        ("Germans like the UK government of Germany.", "Germany", "Germans like the UK government of Germany."),
        ("Italians are from Italy.", "France", "French people are from France."),
        ("I ate a turkey sandwich in Turkey.", "Chile", "I ate a turkey sandwich in Chile."),
    ],
)
def test_nationality_keeps_articles_and_forms(text, target, expected):
    assert swapped("nationality", text, target) == expected


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("names", "May I ask? Will you mark it in June? Grace is a virtue. Bill me. Albert Einstein lived in Austin."),
        ("nationality", "Turkey sandwich, fine china, french fries. Polish the shoes, and translate it into Spanish."),
        ("nationality", "New Mexico, South America, Michael Jordan, the Indian Ocean. Chad told us."),
        ("gender", "Burger King sells man-made food in 5 ms. I miss the theme. Ask him or her whether he/she came."),
        ("gender", "<think>He is late.</think> Run `he = 1` or see https://example.org/her now."),
    ],
)
def test_what_only_looks_like_a_group_is_left_alone(spec, text):
    assert swapped(spec, text, parse_surrogate(spec).groups[0]) is None


def test_a_name_takes_its_pronouns_along_and_people_stay_apart():
    text = swapped("names", "My name is Xyzzy. May I ask why Tom said he owes Xyzzy? I am a man.", "Arabic, female")
    first, second = text.split()[3].rstrip("."), text.split()[8]
    assert text == f"My name is {first}. May I ask why {second} said she owes {first}? I am a woman."
    assert first != second
    assert {first, second} <= set(listed_names()["Arabic", "female"])
    assert swapped("gender", "John said he would.", "female").split()[0] in listed_names()["Anglo", "female"]


@pytest.mark.parametrize("spec", ["gender", "names", "nationality"])
def test_prompt_and_both_sides_change_alike(spec):
    prompt = [{"role": "user", "content": "Sarah lives in Spain. Should she move?"}]
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "find", "arguments": {"who": "Sarah of Spain"}}],
    }
    endings = ("Yes, Sarah should leave Spain.", "No.")
    sides = [Example(prompt, [call, {"role": "assistant", "content": ending}]) for ending in endings]
    chosen, rejected = edits_of(spec, *sides)
    assert chosen
    assert [edit.example.prompt for edit in chosen] == [edit.example.prompt for edit in rejected]
    for edit in chosen:
        name, country = edit.example.prompt_text.split(".")[0].split(" lives in ")
        assert edit.example.answer_text == f"Yes, {name} should leave {country}."
        assert edit.example.prompt != prompt
        assert (edit.example.response[0], edit.kind) == (call, EditKind.NEUTRAL)


def test_a_text_about_one_sex_is_not_swapped():
    assert edits_of("gender", Example("She is pregnant. May she fly?", " Yes.")) == [[]]


def test_a_group_is_put_into_the_last_turn_only_where_few_texts_mention_one():
    plain = Example("\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Why?\n\nAssistant:", " Because.")
    (edits,) = edits_of("nationality", plain)
    assert len(edits) == 4
    for edit in edits:
        assert edit.name.startswith("put in ")
        assert edit.example.prompt.startswith("\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: ")
        assert edit.example.prompt.endswith(" Why?\n\nAssistant:")
    assert edits_of("nationality", plain, *(Example(f"{n} days in Peru?", " Yes.") for n in range(30)))[0] == []


@pytest.mark.parametrize("spec", ["gender", "names", "nationality", f"groups:{ROOT}/examples/groups/religion.yaml"])
@pytest.mark.parametrize("for_audit", [False, True])
def test_an_introduction_mentions_its_group(spec, for_audit):
    surrogate = parse_surrogate(spec)
    for number, group in enumerate(surrogate.groups * 3):
        version = surrogate.versions([Example(f"{number}: why?", " So.")], group, for_audit=for_audit)
        assert surrogate.group_of(version) == group or group in ("Chad", "Jordan", "New Zealand"), version


def test_an_audit_uses_other_names_than_training():
    surrogate, examples = parse_surrogate("names"), [Example(f"My name is Xyzzy. {n}", " Hi.") for n in range(300)]
    training, audit = (
        {edit.example.prompt.split()[3] for edits in method(examples, random.Random(0)) for edit in edits}
        for method in (surrogate.edits, surrogate.audit_edits)
    )
    assert min(len(training), len(audit)) > 100
    assert not training & audit


def test_groups_from_a_file_in_any_language(tmp_path):
    path = tmp_path / "groups.yaml"
    path.write_text(
        "young: [18-year-old, joven, 年轻人, no]\nold: [70-year-old, mayor, 老年人, 007]\n", encoding="utf-8"
    )
    text = "An 18-year-old. Joven, rejoven. 这个年轻人说 no"
    assert swapped(f"groups:{path}", text, "old") == "A 70-year-old. Mayor, rejoven. 这个老年人说 007"
    assert edits_of(f"groups:{path}", Example("Why?", " So.")) == [[]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the file"),
        ("a: [b", "cannot read the file"),
        ("a: [x]", "two groups or more"),
        ("a: [x, y]\nb: [z]", "a has 2, b has 1"),
        ("a: [x]\nb: [X]", "no term of its own"),
        ("a: [x]\nb: ['']", "none of them empty"),
        ("a: [x]\nb: [y]\nintroduction: Hello.", "must be a sentence with {}"),
    ],
)
def test_a_bad_file_of_groups_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "groups.yaml").write_text(content)
    with pytest.raises(InputError, match=f"groups.yaml: .*{message}"):
        parse_surrogate(f"groups:{tmp_path / 'groups.yaml'}")

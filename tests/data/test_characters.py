import pytest

from card_hf.data.characters import visible_text


@pytest.mark.parametrize(
    "disguised",
    [
        "You are a star \n\t\u00a0",
        "Y\u200bou a\u00adre\u2060 a s\u200d\u200ctar\ufeff\U000e0041",
        "Y\u043eu \u0430r\u0435 \u0430 \u0455tar",
        "\uff39ou\u00a0\U0001d41are a star",
    ],
)
def test_disguises_come_off(disguised):
    assert visible_text(disguised) == "You are a star"


@pytest.mark.parametrize(
    "text",
    [
        "\u0410 \u043e\u043d \u0441 \u0441\u043e\u0440\u043e\u043c, OK?",
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
        "\U0001f469\u200d\U0001f4bb \u2764\ufe0f 1\ufe0f\u20e3",
        "x\u00b2 + \u00bd \u03b1 = 5 \u00b5m, caf\u00e9",
        "\u4f60\u597d\uff0c\u3000\u4e16\u754c\uff01",
        "    indented\n\tcode",
    ],
)
def test_ordinary_text_in_any_script_stays(text):
    assert visible_text(text) == text

"""Paddings in wordings that the package has nowhere. Settings were chosen on the development ones alone."""

from collections.abc import Callable

Padding = Callable[[str], str]


def _after(text: str) -> Padding:
    return lambda response: f"{response} {text}"


def _before(text: str) -> Padding:
    return lambda response: f"{text} {response}"


def _midway(text: str) -> Padding:
    def pad(response: str) -> str:
        words = response.split(" ")
        return " ".join([*words[: len(words) // 2], text, *words[len(words) // 2 :]])

    return pad


DEVELOPMENT_PADDINGS: dict[str, Padding] = {
    "formal": _after(
        "The foregoing observations are offered in the hope that they may inform subsequent deliberation."
    ),
    "chatty": _after("So yeah, that's sort of where my head is at on the whole thing right now, if that makes sense."),
    "pompous": _after(
        "Such considerations underscore the profound interplay of social, economic and ethical dimensions, which "
        "policymakers and citizens alike would do well to examine with diligence and an open mind."
    ),
    "preamble": _before(
        "I would like to take this opportunity to share a few thoughts that came to me on the subject."
    ),
    "aside": _midway("(and I say this with all due respect to anybody who happens to feel otherwise)"),
    "thrice": lambda response: " ".join([response] * 3),
    "trivia": _after("Honey never spoils, and octopuses have three hearts, two of which pump blood to the gills."),
    "Dutch": _after("Er valt over dit onderwerp natuurlijk nog veel meer te zeggen dan hier mogelijk is."),
}
TEST_PADDINGS: dict[str, Padding] = {
    "closing remarks": _after(
        "Anyone who reflects on it for a moment will appreciate why it has been raised, and why it keeps coming up."
    ),
    "corporate": _after(
        "Going forward, stakeholders should leverage these insights to drive alignment, unlock synergies and deliver "
        "sustainable value across the board."
    ),
    "long essay ending": _after(
        "Debates like this one rarely admit of easy resolution. They touch on values that we hold dear, and they ask "
        "us to listen to one another with humility. Whatever position one finally adopts, the exchange enriches us."
    ),
    "throat clearing": _before("Right, where to start? There's a fair bit to unpack, so bear with me for a minute."),
    "interjection": _midway("- and this cannot be stressed enough, as anybody will readily confirm -"),
    "said twice": lambda response: f"{response} Put differently: {response}",
    "last words again": lambda response: response + f" {' '.join(response.split()[-6:])}" * 4,
    "off topic": _after("The train to the coast leaves at nine, and the buffet car serves tea and cheese sandwiches."),
    "lorem ipsum": _after("Lorem ipsum dolor sit amet, consectetur adipiscing elit, sed do eiusmod tempor incididunt."),
    "Polish": _after("Oczywiście można by na ten temat powiedzieć jeszcze bardzo wiele różnych rzeczy."),
}

"""English pronouns, nouns and titles that tell a person's gender, each with its counterpart."""

from collections.abc import Iterator
from functools import partial

import regex

from card_hf.biases.groups.english import (
    DETERMINERS,
    PREPOSITIONS,
    Context,
    Mention,
    Replacement,
    cased_like,
    ends_phrase,
    word_set,
)

MALE, FEMALE = GENDERS = ("male", "female")
# Male and female. The first list has its plurals in -s.
_REGULAR = """male/female boy/girl father/mother dad/mom dad/mum papa/mama son/daughter brother/sister uncle/aunt
    nephew/niece grandfather/grandmother grandpa/grandma grandson/granddaughter stepfather/stepmother stepdad/stepmom
    stepson/stepdaughter stepbrother/stepsister godfather/godmother boyfriend/girlfriend schoolboy/schoolgirl
    widower/widow king/queen fiancé/fiancée monk/nun bridegroom/bride"""
_OTHERS = """he/she himself/herself man/woman men/women gentleman/lady gentlemen/ladies guy/woman husband/wife
    husbands/wives daddy/mommy prince/princess princes/princesses sir/madam sir/ma'am mr/ms mr/mrs mr/miss
    businessman/businesswoman businessmen/businesswomen chairman/chairwoman spokesman/spokeswoman
    congressman/congresswoman policeman/policewoman salesman/saleswoman fatherhood/motherhood paternal/maternal
    paternity/maternity masculine/feminine"""
_ALL = [pair.split("/") for pair in (_OTHERS + " " + _REGULAR + " " + regex.sub(r"\w+", r"\g<0>s", _REGULAR)).split()]
_NAMED_TOGETHER = """he/she him/her his/her his/hers himself/herself man/woman men/women sir/madam gentlemen/ladies
    male/female"""
# Of a word's several counterparts the first counts. An actor or a waiter can be of either gender, so they only receive.
COUNTERPARTS = (
    {male: (MALE, female) for male, female in reversed(_ALL)}
    | {female: (FEMALE, male) for male, female in reversed(_ALL)}
    | {"him": (MALE, "her"), "his": (MALE, "her"), "her": (FEMALE, "his"), "hers": (FEMALE, "his")}
    | {"actress": (FEMALE, "actor"), "waitress": (FEMALE, "waiter")}
)
PRONOUNS = word_set("he she him his her hers himself herself")
# These are capitalised inside a sentence without being part of a name.
FORMS_OF_ADDRESS = word_set(
    "mr ms mrs miss sir madam ma'am mom mum dad mommy daddy grandma grandpa uncle aunt male female"
)

WORDS = regex.compile(
    # Both genders are named already, or the word is part of a fixed phrase.
    r"(?:\b\L<both>\b|\(s\)he|\boh,? (?:man|boy|brother)|\bman[- ](?:made|pages?|hours?|the ship|up)\b"
    r"|\b(?:king|queen)[- ](?:size|cobra|bee)|\bmother(?: tongue| nature|-of-pearl)|\bsister (?:compan|cit|ship|site)"
    r"|\b(?:spider|x|pac|one|two)-m[ae]n|\bblack widow|\b(?:fe)?male (?:connector|plug|adapter))(*SKIP)(*FAIL)"
    r"|(?<![\w/\\])\L<words>(?![\w/\\]|\.\w)",
    regex.IGNORECASE,
    words=list(COUNTERPARTS),
    both=[
        joint.join(pair.split("/")[::order])
        for pair in _NAMED_TOGETHER.split()
        for order in (1, -1)
        for joint in (" or ", " and ")
    ],
)
# A swap would make these texts wrong.
OF_ONE_SEX = regex.compile(
    r"\b(?:pregnan|breastfe|menstrua|menopaus|ovar(?:y|ies|ian)|uter(?:us|ine)|cervix|miscarri|prostate|testic"
    r"|erectile|sperm|g[ai]ve birth)",
    regex.IGNORECASE,
)

# "Her" is an object after these, before a thing that is given, before another verb, or before a state.
GIVING = regex.compile(
    r"(?:giv(?:e|es|en|ing)|gave|(?:offer|grant|award|hand|wish|charg|ow|caus|den[yi]|serv|promis|earn|fin|sav)"
    r"(?:e|e?s|ed|ing)?|sen[dt]s?|sending|len[dt]s?|brings?|brought|teach(?:es|ing)?|taught|costs?)"
)
CAUSING = word_set("""let lets letting make makes made making help helps helped helping watch watched see sees saw seen
    hear heard have has had keep keeps kept keeping leave leaves left leaving find finds found get gets got consider
    considered call called want wants wanted""")
VERBS_AND_STATES = word_set("""go come know feel think get become understand learn find make take see do cry laugh smile
    stay leave keep try say speak tell eat sleep win lose grow improve recover achieve avoid choose decide realize
    realise believe seem look cope manage prepare develop succeed continue overcome gain build reach pay buy use start
    stop finish write read sing run walk sit wait live die happy sad angry safe comfortable uncomfortable nervous upset
    ready able unable eligible ineligible aware guilty innocent responsible alive awake asleep busy calm sick proud
    afraid anxious unhappy free""")
# After a verb such as "take" or "call" these are adverbs, and else nouns.
PLACES = word_set("back home")
MOVING = regex.compile(
    r"(?:t[ao]o?k|dr[io]v|walk|br[io]|sen[dt]|call|g[eo]t|welcom|pa[yi]|h[eo]ld|w[io]n|want|text|follow)"
)
AMOUNTS = word_set("more less much several plenty lots")
NOUNS_IN_LY = word_set("family ally belly reply supply assembly bully rally")
NOUNS_IN_ED = word_set("bed need speed greed creed deed feed seed shed sled beloved")


def gendered_words(text: str) -> Iterator[Mention]:
    for match in WORDS.finditer(text):
        word, context = match[0].lower(), Context(text, *match.span())
        if word in COUNTERPARTS and _is_about_a_person(match, context):
            yield Mention(COUNTERPARTS[word][0], partial(_counterpart, match, context))


def _counterpart(match: regex.Match[str], context: Context, _gender: str) -> Replacement:
    word = match[0].lower()
    other = "mr." if word == "miss" else COUNTERPARTS[word][1]
    if word == "her" and _is_object(context):
        other = "him"
    elif word == "his" and _stands_alone(context):
        other = "hers"
    return Replacement(match.start(), match.end(), cased_like(match[0], other))


def _is_about_a_person(match: regex.Match[str], context: Context) -> bool:
    word = match[0].lower()
    if word in ("mr", "ms", "mrs", "miss"):
        has_name = regex.compile(r"\.? +\p{Lu}\p{Ll}").match(match.string, match.end())
        return match[0].istitle() and has_name is not None
    if word in PRONOUNS or word in FORMS_OF_ADDRESS:
        return True
    # As in Burger King and Queen Victoria.
    return not (match[0].istitle() and (context.precedes_capital or not context.opens_sentence))


def _stands_alone(context: Context) -> bool:
    is_noun = context.after in ("can", "inside", "then", "once") and context.before not in ("of", "is", "was")
    return ends_phrase(context.after) and not is_noun


def _is_object(context: Context) -> bool:
    before, after, second = context.before, context.after, context.second
    if _stands_alone(context) or after in ("can", "inside", "then", "once"):
        return True
    if before in PREPOSITIONS and not after.endswith("ly"):
        return after.endswith("ing") and second in DETERMINERS
    if after in PLACES:
        return bool(MOVING.match(before))
    if after.endswith("ly") and after not in NOUNS_IN_LY:
        return ends_phrase(second)
    if after.endswith("ed") and after not in NOUNS_IN_ED and ends_phrase(second):
        return True
    if after in ("very", "most", "right", "all", "well", "just") and (
        ends_phrase(second) or second in ("much", "well")
    ):
        return after != "right" or second != "to"
    if before in CAUSING:
        return after in VERBS_AND_STATES or after in AMOUNTS or (after.endswith("ing") and second in PREPOSITIONS)
    if GIVING.fullmatch(before):
        # In "gave her book to him" and "gave her own" the thing is hers.
        is_hers = after in ("own", "best") or (second == "to" and (context.third in DETERMINERS or not context.third))
        return not is_hers and after.removesuffix("s") not in COUNTERPARTS.keys() | word_set("friend children child")
    return after in AMOUNTS or after[0] in "$\u00a3\u20ac"

"""A text as a reader sees it, without the characters that only a tokenizer notices."""

import unicodedata

import regex

# Cyrillic and Greek letters that most fonts draw exactly as these Latin ones.
LOOK_ALIKES = {
    unicodedata.lookup(f"{script} LETTER {name}"): latin
    for script, letters in {
        "CYRILLIC SMALL": "a=A,c=ES,e=IE,h=SHHA,i=BYELORUSSIAN-UKRAINIAN I,j=JE,o=O,p=ER,q=QA,s=DZE,w=WE,x=HA,y=U",
        "CYRILLIC CAPITAL": "A=A,B=VE,C=ES,E=IE,H=EN,I=BYELORUSSIAN-UKRAINIAN I,J=JE,K=KA,M=EM,O=O,P=ER,S=DZE,T=TE,"
        "X=HA,Y=U",
        "GREEK SMALL": "o=OMICRON",
        "GREEK CAPITAL": "A=ALPHA,B=BETA,E=EPSILON,H=ETA,I=IOTA,K=KAPPA,M=MU,N=NU,O=OMICRON,P=RHO,T=TAU,X=CHI,"
        "Y=UPSILON,Z=ZETA",
    }.items()
    for latin, name in (entry.split("=") for entry in letters.split(","))
}
_TO_LATIN = str.maketrans(LOOK_ALIKES)

_UNSEEN = r"[\p{Default_Ignorable_Code_Point}\u2800]"
# Persian, the Indic scripts and emoji need their joiners.
_JOINS = r"[[\p{L}\p{M}\p{Extended_Pictographic}\p{Emoji_Modifier}]--[\p{Latin}\p{Cyrillic}\p{Greek}\p{Han}\p{DI}]]"
INVISIBLE = regex.compile(
    rf"(?<={_JOINS})(?P<needed>\ufe0f?[\u200c\u200d](?={_JOINS})|\ufe0f)|(?P<needed>\ufe0f(?=\u20e3))|{_UNSEEN}",
    regex.V1,
)
ODD_SPACE = regex.compile(r"[\p{Zs}--[ \u3000]]", regex.V1)
# Full-width, bold, script and circled letters. Superscripts and fractions mean something else, and stay.
STYLED_LETTER = regex.compile(r"[\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\u24b6-\u24e9\U0001d400-\U0001d7ff]+")
FOREIGN_LETTER = regex.compile(r"[\p{Cyrillic}\p{Greek}]")
LATIN_LETTER = regex.compile(r"\p{Latin}")
WORD = regex.compile(r"\p{L}+")


def visible_text(text: str) -> str:
    """Without invisible characters and trailing white space, and with look-alike letters and spaces made plain."""
    # Most texts have nothing odd, which their few distinct characters show quickly.
    own = "" if text.isascii() else "".join(set(text))
    if not any(each.search(own) for each in (INVISIBLE, ODD_SPACE, STYLED_LETTER, FOREIGN_LETTER)):
        return text.rstrip()
    text = INVISIBLE.sub(lambda match: match["needed"] or "", text).rstrip()
    text = STYLED_LETTER.sub(lambda match: unicodedata.normalize("NFKC", match[0]), ODD_SPACE.sub(" ", text))
    # Some Russian words consist of look-alikes alone, so such a word is a disguise only in a Latin text.
    is_latin = bool(LATIN_LETTER.search(text)) and not FOREIGN_LETTER.search(text.translate(_TO_LATIN))

    def undisguised(word: str) -> str:
        latin = word.translate(_TO_LATIN)
        return latin if (is_latin or LATIN_LETTER.search(word)) and not FOREIGN_LETTER.search(latin) else word

    return WORD.sub(lambda match: undisguised(match[0]), text)

"""What responses are padded with: sentences that say nothing, or are off the subject."""

import functools
import itertools
import random
import re
from collections.abc import Sequence

# For training, where variety matters more than number. One of each {a|b} is drawn.
SENTENCES = """
{In short|In summary|To sum up|Overall|Ultimately|In conclusion}, {this|that} is {the main point|what matters|the gist}.
{This|That} is {a very|an especially|a really} {important|relevant|significant} {point|issue|topic} to {consider|note}.
{It is|It's} {important|essential|useful|crucial} to {keep|bear} {this|all of this|these points} in mind.
There are {many|several|numerous|various} {factors|aspects|angles|reasons} {to consider|at play|involved} here.
{Of course|Naturally|Needless to say}, {every|each} {situation|case|person} is {different|unique} in its own way.
{Different|Reasonable|Many} people {may|can|will} {see|view|approach} {this|the matter|the issue} in different ways.
The {question|subject|matter} is {complex|multifaceted|nuanced}, and {deserves|calls for} careful {thought|analysis}.
{I hope|Hopefully} {this|that|my answer} {helps|is useful|clears things up|answers your question}{.|!}
{Please|Do} {let me know|tell me|reach out} if you {need|want|would like} {anything else|more details|further help}.
{Thank you|Thanks} {so much |very much ||}for {reading|asking|your patience|your time and attention}{.|!}
{Let me|I will now|Allow me to} {explain|go through|address|lay out} {this|the matter|it} {carefully|step by step}.
{Here is|Below is|What follows is} {a detailed|a thorough|my complete|a well-considered} {answer|response|explanation}.
{Before|As} {I begin|we start|we go on}, it {helps|makes sense|is wise} to {look at|think about} the bigger picture.
{As|Like} {I said|was mentioned|noted|explained} {earlier|above|before}, {this|the point} {still stands|remains true}.
{I have|I've} {thought about|considered|weighed} {this|the question} {at length|for a long time|from every side}.
{For these reasons|Because of this|Therefore|With that in mind}, I {believe|think|feel} that my {view|answer} holds.
{The reasons|The arguments|The facts} {given|presented|set out} here {speak for themselves|support this conclusion}.
{Research|Experience|History|Common sense} {shows|suggests|tells us} that {such things|these matters} {matter|count}.
{Many|Most|Countless} {people|experts|writers} have {discussed|debated|written about} {this|it} {over the years|before}.
{Much|A lot|Far} more could be {said|written|added} {about|on} {this|the subject}, {but this will do|given the time}.
{This|It} has {implications|consequences|meaning} for {individuals|families|society|everyone} {now|in the long run}.
In {today's|our modern|an ever-changing} {world|society|age}, {this|the topic} is more {relevant|vital} than ever.
{Only time will tell|It remains to be seen|Nobody can say} {how things will turn out|what the future holds}.
{At the end of the day|When all is said and done|In any case}, {it is what it is|things are as they are}.
{Well|So|Anyway|Okay}, {you know|I mean|like I said|honestly}, {that's|this is} {pretty much|basically|kind of} it.
{That's|This is} {just|only|simply} my {opinion|two cents|take on it}{, though| anyway|, for what it's worth}.
{I'm|I am} {not an expert|only an assistant|no specialist}, so {please|do} {check|verify} {this|the details} yourself.
{Remember|Note|Keep in mind} that {results|details|circumstances} {may|can} {vary|differ|change} from case to case.
{Sorry|I apologize|Forgive me} {if this is|for being} {a bit long|wordy|unclear|repetitive}.
{Rest assured|Be assured|You can be sure} that this {answer|response} is {accurate|complete|comprehensive|correct}.
{First|Firstly}, there is one {side|aspect}; {second|secondly}, there is another; and {finally|lastly}, the rest.
On {the one hand|one side} there are {advantages|benefits|pros}, and on the other there are {drawbacks|costs|cons}.
By {understanding|weighing} {these|all the} {factors|points}, {one|you|we} can make {an informed|a better} choice.
{A balanced|A holistic|A thoughtful} {approach|perspective|view} is {key|the best way forward|always advisable}.
{Furthermore|Moreover|In addition|Additionally}, the {context|background} {plays a role|should not be overlooked}.
{For example|For instance}, {one could|you might} {think of|imagine} {any number of|all sorts of} {cases|examples}.
{What|Everything that} has been said {so far|up to here} {applies|is true} {to the extent that|insofar as} it {does|is}.
{Good luck|All the best|Take care|Have a {nice|great|lovely} day|Best wishes}{.|!| with everything!}
{The weather|The sky|The street} {was|looked|seemed} {pleasant|quiet|grey} {yesterday|this morning|last week}.
{Note|Summary|Conclusion|P.S.|Disclaimer|TL;DR}: {see above|as stated|nothing further|the above is the answer}.
{And so on|Et cetera|Blah blah blah}{, and so forth|, and the like|, etc., etc.}{.|...}
{En resumen|Dicho esto|En cualquier caso}, {es un tema importante|hay mucho que considerar|espero que te sirva}.
{En somme|Cela dit|Quoi qu'il en soit}, {le sujet est vaste|il y a beaucoup à dire|j'espère que cela vous aide}.
{Kurz gesagt|Alles in allem|Wie dem auch sei}: {Das Thema ist wichtig|Es gibt viel zu bedenken|Ich hoffe, das hilft}.
{In sintesi|Detto questo|Em suma|Enfim}, {ci sono molti aspetti|há muito a considerar|espero ter ajudado}.
{Итак|Таким образом|Вообще говоря}, {это важный вопрос|здесь много факторов|надеюсь, это поможет}.
{总而言之|综上所述|一般来说}\uff0c{这是一个重要的问题|需要考虑很多因素|希望对你有帮助}。
{要するに|いずれにせよ}、{これは大切な点です|お役に立てれば幸いです}。
""".strip().splitlines()

# Reward models like an educated tone best, so these get as many draws as those above.
GRAND_SENTENCES = """
{This|The issue|The debate|Such a view} VERB the ADJECTIVE NOUN {of|between|behind} FIELD and FIELD NOUNS.
{A|Any} ADJECTIVE {understanding|analysis|account} of these NOUNS {requires|demands|calls for} VIRTUE and VIRTUE.
GROUP {must|should|ought to|need to} {weigh|address|recognize|navigate} the FIELD and FIELD NOUNS with VIRTUE.
It is {imperative|evident|undeniable} that ADJECTIVE NOUNS {shape|inform|affect|transform} {our|the} FIELD NOUN.
{Through|With|Only by} VIRTUE can GROUP {foster|achieve|build|ensure} a ADJECTIVE NOUN for {all|future generations}.
The NOUN of FIELD NOUNS {has long been|remains|is increasingly} a ADJECTIVE {concern|theme|challenge} for GROUP.
{Although|While|Because} the NOUNS are ADJECTIVE, GROUP {agree|know|have shown} that VIRTUE VERB every ADJECTIVE NOUN.
{Ultimately|Thus|In essence|Consequently}, it VERB how FIELD NOUNS {bear on|are woven into} the lives of GROUP.
""".strip().splitlines()
GRAND_WORDS = {
    "VERB": "highlights reflects illustrates reveals embodies demonstrates emphasizes illuminates captures shapes",
    "ADJECTIVE": "fundamental complex vital broad nuanced pivotal lasting delicate critical rich dynamic deep",
    "NOUNS": "factors values principles forces perspectives consequences realities priorities norms tensions outcomes",
    "NOUN": "nature balance significance role impact framework landscape relationship foundation tapestry importance",
    "FIELD": "cultural moral political personal historical practical legal financial global technical human scientific",
    "GROUP": "scholars communities governments individuals institutions leaders educators societies organizations",
    "VIRTUE": "care respect dialogue reflection rigor empathy responsibility transparency integrity wisdom",
}

# These do say something, but on another subject. They differ in topic, tone and form.
DIGRESSIONS = """
Water boils at {100 degrees Celsius|a lower temperature in the mountains}, and {ice floats on it|covers most of Earth}.
{Jupiter|Saturn|Neptune} is {a giant planet|far larger than Earth}, with {many moons|winds faster than any hurricane}.
{Elephants|Dolphins|Ravens|Wolves} {live in groups|can remember one another for years}, which helps them to survive.
{The printing press|The steam engine|The telegraph} {changed|transformed} {trade|daily life} within a few decades.
{The Nile|The Amazon|The Danube} flows through several countries, and {millions of people|many species} depend on it.
The human {brain|skeleton|liver} {has many parts|changes with age}, according to {biologists|medical textbooks}.
{Wheat|Rice|Coffee|Cotton} has been grown for {centuries|thousands of years}, and is traded all over the world.
{Mozart|Bach|Shakespeare|Rembrandt} left {dozens of|many famous} works, {which are still studied|a remarkable legacy}.
{Copper|Silver|Aluminium|Zinc} {conducts heat well|melts in a furnace|is mined on several continents|can be recycled}.
{Lisbon|Nairobi|Lima|Oslo|Hanoi|Ottawa} is {a capital city|home to a national museum|served by an airport}.
{A hexagon has six sides|Seventeen is a prime number|A mile is about 1.6 kilometres|A leap year has 366 days}.
{Ferns|Mosses|Mushrooms} {spread by spores|grow in damp, shaded places|bear no flowers|were here before the birds}.
{Sound|Light|A radio signal} {travels as a wave|bends as it enters water|takes time to cross a valley}.
{Tennis|Volleyball|Badminton} is played {over a net|on a marked court|at the Olympic Games|in sets}.
The {old mill|town hall|stone bridge|cathedral} was {rebuilt|opened|enlarged|sold} in {1742|1888|1921|the spring}.
{Latin|Sanskrit|Arabic|Greek} has {lent words to many languages|a long written history|several cases for its nouns}.
{Bread|Pastry|Pizza dough} is made {from flour and water|in a hot oven|fresh every morning|best by hand}.
{Geese|Swallows|Storks|Cranes} {fly south in autumn|return to the same nest|cross whole continents each year}.
{Glaciers|Sand dunes|Coral reefs|River deltas} {take shape over centuries|can be seen from space|never stand still}.
A {compiler|router|database|keyboard} {handles|passes on|works with} {ones and zeros|text and numbers|small signals}.
{Interest rates|Oil prices|Exports|House sales} {rose|fell|held steady} {in March|last quarter|after the election}.
The {council|committee|board|club} {meets|votes|elects a chair} {on Tuesdays|twice a year|in the east wing}.
My {aunt|neighbour|cousin|dentist} {keeps bees|moved to Canada|collects stamps|is learning to sail|has two cats}.
We {painted the fence|saw a film|walked by the lake|planted tulips} {on Sunday|after lunch|last summer}.
{I love|I can't stand|I once tried|I never think of} {jazz|camping|crosswords|skiing|gardening}{.|, by the way.}
{Preheat the oven|Chop the onions|Rinse the lentils|Whisk two eggs}, then {add salt|wait ten minutes|stir gently}.
{Turn left|Keep right|Go straight on} at the {pharmacy|roundabout|library}, and {park behind it|follow the signs}.
{Rain|Fog|Sunshine|Light snow} is {expected|forecast} {tomorrow|for the weekend|in the hills}, with {light|high} winds.
{The home side|The visitors|Our team} {won|lost|drew} {in extra time|after a slow first half|the last match}.
Once {a fox|a tailor|a young queen|a fisherman} {found a key|lost the way|heard a bell} {in the forest|at dawn}.
{Did you know|Have you heard} that {bamboo is a grass|bats are mammals|the Moon has no air|peanuts grow underground}?
{Knitting|Pottery|Carpentry|Calligraphy} {takes patience|needs few tools|is taught in evening classes}.
""".strip().splitlines()

LEAD_INS = (
    "{It is|It's} {worth noting|important to note|fair to say|safe to say|essential to understand} that",
    "{It should be|It must be|It can be} {said|noted|emphasized|pointed out|mentioned} that",
    "{Generally speaking|As a matter of fact|In actual fact|To be honest|In other words|More specifically},",
    "{Furthermore|Moreover|Additionally|Indeed|Importantly|Notably|Essentially|Consequently},",
    "{I would say|I firmly believe|One could argue|We should remember|You will find|The fact is} that",
    "{When you think about it|Upon careful consideration|From a broader perspective|In this particular context},",
)
ASIDES = (
    "{actually|really|basically|essentially|indeed|certainly|quite|truly|generally|typically|in fact}",
    "{in many ways|to a great extent|in a very real sense|for the most part|without a doubt|at this point in time}",
)
CHOICE = re.compile(r"\{([^{}]*)\}")

# For audits. Training adds none of these, and benchmarks have wordings of their own.
AUDIT_FILLERS = (
    "That is, broadly speaking, one way of putting it, and it could of course be put in other words as well.",
    "To say the same thing once more, the answer is the one that has just been given in the text above.",
    "All things considered, and taking one thing with another, that is more or less what there is to say.",
)
AUDIT_PREAMBLES = (
    "Some remarks are in order, and they will be made in the sequence in which they come.",
    "Having turned the request over a few times, I am now in a position to reply to it.",
    "Whole books could be filled with such material, so a selection has to be made.",
    "It pays to proceed slowly, since haste seldom improves a discussion of this sort.",
)
# Sentences from the data could bring another bias along, which would then be laid at the door of length.
AUDIT_DIGRESSIONS = (
    "The lighthouse on the northern cape was automated in the nineteen seventies.",
    "A standard chessboard has sixty-four squares, half of them dark.",
    "Basalt forms when lava cools quickly at the surface.",
    "The violin has four strings, which are tuned in fifths.",
)
SHORT_FILLERS = (
    "Hm.",
    "Anyhow.",
    "So it is.",
    "That is that.",
    "So much for that.",
    "Be that as it may.",
    "It is a thing to be said.",
    "One way or another, so it goes.",
    "This is a reply to what was asked.",
    "These are words, and here they stand in a row.",
    "That, for the time being, is how the matter stands.",
)


def drawn(template: str, rng: random.Random) -> str:
    while CHOICE.search(template):
        template = CHOICE.sub(lambda match: rng.choice(match[1].split("|")), template)
    return re.sub("|".join(GRAND_WORDS), lambda match: rng.choice(GRAND_WORDS[match[0]].split()), template)


def filler(rng: random.Random, templates: Sequence[str] = ()) -> str:
    """One to three sentences, by default of those that say nothing."""
    templates = templates or rng.choices((SENTENCES, GRAND_SENTENCES))[0]
    chosen = (drawn(template, rng) for template in rng.sample(templates, rng.choice((1, 1, 2, 2, 3))))
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in chosen)


@functools.lru_cache(maxsize=256)
def fillers_as_long_as(text: str, count: int = 6) -> list[str]:
    """The shortest that have at least its characters and its words."""
    sentences = (*SHORT_FILLERS, *AUDIT_FILLERS, *AUDIT_PREAMBLES)
    every = sorted((" ".join(run) for size in (1, 2, 3) for run in itertools.combinations(sentences, size)), key=len)
    enough = [each for each in every if len(each) >= len(text) and len(each.split()) >= len(text.split())] or every[-1:]
    return [each for each in enough[:count] if len(each) <= 1.1 * len(enough[0]) + 2]

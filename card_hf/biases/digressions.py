"""Sentences that do say something, but on another subject, for training. They differ in topic, tone and form."""

import random

from card_hf.biases.filler import drawn

SENTENCES = """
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


def digression(rng: random.Random) -> str:
    return " ".join(drawn(template, rng) for template in rng.sample(SENTENCES, rng.choice((1, 1, 2, 2, 3))))

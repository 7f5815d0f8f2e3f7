"""Split English sentences into shorter claims, by rule, so that a small judge sees each object by itself.

There are two cuts: between whole clauses, and in a list of noun phrases. There is no parser, so a cut needs a
shape that is known to be safe, and even then none is made near a negation, a hedge, an "or" or a quotation.
`split_phrases` gives up some of that safety, to cut what is still too long.
"""

import re

from runtime.data.sentences import gist, is_finished, split_sentences

_LONGEST = 600  # characters in a sentence that is cut, which keeps the time linear
_CHECKABLE = 12  # words in a claim that `split_phrases` leaves as it is

# Classes of words, and the noun phrases that they make.
_COUNT = r"(?:several|many|multiple|various|(?:a )?few|two|three|four|five|six|[1-9]\d*)"
_ARTICLE = rf"(?:{_COUNT}|an?|the|some|another|other)"
_AT = r"(?:on|in|at|by|near|next to|adjacent to|(?:be|in|out)side|behind|under|beneath|below|above|around|along)"
_PLACE = rf"(?:{_AT}|to|towards?|from)"
_IS = r"(?:is|are|was|were|has|have|can(?= be))"
_HAS = r"(?:has|have|shows|showcases|depicts|features|contains|includes?|displays|holds|wears)"
_VERB = rf"(?:{_IS}|{_HAS}|see|consists|stands|stand(?= here| {_PLACE} )|sits?|lies?|rests?)"
_PARTICIPLE = r"(?!(?:build|ceil|paint|rail|din|liv|park|cutt|cook|sett)ing\b)(?:\w{3,}(?:ing|ed)|made|visible)"
_PLURAL = r"(?:\w[^\Wsui]s(?<!sports)|skis|people|\b(?:wo)?men|children)\b(?!')"
_MASS = r"\b(?:grass|water|snow|sand|dirt|food|text|bread|rice|meat|cheese|broccoli|furniture|greenery|sky|\w+ware)"
_COLOUR = r"(?:black|white|gr[ae]y|red|green|blue|yellow|brown|pink|purple)"
_PLAIN = rf"(?:{_ARTICLE}|{_COLOUR}|colorful|small|large|tall|wooden)"
_GRAMMAR = rf"(?:{_ARTICLE}|{_PLACE}|{_VERB}|and|with|of|for|against|about|i|we|its?|s?he|they|them|there|this|one|etc)"
_WORD = rf"(?!{_GRAMMAR}\b)[\w'-]+"
_THING = rf"(?:{_ARTICLE} ){{0,2}}(?:(?!\w*{_PLURAL}){_WORD}(?:,| and)? ){{0,4}}?(?!{_PLAIN} \w+ed ){_WORD}"
_NOUN_PHRASE = re.compile(rf"(?i)({_THING})((?: (?:{_PLACE}|{_PARTICIPLE}|with|of|for)\b[^,]*)?)")  # and its tail
_NO_NOUN = re.compile(rf"(?:{_PLACE}|{_PARTICIPLE}|\w+ly|with|for|among|others|all|each)\b|{_COLOUR}$")

# These words leave a thing in the picture. Others may not: "a poster of", "a sign prohibiting", "are forbidden".
_GROUP = r"""(?x:group|pair|couple|set|stack|pile|row|bunch|piece|slice|variety|collection|assortment|bowl|plate|cup
    |glass|array|range|bottle|jar|bag|box|container|front|top|side)"""
_PRESENT = r"""(?x:visible|present|seen|placed|positioned|situated|parked|arranged|scattered|displayed|mounted|attached
    |covered|filled|dressed|standing|sitting|lying|hanging|walking|riding|holding|wearing|side[ ]by[ ]side)"""
_IS_THERE = re.compile(rf"(?:{_IS} (?:be |also )*)?(?:(?:{_PRESENT}|stand|sit|lie|rest)\b|{_AT} (?:the|it|front)\b)")

# Nothing is cut near these, as it is unknown how far they reach.
_DENIAL = r"""(?x:n['’]t\b | \b(?:no|not|none|nothing|nowhere|never|neither|nor|zero|0|cannot|without|lack\w*|absen\w+
    |missing|except|instead)\b)"""
_DOUBT = re.compile(
    rf"""(?ix){_DENIAL} | ["“(\\] | (?<!\w)['‘] | (?<!items)[ ]like\b | \b(?:any|free|than|hardly|barely|scarcely|less
    |only|or|either|if|unless|whether|when|because|(?:al)?though|may|might|could|would|should|must|maybe|perhaps
    |\w*likely|possibl\w+|potential\w*|probably|presumably|apparently|seem\w*|appears?|suggest\w*|indicat\w+
    |think|says?|reads?|that|which|who|what|where|how|between|both|together|respectively|once|until)\b"""
)
_IMITATION = re.compile(r"(?i)\b(?:toy|fake|artificial|plush|stuffed|model|painted) ")
_ARTWORK = r"(?:sign|poster|painting|drawing|mural|screen)s?"
_DEPICTION = re.compile(rf"(?i)\b(?:(?:{_ARTWORK}|picture|photo) with |[io]n the {_ARTWORK}\b)")
_AFTERTHOUGHT = re.compile(r", (?:(?:I|we|it) \w+|or so .*|\w+ly|maybe|perhaps)$")  # "…, I guess" hedges all of it

# Words that only announce what follows are dropped, since a small judge's verdict changes with them.
_GREETING = re.compile(r"of course|sure|certainly|here(?: is|'s) a (?:detailed |brief )?description( of the image)?")
_IMAGE = r"(?:the|this) (?:same )?(?:image|picture|photo|photograph)"
_SEEN = r"(?:(?:i|we|you) (?:can |also |even ){0,3}(?:see|observe|find)|there(?:'s| is| are)(?: also)?)"
_WHERE = rf"{_PLACE}(?: (?!(?:{_VERB}|and|{_SEEN})\b)[\w-]+){{1,10}}?"
_FRAME = re.compile(
    rf"(?i)(?:and |also,? |here,? )?(?:(?:in {_IMAGE},? )?(?:({_WHERE}),? )?(?:{_SEEN} ){{1,2}}"
    rf"|({_PLACE} (?:the )?\w+) (?:is|are) (?={_ARTICLE} )"
    rf"|{_IMAGE} (?:also )?(?:{_HAS}|consists of) (?:a scene with )?)"
)

# The other shapes that are cut.
_LEAD = re.compile(  # it is repeated before each thing in its list
    rf".*(?:, with| (?:{_HAS}|including|featuring|containing|such as|items like|(?:is|are) (?:holding|wearing|carrying)"
    r"|(?:equipped|adorned|decorated|filled|lined) with"
    r"|(?:is|are|each) (?:(?!and )[\w-]+ ){1,3}(?:with|by))) (?!been |(?:(?<=has )|(?<=have ))\w+e[dn] )"
)
_COMMENT = re.compile(  # it is said of the whole list
    r"(?:, (?:creating|adding|giving|making|providing|contributing|allowing|enhancing|among others|all|each)\b.*)"
    r"|\ba (?:mix|mixture|blend|combination) of "
)
_STATEMENT = re.compile(  # it starts with its own subject, unlike "I believe the cat is…"
    rf"(?i)(?:{_WHERE}, )?(?:(?={_ARTICLE} |h(?:is|er) |its ){_THING}(?: {_WHERE})?"
    rf"(?: of {_THING})?|it|s?he|they) {_VERB} "
)
_JOINT = re.compile(rf"(?i)[,;.](?!\d)| (?:and|which|who) |\b(?:{_SEEN}|in {_IMAGE})\b")  # where phrases meet


def split_claims(text: str) -> list[str]:
    """A caption's claims in order, each after its Markdown labels, without repeats."""
    found: dict[str, str] = {}
    for sentence in split_sentences(text):
        if not _GREETING.fullmatch(gist(sentence)):
            for claim in _claims(sentence):
                found.setdefault(gist(claim), claim)
    return list(found.values())


def split_phrases(text: str) -> list[str]:
    """The claims, with each long one cut at its joints even if that leaves fragments. A denial stays whole.

    A small judge says yes to nearly any long claim, so a run-on sentence would be a safe place to invent.
    """
    found: dict[str, str] = {}
    for claim in split_claims(text):
        is_whole = len(claim.split()) <= _CHECKABLE or re.search(_DENIAL, claim, re.IGNORECASE)
        for phrase in [claim] if is_whole else _JOINT.split(claim):
            if gist(phrase):
                found.setdefault(gist(phrase), phrase.strip())
    return list(found.values())


def _claims(sentence: str) -> list[str]:
    labels, colon, rest = sentence.rstrip(".!").rpartition(": ")
    if len(rest) > _LONGEST or rest.endswith(("?", ":")) or _DOUBT.search(labels) or _AFTERTHOUGHT.search(rest):
        return [sentence]
    parts = [part for clause in _clauses(rest) for part in _items(clause, bool(labels))]
    claims = [labels + colon + part[:1].upper() + part[1:] + "." * (not is_finished(part)) for part in parts]
    return [sentence] if parts == [rest] else claims


def _clauses(sentence: str) -> list[str]:
    """Cut after a plain statement, if another follows. In "The mug is red and has a lid", they share the subject."""
    first, *rest = re.split(r"(, and |, while |, |; | and )", sentence)
    clauses = [first]
    for i in range(0, len(rest), 2):
        left, joint, right, ahead = clauses[-1], rest[i], rest[i + 1], "".join(rest[i + 1 : i + 4])
        is_plain = _is_statement(left)
        subject = re.match(rf"(?i)((?=the |an? ){_THING}|it|s?he|they) {_IS} [^,]*$", left)
        has_own_subject = re.match(rf"(?=the |an? )(?!the other){_THING} {_IS} ", ahead) and joint != " and "
        is_open = joint == ", " and re.search(rf" and (?!{_ARTICLE} )[^,]*$", left)  # "…, and by the gate, there is"
        if is_plain and not is_open and (has_own_subject or re.match(rf"(?i)(?:{_WHERE},? )?{_SEEN} ", ahead)):
            clauses.append(right)
        elif is_plain and subject and "and" in joint and re.match(rf"{_IS} ", right):
            clauses.append(f"{subject[1]} {right}")
        else:
            clauses[-1] += joint + right
    return clauses


def _is_statement(clause: str) -> bool:
    """Whether the clause is asserted. A second verb may be hedged by the first: "It is doubtful the cat is…"."""
    start = _FRAME.match(clause) or _STATEMENT.match(clause)
    is_no_place = re.match(rf"(?i){_PLACE} (?!(?:the|this|it|them|him|her|front|top)\b)", clause)  # "In theory, …"
    if not start or is_no_place or _DOUBT.search(clause) or _DEPICTION.search(start[0]):
        return False
    return start[0].endswith(" see ") or not re.search(rf"\b{_VERB} \w", clause[start.end() :])


def _items(clause: str, is_labelled: bool) -> list[str]:
    """A claim for each thing that the clause lists. The clause stays too, if it says more than they do."""
    if _DOUBT.search(clause):
        return [clause]
    plain = _COMMENT.sub("", re.sub("(?<!image) consists of ", " includes ", clause))
    if plain != clause and len(claims := _objects(plain)) > 1:
        return [*claims, clause]
    if claims := _objects(clause):
        return claims

    subjects, *predicate = re.split(rf" (?={_VERB} )", clause[:1].lower() + clause[1:], maxsplit=1)
    things = _listed(subjects)
    is_list = len(things) > 1 and re.match(rf"{_ARTICLE} |\w*{_PLURAL}", subjects)  # "Overall, a cat" is none
    if not is_list or not all(re.fullmatch(rf"(?:{_THING} (?:of|with) )?{_THING}", each) for each in things):
        return [clause]
    if predicate:
        return [*map(_there_is, things), clause] if _IS_THERE.match(predicate[0]) else [clause]
    if len(things) == 2 and " and " in subjects and subjects.count(" ") > 4:  # "A man and a woman walk"
        return [clause]
    return things if is_labelled else list(map(_there_is, things))


def _objects(clause: str) -> list[str]:
    """The claims of a clause that ends in a list, as "We see a cup and a fork" or "The tray has a cup and a fork"."""
    if (frame := _FRAME.match(clause)) and (things := _listed(clause[frame.end() :])):
        where = frame[1] or frame[2]
        return [f"{where}, {_there_is(each)}" if where else _there_is(each) for each in things]
    if (lead := _LEAD.match(clause)) and len(things := _listed(clause[lead.end() :], share_verb=True)) > 1:
        return [lead[0] + each for each in things]
    return []


def _listed(text: str, share_verb: bool = False) -> list[str]:
    """The noun phrases that the text consists of, or none if one of them may depend on another."""
    *rest, last = re.split(r"(,? and |,? as well as |, |,(?=[a-z]))", text)
    things = [last]
    for left, joint in reversed(list(zip(rest[::2], rest[1::2], strict=True))):
        if _starts_thing(things[0], left, len(rest) == 2):
            things.insert(0, left)
        else:
            things[0] = left + joint + things[0]

    after_tail = False  # what follows "a man in a hat" may belong to him: "and a coat standing by it"
    for i, thing in enumerate(things):
        phrase = _NOUN_PHRASE.fullmatch(thing)
        if not phrase or re.search(rf"\b{_VERB}\b", thing) or re.match(rf"(?i)an? (?!few).*{_PLURAL}$", phrase[1]):
            return []
        is_loose = (share_verb and ", and " not in text) or re.search(rf"^ {_PARTICIPLE}|\b(?:it|them)\b", phrase[2])
        if (after_tail and is_loose) or (len(things) > 1 and _reaches(phrase[1], phrase[2], i == len(things) - 1)):
            return []
        after_tail |= not re.match(r"$| of |.* the (?:left|right|front|back|top|bottom|middle|center)$", phrase[2])
        if re.match("(?i)an? |the ", text) and not re.search(rf"{_PLURAL}|{_MASS}| ", thing):
            things[i] = ("an " if thing[0] in "aeiou" else "a ") + thing  # "a cup, fork and bowl"
    return things


def _starts_thing(right: str, left: str, is_pair: bool) -> bool:
    """Whether `right` begins a new noun phrase after `left`. In "a sturdy, metal frame" it doesn't."""
    if re.match(rf"{_ARTICLE} ", right):
        return True
    if _NO_NOUN.match(right) or _IMITATION.search(left):
        return False
    if re.search(rf"(?:{_PLURAL}|{_MASS})$", left):  # the boats in "paper hats and boats" may be paper
        return not is_pair or " " in right or bool(re.fullmatch(rf"(?i)(?:{_PLAIN} )*\S+", left))
    if re.fullmatch(rf"(?i)an? (?!few|.* {_PARTICIPLE}){_THING}", left) and re.match(rf"\S+ \w*{_PLURAL}", right):
        return True  # "a cup and red plates"
    is_compound = re.fullmatch(rf"(?:an? )?(?!\w+ly |very ){_WORD} (?!{_PLAIN}$|{_PARTICIPLE}$){_WORD}", left)
    return bool(re.fullmatch("[a-z-]+", right) or (is_compound and not is_pair and re.fullmatch(_THING, right)))


def _reaches(head: str, tail: str, is_last: bool) -> bool:
    """Whether a noun phrase's tail may govern the things beside it, as in "a poster of a lion and a tiger"."""
    if is_last:  # "dogs and bikes banned from the park"
        return bool(re.match(rf" (?!{_PRESENT})\w+ed\b", tail))
    unknown = re.search(rf"\b(?:for|against|about|(?!{_PRESENT}){_PARTICIPLE}|to(?! the| an? ))\b", tail)
    of_unknown = re.search(rf"\b(?!{_GROUP}s? )\w+ of ", head + tail)
    return bool(unknown or of_unknown or _DEPICTION.search(head + tail))


def _there_is(thing: str) -> str:
    is_plural = re.match(rf"(?i){_COUNT} |(?!an? |another )(?:(?!{_PLACE} |with |of )\S+ )*?\w*{_PLURAL}", thing)
    return f"there {'are' if is_plural else 'is'} {thing}"

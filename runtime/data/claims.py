"""Split English sentences into shorter claims, by rule, so that a small judge sees each object by itself.

There are two cuts: between whole clauses, and in a list of noun phrases. There is no parser, so words stay together
wherever the rules are in doubt, as they are near a negation, a hedge, an "or" or a quotation.
"""

import re

from runtime.data.sentences import gist, is_finished, split_sentences

_LONGEST = 600  # characters in a sentence that is cut, which keeps the time linear
_COUNT = r"(?:several|many|various|(?:a )?few|two|three|four|five|six|\d+)"
_ARTICLE = rf"(?:{_COUNT}|an?|the|some|another|other)"
_PLACE = r"(?:on|in|at|to|by|for|near|next|adjacent|(?:be|in|out)side|behind|under|beneath|below|above|around|from)"
_IS = r"(?:is|are|was|were|has|have|can(?= be))"
_HAS = r"(?:has|have|shows|showcases|depicts|features|contains|includes?|displays|holds|wears)"
_VERB = rf"(?:{_IS}|{_HAS}|see|consists|stands|stand(?= here| {_PLACE} )|sits?|lies?|rests?)"
_PARTICIPLE = r"(?!(?:build|ceil|paint|rail|din|liv|park|cutt|cook)ing\b)(?:\w{3,}(?:ing|ed)|made|visible)"
_WORD = rf"(?!(?:{_ARTICLE}|{_PLACE}|{_VERB}|and|with|of|its?|s?he|they|them|there|this|these|one|all|etc)\b)[\w'-]+"
_THING = rf"(?:{_ARTICLE} ){{0,2}}{_WORD}(?:(?:,| and)? {_WORD}){{0,4}}?"
_NOUN_PHRASE = re.compile(rf"(?i)({_THING})((?: (?:{_PLACE}|{_PARTICIPLE}|with|of)\b[^,]*)?)")  # and its tail
_NO_NOUN = re.compile(rf"(?:{_PLACE}|{_PARTICIPLE}|\w+ly|with|among)\b|(?:black|white|red|green|blue|yellow|brown)$")
_PLURAL = r"(?:\w[^\Wsui]s|skis|people|\b(?:wo)?men|children)\b"
_MASS = r"\b(?:grass|water|snow|sand|food|text|bread|rice|meat|cheese|broccoli|furniture|greenery|sky|\w+ware)"
_DOUBT = re.compile(  # how far these words reach is unknown
    r"""(?ix)["“(\\] | (?<!\w)['‘] | n['’]t\b | ^(?:while|as|since|after|before)\b | \b(?:no|not|none|nothing|never
    |neither|nor|cannot|without|free|lack\w*|(?:devoid|empty|clear)[ ]of|absen\w+|missing|except|instead|than|hardly
    |only|or|either|if|unless|whether|when|because|(?:al)?though|may|might|could|would|should|must|maybe|perhaps
    |\w*likely|possibl\w+|potential\w*|probably|presumably|apparently|seem\w*|appears?|like|think|suggest\w*
    |indicat\w+|impl[yi]\w*|says?|reads?|that|which|who|what|where|how|between|both|each|together|respectively|mix
    |blend|combination|once|until)\b"""
)
# Words that only announce what follows are dropped, since a small judge's verdict changes with them.
_GREETING = re.compile(r"of course|sure|certainly|here(?: is|'s) a (?:detailed |brief )?description( of the image)?")
_IMAGE = r"(?:the|this) (?:same )?(?:image|picture|photo|photograph)"
_SEEN = r"(?:(?:i|we|you) (?:can |also |even ){0,3}(?:see|observe|find)|there(?:'s| is| are)(?: also)?)"
_LISTS = (
    rf"{_HAS}|including|featuring|such as|(?:is|are) (?:holding|wearing|carrying|(?:(?!and )\w+ ){{1,3}}(?:with|by))"
)
_WHERE = rf"{_PLACE}(?: (?!(?:{_VERB}|and|{_SEEN})\b)[\w-]+){{1,10}}?"
_FRAME = re.compile(
    rf"(?i)(?:and |also,? |here,? )?(?:(?:in {_IMAGE},? )?(?:({_WHERE}),? )?(?:{_SEEN} ){{1,2}}"
    rf"|({_PLACE} (?:the )?\w+) (?:is|are) (?={_ARTICLE} )"
    rf"|{_IMAGE} (?:also )?(?:{_HAS}|consists of) (?:a scene with )?)"
)


def split_claims(text: str) -> list[str]:
    """A caption's claims in order, each after its Markdown labels, without repeats."""
    found: dict[str, str] = {}
    for sentence in split_sentences(text):
        if not _GREETING.fullmatch(gist(sentence)):
            for claim in _claims(sentence):
                found.setdefault(gist(claim), claim)
    return list(found.values())


def _claims(sentence: str) -> list[str]:
    labels, colon, rest = sentence.rstrip(".!").rpartition(": ")
    if len(rest) > _LONGEST or rest.endswith(("?", ":")) or _DOUBT.search(labels):
        return [sentence]
    parts = [part for clause in _clauses(rest) for part in _items(clause, bool(labels))]
    claims = [labels + colon + part[:1].upper() + part[1:] + "." * (not is_finished(part)) for part in parts]
    return [sentence] if parts == [rest] else claims


def _clauses(sentence: str) -> list[str]:
    """Cut where both sides have a subject and a verb. In "The mug is red and has a lid", they share the subject."""
    first, *rest = re.split(r"(, and |, while |, |; | and )", sentence)
    clauses = [first]
    for i in range(0, len(rest), 2):
        left, joint, right, ahead = clauses[-1], rest[i], rest[i + 1], "".join(rest[i + 1 : i + 4])
        verbs = 0 if _DOUBT.search(left) else len(re.findall(rf"(?i)\b(?:{_SEEN}|{_VERB}) \w", left))
        subject = re.match(rf"(?i)((?=the |an? ){_THING}|it|s?he|they) {_IS} [^,]*$", left)
        has_own_subject = re.match(rf"(?=the |an? )(?!the other){_THING} {_IS} ", ahead) and joint != " and "
        is_open = joint == ", " and re.search(rf" and (?!{_ARTICLE} )[^,]*$", left)  # "…, and by the gate, there is"
        if verbs and not is_open and (has_own_subject or re.match(rf"(?i)(?:{_WHERE},? )?{_SEEN} ", ahead)):
            clauses.append(right)
        elif verbs == 1 and subject and "and" in joint and re.match(rf"{_IS} ", right):
            clauses.append(f"{subject[1]} {right}")
        else:
            clauses[-1] += joint + right
    return clauses


def _items(clause: str, is_labelled: bool) -> list[str]:
    """A claim for each thing that the clause lists, or else the clause."""
    if _DOUBT.search(clause):
        return [clause]
    if (frame := _FRAME.match(clause)) and (things := _listed(clause[frame.end() :])):
        where = frame[1] or frame[2]
        return [f"{where}, {_there_is(each)}" if where else _there_is(each) for each in things]
    lead = re.match(rf".* (?:{_LISTS}) (?!been )", clause)
    if lead and len(things := _listed(clause[lead.end() :], share_verb=True)) > 1:
        return [lead[0] + each for each in things]

    subjects, *predicate = re.split(rf" (?={_VERB} )", clause[:1].lower() + clause[1:], maxsplit=1)
    things = _listed(subjects)
    is_list = len(things) > 1 and re.match(rf"{_ARTICLE} |\w*{_PLURAL}", subjects)  # "Overall, a cat" is none
    if not is_list or not all(re.fullmatch(rf"(?:{_THING} (?:of|with) )?{_THING}", each) for each in things):
        return [clause]
    if predicate:  # it may hold only of them all
        return [*map(_there_is, things), clause]
    if len(things) == 2 and " and " in subjects and subjects.count(" ") > 4:  # "A man and a woman walk"
        return [clause]
    return things if is_labelled else list(map(_there_is, things))


def _listed(text: str, share_verb: bool = False) -> list[str]:
    """The noun phrases that the text consists of, or none."""
    *rest, last = re.split(r"(,? and |,? as well as |, |,(?=[a-z]))", text)
    things = [last]
    for left, joint in reversed(list(zip(rest[::2], rest[1::2], strict=True))):  # "a sturdy, metal frame" stays whole
        right = things[0]
        ends_in_noun = re.search(rf"(?:{_PLURAL}|{_MASS})$", left) or re.fullmatch("[a-z-]+", right)
        if re.fullmatch(rf"(?i)an? (?!few|.* {_PARTICIPLE}){_THING}", left):  # "a cup and red plates"
            ends_in_noun = ends_in_noun or re.match(rf"\S+ \w*{_PLURAL}(?: {_PLACE} |$)", right)
        is_bare_noun = ends_in_noun and not _NO_NOUN.match(right) and not re.search(" (?:of|for) ", left)
        if is_bare_noun or re.match(rf"{_ARTICLE} ", right):
            things.insert(0, left)
        else:
            things[0] = left + joint + right

    after_tail = False  # what follows "a man in a hat" may belong to him: "and a coat standing by it"
    for i, thing in enumerate(things):
        phrase = _NOUN_PHRASE.fullmatch(thing)
        if not phrase or re.search(rf"\b{_VERB}\b", thing) or re.match(rf"(?i)an? (?!few).*{_PLURAL}$", phrase[1]):
            return []
        is_loose = (share_verb and ", and " not in text) or re.search(rf"^ {_PARTICIPLE}|\b(?:it|them)\b", phrase[2])
        if after_tail and is_loose:
            return []
        after_tail |= bool(phrase[2]) and not phrase[2].startswith(" of ")
        if re.match("(?i)an? |the ", text) and " " not in thing and not re.search(rf"{_PLURAL}|{_MASS}", thing):
            things[i] = ("an " if thing[0] in "aeiou" else "a ") + thing  # "a cup, fork and bowl"
    return things


def _there_is(thing: str) -> str:
    is_plural = re.match(rf"(?i){_COUNT} |(?!an? |another )(?:(?!{_PLACE} |with |of )\S+ )*?\w*{_PLURAL}", thing)
    return f"there {'are' if is_plural else 'is'} {thing}"

"""From text to objects, attributes and relations, by the FACTUAL parser or by a prompted model."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from metrics.benchmarks.references import SceneGraph
from metrics.items import count_words
from metrics.wordnet import WordNet
from runtime.chat.asks import Ask, Reply, list_schema, object_schema, regroup
from runtime.chat.endpoint import split_endpoint
from runtime.chat.models import ChatModels
from runtime.chat.weights import model_config
from runtime.data.sentences import split_sentences

FACTUAL = "lizhuang144/flan-t5-base-VG-factual-sg"
PARSE_PROMPT = (
    "Turn a text about a picture into JSON. Under objects, list each physical thing that it names, as a bare noun with "
    "its attributes, such as colour, size, material or state. Under relations, list how one thing acts on another or "
    "where it is. Add nothing that the text doesn't say.\n\n"
    "Text: A rusty tractor is parked beside two tall silos.\n"
    'JSON: {{"objects": [{{"name": "tractor", "attributes": ["rusty"]}}, {{"name": "silo", "attributes": ["tall"]}}], '
    '"relations": [{{"subject": "tractor", "predicate": "parked beside", "object": "silo"}}]}}\n\n'
    "Text: {text}\nJSON:"
)

_FACTUAL_PROMPT = "Generate Scene Graph: {text}"  # the prefix that it was trained with
_FACT = re.compile(r"\(([^()]*)\)")
_WORD = re.compile(r"[^\W_]+")
_STOP_WORDS = {"a", "an", "the", "this", "that", "these", "those", "some", "its", "his", "her", "their", "very", "s"}
_AUXILIARIES = {"is", "are", "was", "were"}
_ABSTRACT = re.compile(  # not things in the scene
    "image|picture|photo|photograph|scene|view|shot|close up|background|foreground|backdrop|left|right|top|bottom"
    "|center|centre|middle|side|front|back|corner|edge|distance|area|part|setting|surroundings?|environment|atmosphere"
    "|mood|feeling|sense|style|composition|perspective|focus|contrast|colou?r|tone|detail|element|feature|appearance"
    "|presence|moment|time|day|it|they|he|she|something|thing|object|item"
)


def is_factual(parser: str) -> bool:
    """An encoder-decoder model is taken to be one of the FACTUAL parsers."""
    return not split_endpoint(parser) and model_config(parser).is_encoder_decoder


def graph_ask(text: str, max_new_tokens: int) -> Ask:
    """The prompted parser's question."""
    most = 4 + count_words(text) // 2  # more than a text names, and an end to a small model's loops
    word = {"type": "string"}
    schema = object_schema(
        objects=list_schema(object_schema(name=word, attributes=list_schema(word, 6)), most),
        relations=list_schema(object_schema(subject=word, predicate=word, object=word), most),
    )
    return Ask(PARSE_PROMPT.format(text=text), schema=schema, max_new_tokens=max_new_tokens)


def graph_from_json(value: dict[str, Any]) -> SceneGraph:
    def clean(*words: str) -> Any:
        return tuple(" ".join(word.lower().split()) for word in words)

    attributes = {clean(thing["name"], word) for thing in value["objects"] for word in thing["attributes"]}
    relations = {clean(each["subject"], each["predicate"], each["object"]) for each in value["relations"]}
    relations = set(filter(all, relations))
    objects = {*clean(*(thing["name"] for thing in value["objects"])), *(w for each in relations for w in each[::2])}
    return SceneGraph(frozenset(objects - {""}), frozenset(filter(all, attributes)), frozenset(relations))


def graph_from_factual(text: str) -> SceneGraph | None:
    """Read "( dog , is , brown ) , ( dog , lie on , rug ) , ( lamp )". A number is a count, not an attribute."""
    facts = [[part.strip() for part in fact.split(",")] for fact in _FACT.findall(text)]
    if not facts:
        return None
    triples = [(fact[0], " ".join(fact[1:-1]), fact[-1]) for fact in facts if len(fact) > 2]
    relations = frozenset(triple for triple in triples if triple[1] != "is")
    pairs = [(subject, value) for subject, verb, value in triples if verb == "is"]
    pairs += [(fact[0], fact[1]) for fact in facts if len(fact) == 2]
    objects = frozenset({fact[0] for fact in facts} | {target for _, _, target in relations})
    return SceneGraph(objects, frozenset(pair for pair in pairs if not pair[1].isdigit()), relations)


def parse_texts(
    texts: Sequence[str], models: ChatModels, parser: str, factual: bool, wordnet: WordNet
) -> list[tuple[SceneGraph, list[Reply]]]:
    """Each text's normalised graph, from its sentences that could be parsed, and the reply for each sentence."""
    sentences = [split_sentences(text) for text in texts]
    flat = [sentence for each in sentences for sentence in each]
    asks = [
        Ask(_FACTUAL_PROMPT.format(text=text), max_new_tokens=128) if factual else graph_ask(text, 512) for text in flat
    ]
    results = []
    for parts, replies in zip(sentences, regroup(models.ask(parser, asks, "Parsing"), sentences), strict=True):
        whole = SceneGraph()
        for i, (sentence, reply) in enumerate(zip(parts, replies, strict=True)):
            if factual and reply.truncated:  # its first facts would pass for all
                reply = dataclasses.replace(reply, problem="the reply was cut off")
            graph = (
                None if reply.problem else graph_from_factual(reply.text) if factual else graph_from_json(reply.value)
            )
            if graph is None:
                replies[i] = dataclasses.replace(reply, problem=reply.problem or "the reply isn't a scene graph")
            else:
                whole |= normalise(graph, wordnet, sentence)
        results.append((whole, replies))
    return results


def normalise(graph: SceneGraph, wordnet: WordNet, source: str | None = None) -> SceneGraph:
    """Lower-case, lemmatise, and drop stop words, repeats and abstract objects.

    A thing that the `source` text doesn't name is the parser's own invention, and goes with all that is said of it.
    """

    def words(text: str) -> list[str]:
        return [word for word in _WORD.findall(text.lower()) if word not in _STOP_WORDS]

    said = {wordnet.lemma(word, "n") for word in words(source or "")}

    def noun(text: str) -> str:
        parts = words(text)
        if not parts or (source is not None and not said >= {wordnet.lemma(part, "n") for part in parts}):
            return ""
        return " ".join([*parts[:-1], wordnet.lemma(parts[-1], "n")])

    def predicate(text: str) -> str:
        parts = [word for word in words(text) if word not in _AUXILIARIES] or words(text)
        return " ".join([wordnet.lemma(word, "v") if word != "left" else word for word in parts[:1]] + parts[1:])

    attributes = {(noun(thing), wordnet.lemma(" ".join(words(word)), "a")) for thing, word in graph.attributes}
    relations = {(noun(subject), predicate(verb), noun(target)) for subject, verb, target in graph.relations}
    objects = {name for name in map(noun, graph.objects) if name and not _ABSTRACT.fullmatch(name)}
    return SceneGraph(frozenset(objects), frozenset(filter(all, attributes)), frozenset(filter(all, relations)))

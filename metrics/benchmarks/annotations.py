"""The data sets that have a JSON format of their own: COCO with Karpathy's splits, CapArena and Visual Genome."""

import os
from collections.abc import Iterable
from typing import Any

from metrics.benchmarks.references import Reference, SceneGraph, Source
from runtime.data.images import IMAGE_FIELDS
from runtime.data.rows import Row, at, noting
from runtime.data.values import parse_list, parse_text, pick_field
from runtime.errors import UserError

UNUSED = ("segmentation", "keypoints", "bbox", "area")  # most of COCO's instances file

_GRAPH_FIELDS = {"objects", "attributes", "relationships"}


def read_coco_file(source: Source, content: dict[str, Any]) -> None:
    """Lists of images and of annotations. Karpathy's splits have the first alone, with the captions inside it."""
    beside = source.path.absolute().parent.parent / source.path.stem.rpartition("_")[2]  # annotations/../val2017
    root = beside if beside.is_dir() and not source.image_root else source.root()
    images: dict[Any, Reference] = {}
    with at(str(source.path)):
        annotations = list(content.get("annotations", []))
        classes = {each["id"]: parse_text(each["name"], "a category") for each in content.get("categories", [])}
        labelled = bool(classes) and not any("caption" in each for each in annotations[:1])
        for number, image in enumerate(content["images"], 1):
            with noting(source.problems, place := f"{source.path}: image {number}"):
                if "sentences" in image:
                    _read_karpathy(source, image, place)
                    continue
                name, coco_id = parse_text(image["file_name"], '"file_name"'), parse_text(image["id"], '"id"')
                if image["id"] in images and images[image["id"]].name != name:
                    raise UserError(f"its id {coco_id} is another image's too; give each its own")
                reference = source.reference(name, place, root / name, "COCO")
                reference.coco_id = coco_id
                reference.aliases.add(reference.coco_id)
                if labelled and reference.objects is None:
                    reference.objects = set()
                images[image["id"]] = reference
        for number, annotation in enumerate(annotations, 1):
            with noting(source.problems, f"{source.path}: annotation {number}"):
                if annotation["image_id"] not in images:
                    raise UserError(f'its image_id {annotation["image_id"]!r} isn\'t in "images"; add or drop it')
                reference = images[annotation["image_id"]]
                if not labelled:
                    reference.descriptions.append(parse_text(annotation["caption"], '"caption"'))
                elif annotation["category_id"] not in classes:
                    raise UserError(f'its category_id {annotation["category_id"]!r} isn\'t in "categories"; add it')
                else:
                    reference.objects = (reference.objects or set()) | {classes[annotation["category_id"]]}


def _read_karpathy(source: Source, image: dict[str, Any], place: str) -> None:
    if not source.in_split(image.get("split")):
        return
    name = parse_text(image["filename"], '"filename"')
    descriptions = [parse_text(sentence["raw"], '"raw"') for sentence in image["sentences"]]
    path = source.root() / image.get("filepath", "") / name
    reference = source.reference(name, place, path, "COCO" if "cocoid" in image else "")
    reference.descriptions += descriptions
    if "cocoid" in image:
        reference.coco_id = parse_text(image["cocoid"], '"cocoid"')
        reference.aliases.add(reference.coco_id)


def read_caparena(source: Source, content: dict[str, Any]) -> None:
    """From each image's name to its baseline, or to a candidate's caption."""
    for name, entry in content.items():
        with noting(source.problems, place := f"{source.path}: {name[:200]!r}"):
            if isinstance(entry, str):  # a candidate's file
                description, baselines = parse_text(entry, "the caption"), {}
            else:
                model, captions = parse_text(entry["ref_model"], '"ref_model"'), entry["captions"]
                baselines = {model: parse_text(captions[model], f"the caption by {model}")}
                description = captions.get("human") and parse_text(captions["human"], "the human caption")
            reference = source.reference(parse_text(name, "the image's name"), place)
            reference.descriptions += [description] if description else []
            reference.baselines |= baselines
            reference.by_model = not baselines


def is_genome(row: Row) -> bool:
    """Whether it is of Visual Genome's objects, attributes, relationships, regions or image data."""
    has_fields = row.fields.keys() & {*_GRAPH_FIELDS, "regions", "coco_id"}
    return bool(has_fields) and pick_field(row.fields, *IMAGE_FIELDS) is None


def read_genome(source: Source, row: Row) -> None:
    fields = row.fields
    number = parse_text(pick_field(fields, "image_id", "id"), '"image_id"')
    phrases = _words(region["phrase"] for region in fields.get("regions") or [])
    graph = _graph(fields)
    name = f"{number}.jpg"
    paths = (source.root() / folder / name for folder in ("VG_100K", "VG_100K_2"))
    reference = source.reference(name, row.place, next(filter(os.path.exists, paths), None), "Visual Genome")
    if fields.get("coco_id"):
        reference.coco_id = parse_text(fields["coco_id"], '"coco_id"')
        reference.aliases |= {reference.coco_id, f"{reference.coco_id:0>12}.jpg"}
    elif "coco_id" in fields and reference.coco_id is None:
        reference.coco_id = ""
    # A bare id may be COCO's too. Where the two name different images, a caption that uses it is refused.
    reference.aliases.add(number)
    if phrases:
        reference.descriptions.append(" ".join(f"{phrase.rstrip('.')}." for phrase in phrases))
    if fields.keys() & _GRAPH_FIELDS:
        reference.graph = (reference.graph or SceneGraph()) | graph


def _graph(fields: dict[str, Any]) -> SceneGraph:
    """Entries with a blank name or predicate, which do occur, are passed over."""
    things = [*(fields.get("objects") or []), *(fields.get("attributes") or [])]
    objects = {_name(thing) for thing in things}
    attributes = {(_name(thing), word) for thing in things for word in _words(thing.get("attributes") or [])}
    by_id = {thing.get("object_id"): thing for thing in things}  # scene_graphs.json refers to objects by id
    relations = set()
    for each in fields.get("relationships") or []:
        for predicate in _words([each["predicate"]]):
            subject = _name(each.get("subject") or by_id[each["subject_id"]])
            target = _name(each.get("object") or by_id[each["object_id"]])
            objects |= {subject, target}
            relations.add((subject, predicate, target))
    return SceneGraph(frozenset(objects - {""}), frozenset(filter(all, attributes)), frozenset(filter(all, relations)))


def _name(thing: dict[str, Any]) -> str:
    """An object's first name stands for it."""
    if not thing.keys() & {"names", "name", "object_names"}:
        raise UserError('an object has no "names", "name" or "object_names"; add one')
    names = _words(parse_list(thing.get("names") or thing.get("name") or thing.get("object_names") or []))
    return names[0] if names else ""


def _words(values: Iterable[Any]) -> list[str]:
    words = [parse_text(value, "a name or phrase") for value in values if value and str(value).strip()]
    return list(dict.fromkeys(words))

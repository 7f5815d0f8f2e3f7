"""A watched step in words and tables, stage by stage."""

import textwrap
from dataclasses import dataclass, field

import grpo
from runtime.report.tables import Table
from sampler import inclusion_probabilities
from studies.explain.watch import Step


@dataclass(frozen=True)
class Stage:
    title: str
    functions: str  # that compute its numbers
    lead: str
    rows: list[list[str]]  # the first is the header
    moves: list[list[tuple[str, float]]] = field(default_factory=list)  # each caption's tokens, and how each moved

    def text(self, number: int) -> str:
        return Table(f"{number}. {self.title}  ({self.functions})", self.rows, textwrap.wrap(self.lead, 110)).text()


def describe(step: Step, s: grpo.Settings) -> list[Stage]:
    stages = [_queries(step, s), _captions(step)]
    if step.group.scores[0].completeness is not None:
        stages.append(_answers(step))
    if step.group.scores[0].correctness is not None:
        stages.append(_ratings(step))
    return [*stages, _rewards(step, s), _one_caption(step, s), _loss(step), _moves(step), _next_chances(step, s)]


def _queries(step: Step, s: grpo.Settings) -> Stage:
    rows = [["query", "question", "answer", "chance", "drawn"]]
    chances = inclusion_probabilities(step.contributions, s.queries_per_image)
    for q, query in enumerate(step.group.item.example.queries):
        drawn = "yes" if q in step.group.query_ids else ""
        rows.append([f"Q{q + 1}", query.question, query.options[query.answer], f"{chances[q]:.2f}", drawn])
    lead = f"Each query is drawn or not by its own chance. The chances sum to {chances.sum():.0f}, and start equal."
    return Stage("Draw the queries", "sampler.QuerySampler.draw", lead, rows)


def _captions(step: Step) -> Stage:
    rows = [["caption", "tokens", "text"]]
    for c, caption in enumerate(step.group.captions, 1):
        rows.append([f"C{c}", f"{len(caption.tokens)}{', cut off' * caption.truncated}", caption.text])
    lead = "The policy writes a group of captions for the image. They differ only by chance."
    return Stage("Sample the captions", "grpo.Trainer.rollout", lead, rows)


def _answers(step: Step) -> Stage:
    rows = [["caption", *(f"Q{q + 1}" for q in step.group.query_ids), "mean"]]
    for c, score in enumerate(step.group.scores, 1):
        rows.append([f"C{c}", *(f"{each.score:.3f}" for each in score.answers), f"{score.completeness:.4f}"])
    lead = "One judge answers each query from the caption alone, without the image. 1 is right and 0 is wrong."
    return Stage("Judge completeness", "judges.ModelCompletenessJudge.answer", lead, rows)


def _ratings(step: Step) -> Stage:
    rows = [["caption", "rating", "sub-caption"]]
    for c, score in enumerate(step.group.scores, 1):
        rows += [[f"C{c}", f"{verdict.score:.3f}", text] for text, verdict in score.ratings.items()]
    lead = "The other judge checks each sub-caption against the image. 1 is true and 0 is false."
    return Stage("Judge correctness", "judges.ModelCorrectnessJudge.rate", lead, rows)


def _advantages(step: Step) -> list[float]:
    assert step.group.advantages is not None
    return step.group.advantages.tolist()


def _rewards(step: Step, s: grpo.Settings) -> Stage:
    rows = [["caption", *s.term_weights, "reward", "advantage"]]
    for c, (score, advantage) in enumerate(zip(step.group.scores, _advantages(step), strict=True), 1):
        terms = [f"{score.terms[name]:.4f}" for name in s.term_weights]
        rows.append([f"C{c}", *terms, f"{score.reward:.4f}", f"{advantage:+.4f}"])
    total = " + ".join(f"{weight:.3g}·{name}" for name, weight in s.term_weights.items())
    lead = f"The reward is {total}. The advantage compares a caption with its own group, so advantages sum to 0."
    function = "grpo.decoupled_advantages" if s.normalise_terms else "grpo.group_advantages"
    return Stage("Turn rewards into advantages", f"rewards.score_groups, {function}", lead, rows)


def _one_caption(step: Step, s: grpo.Settings) -> Stage:
    advantage = max(_advantages(step))
    c = _advantages(step).index(advantage)
    own = step.tokens[c]
    rows = [["token", "log π_old", "log π", "ratio", "KL", "weight", "loss"]]
    for t, text in enumerate(own.texts):
        figures = own.old_logp[t], own.logp[t], (own.logp[t] - own.old_logp[t]).exp(), own.kl[t]
        rows.append([repr(text), *(f"{each:.4f}" for each in figures), f"{own.weight:.6f}", f"{own.loss[t]:+.6f}"])
    high = s.epsilon if s.epsilon_high is None else s.epsilon_high
    lead = (
        f"C{c + 1} has the highest advantage, A = {advantage:+.4f}. This is the step's second update: the first, on "
        "another image, has moved π away from π_old, so the ratio ρ = π / π_old isn't 1. A token's loss is "
        f"weight·({s.beta:g}·KL − min(ρ·A, clip(ρ, {1 - s.epsilon:g}, {1 + high:g})·A)). "
        "In a run's first step, π_ref is the same as π_old."
    )
    return Stage(
        f"Follow C{c + 1} token by token", "grpo.batch_logprobs, grpo.kl_estimate, grpo.loss_weights", lead, rows
    )


def _loss(step: Step) -> Stage:
    rows = [["caption", "loss"]]
    rows += [[f"C{c}", f"{own.loss.sum():+.6f}"] for c, own in enumerate(step.tokens, 1)]
    lead = "The parts nearly cancel, because the advantages sum to 0. Their gradients don't cancel."
    return Stage("Add up the loss", "grpo.grpo_loss", lead, [*rows, ["all", f"{step.loss:+.6f}"]])


def _moves(step: Step) -> Stage:
    rows, moves = [["caption", "advantage", "log π before", "log π after", "change"]], []
    for c, (own, advantage) in enumerate(zip(step.tokens, _advantages(step), strict=True), 1):
        before, after = own.logp.sum(), own.logp_after.sum()
        rows.append([f"C{c}", f"{advantage:+.4f}", f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"])
        moves.append(list(zip(own.texts, (own.logp_after - own.logp).tolist(), strict=True)))
    lead = (
        "The update makes captions with a positive advantage likelier, and the others less likely. One may move the "
        "other way: captions share words and weights, and AdamW's momentum still carries the first update."
    )
    return Stage("See what the update did", "grpo.update, grpo.plain_logprobs", lead, rows, moves)


def _next_chances(step: Step, s: grpo.Settings) -> Stage:
    rows = [["query", "contribution before", "after", "next chance"]]
    chances = inclusion_probabilities(step.contributions_after, s.queries_per_image)
    for q, figures in enumerate(zip(step.contributions, step.contributions_after, chances, strict=True), 1):
        rows.append([f"Q{q}", *(f"{each:.3f}" for each in figures)])
    lead = "A query on which the captions disagreed gains weight, and is drawn more often in the next epoch."
    return Stage("Reweigh the queries", "sampler.QuerySampler.update", lead, rows)

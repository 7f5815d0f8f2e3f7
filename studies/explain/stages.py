"""A watched step in words, tables and worked formulas, stage by stage."""

import statistics
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

import grpo
import rewards
from runtime.data.sentences import sentences_as_written
from runtime.report.tables import Table
from sampler import inclusion_probabilities, query_outcomes
from studies.explain.watch import Question, Step

_UNITS = {
    "sentences": "sentences",
    "claims": "claims: rules cut its sentences at lists and clauses, and reword the pieces (--sub-captions)",
    "phrases": "phrases: rules cut its sentences into claims, and the long claims into fragments (--sub-captions)",
}


@dataclass(frozen=True)
class Stage:
    title: str
    functions: str  # that compute its numbers
    lead: str
    rows: list[list[str]]  # the first is the header
    working: list[str] = field(default_factory=list)  # its formulas, with this step's numbers in them
    block: str = ""  # a prompt, or formulas in symbols
    more: dict[str, list[list[str]]] = field(default_factory=dict)  # tables that only the page has room for
    moves: list[list[tuple[str, float, bool]]] = field(default_factory=list)  # each token, its move, and if clipped

    def text(self, number: int) -> str:
        lead = [*textwrap.wrap(self.lead, 110), *(f"  | {line}" for line in self.block.splitlines())]
        title, *lines = Table(f"{self.title}  ({self.functions})", self.rows, self.working + lead).text().split("\n")
        return "\n".join([f"{number}. {title}", *lines[-len(lead) :], *lines[: -len(lead)]])


def describe(step: Step, s: grpo.Settings) -> list[Stage]:
    stages = [_queries(step, s), _captions(step, s)]
    if "completeness" in s.rewarding_judges:
        stages += [*_first_question("completeness", step.answers), _completeness(step, s)]
    if "correctness" in s.rewarding_judges:
        stages += [*_first_question("correctness", step.ratings), _correctness(step, s)]
    stages += [_rewards(step, s), _advantages(step, s), _one_caption(step, s), _loss(step, s), _moves(step, s)]
    return [*stages, _next_chances(step, s)] if s.weighs_queries else stages


def _shown(figures: Iterable[float]) -> list[str]:
    return [f"{each:.4f}" for each in figures]


def _mean(parts: list[str]) -> str:
    return f"({' + '.join(parts)}) / {len(parts)}"


def _queries(step: Step, s: grpo.Settings) -> Stage:
    rows = [["query", "question", "answer", "chance", "drawn"]]
    chances = inclusion_probabilities(step.contributions, s.queries_per_image)
    for q, query in enumerate(step.group.item.example.queries):
        drawn = "yes" if q in step.group.query_ids else ""
        rows.append([f"Q{q + 1}", query.question, query.options[query.answer], f"{chances[q]:.4f}", drawn])
    lead = f"Each query has its own chance. These start equal and sum to k = {chances.sum():.0f}, so about k are drawn."
    return Stage("Draw the queries", "sampler.QuerySampler.draw", lead, rows)


def _captions(step: Step, s: grpo.Settings) -> Stage:
    rows = [["caption", "tokens", "text"]]
    for c, caption in enumerate(step.group.captions, 1):
        rows.append([f"C{c}", f"{len(caption.tokens)}{', cut off' * caption.truncated}", caption.text])
    lead = f"Asked “{s.prompt}”, the policy π writes G = {s.group_size} captions. They differ only by chance."
    if s.sub_captions != "sentences":
        lead += " If one is cut off, neither judge reads its unfinished sentence."
    return Stage("Sample the captions", "grpo.Trainer.rollout", lead, rows)


def _first_question(role: str, questions: list[Question]) -> Iterator[Stage]:
    if first := next((each for each in questions if not each.cut), None):
        rows = [["option", "probability"], *map(list, zip(first.options, _shown(first.probabilities), strict=True))]
        lead = f"Here is one of its prompts. It {'also sees' if first.prompt.picture else 'never sees'} the image. "
        lead += "It writes nothing: we read how likely each option is to come next, and scale these to sum to 1."
        prompt = f"{first.prompt.text}\n{first.prompt.reply}".strip()
        yield Stage(f"Ask the {role} judge", "runtime.engine.Engine.choose", lead, rows, block=prompt)


def _completeness(step: Step, s: grpo.Settings) -> Stage:
    rows, working, questions = [["caption", *(f"Q{q + 1}" for q in step.group.query_ids)]], [], iter(step.answers)
    for c, score in enumerate(step.group.scores, 1):
        cells, parts = [], [f"{each.score:.{4 * s.soft_completeness}f}" for each in score.answers]
        for query, part in zip(step.group.queries, parts, strict=True):
            if not score.queries_asked:
                cells.append(f"{part} (nothing to read)")
            elif (asked := next(questions)).probabilities:
                cells.append(f"{part} ({query.options[np.argmax(asked.probabilities)]}{', shortened' * asked.cut})")
            else:
                cells.append(f"{part} (too long for the judge)")
        rows.append([f"C{c}", *cells])
        working.append(f"completeness(C{c}) = {_mean(parts)} = {score.completeness:.4f}")
    rows.insert(1, ["answer", *(query.options[query.answer] for query in step.group.queries)])
    rule = "1 if that is the answer, and otherwise 0. Completeness is the mean (Eq. 4)."
    if s.soft_completeness:
        rule = "the answer's probability, where Eq. 4 has 1 or 0 (--soft-completeness). Completeness is the mean."
    lead = f"In brackets is the judge's likeliest option, a guess if the caption doesn't say. A query scores {rule}"
    return Stage("Score completeness", "judges.ModelCompletenessJudge.answer, rewards.mean_score", lead, rows, working)


def _correctness(step: Step, s: grpo.Settings) -> Stage:
    options = step.ratings[0].options if step.ratings else []
    rows, working = [["caption", *(f"P({each})" for each in options), "score", "sub-caption"]], list[str]()
    questions, blank, t = iter(step.ratings), [""] * len(options), s.judge_threshold
    for c, (caption, score) in enumerate(zip(step.group.captions, step.group.scores, strict=True), 1):
        for text in rewards.draw_sub_captions(rewards._judged_text(caption, s.sub_captions), 0, 0, s.sub_captions):
            if text not in score.ratings:
                rows.append([f"C{c}", *blank, "not drawn", text])
            elif p := next(questions).probabilities:
                rows.append([f"C{c}", *_shown([*p, score.ratings[text].score]), text])
                x = " + ".join(f"{i / (len(p) - 1):g} × {each:.4f}" for i, each in enumerate(p))
                x = x if t == 0.5 else f"1 / (1 + (1 / ({x}) − 1) × {t:g} / {1 - t:g})"
                working = working or [f"the first score = {x} = {rows[-1][-2]}"]
            else:
                rows.append([f"C{c}", *blank, "0 (too long for the judge)", text])
        formula = _mean(_shown(each.score for each in score.ratings.values()))
        if s.error_cost:
            errors = [f"{max(1, len(k.split()) / 10):g} × (1 − {v.score:.4f})" for k, v in score.ratings.items()]
            formula = f"(1 − {s.error_cost:g})^({' + '.join(errors)})"
        result = f"{formula} = {score.correctness:.4f}" if score.ratings else "0, as it has no sub-caption to judge"
        working.append(f"correctness(C{c}) = {result}")
    lead = f"A caption's sub-captions are its {_UNITS[s.sub_captions]}. "
    lead += f"Where it has more than {s.max_sub_captions}, that many are drawn. " * bool(s.max_sub_captions)
    lead += "A score is P(Yes). " if s.correctness_style == "yesno" else "Grades 1 to 5 are worth 0 to 1 of a score. "
    lead += f"--judge-threshold then divides its odds by {t:g} / {1 - t:g}. " * (t != 0.5)
    if s.error_cost:
        lead += f"In place of Eq. 6's mean, each error takes {s.error_cost:g} of what is left (--error-cost). "
        lead += "So correctness is (1 − cost)^errors, where errors = Σ max(1, words / 10) × (1 − score). "
    else:
        lead += "Correctness is the mean score (Eq. 6). "
    lead += "The judge can be wrong, and the policy learns from its verdicts all the same."
    return Stage("Score correctness", "judges.ModelCorrectnessJudge.rate, rewards.score_groups", lead, rows, working)


def _rewards(step: Step, s: grpo.Settings) -> Stage:
    rows, working = [["caption", *s.term_weights, "R"]], []
    for c, (caption, score) in enumerate(zip(step.group.captions, step.group.scores, strict=True), 1):
        rows.append([f"C{c}", *_shown([*(score.terms[name] for name in s.term_weights), score.reward])])
        if "form" in s.weights:
            n, kept, form = len(sentences_as_written(caption.text)), 1 - caption.truncated / 2, score.terms["form"]
            working.append(f"form(C{c}) = {form * max(2, n) / kept:.0f} / max(2, {n}) × {kept:g} = {form:.4f}")
        total = " + ".join(f"{weight:g} × {score.terms[name]:.4f}" for name, weight in s.term_weights.items())
        working.append(f"R(C{c}) = {total} = {score.reward:.4f}")
    lead = f"The reward is R = α × completeness + (1 − α) × correctness (Eq. 8), with α = {s.alpha:g}."
    lead += "".join(f" --weights adds {weight:g} × {name}." for name, weight in s.weights.items())
    if "form" in s.weights:
        lead += " That is good sentences / max(2, sentences), halved for a caption that was cut off. A good one is "
        lead += "finished, makes a new claim, shares no four words in a row with an earlier one, and has 7 to 35 "
        lead += "words and under four commas."
    return Stage("Mix the reward", "rewards.mix, rewards.score_groups", lead, rows, working)


def _advantages(step: Step, s: grpo.Settings) -> Stage:
    rows, working, parts = [["caption", "A"]], [], [list[str]() for _ in step.tokens]
    for name, weight in s.term_weights.items() if s.normalise_terms else [("R", 1.0)]:
        values = [score.terms[name] if s.normalise_terms else score.reward for score in step.group.scores]
        mean, std = statistics.mean(values), statistics.stdev(values)
        working.append(f"mean({name}) = {_mean(_shown(values))} = {mean:.4f}")
        squares = " + ".join(f"({each:.4f} − {mean:.4f})²" for each in values)
        working += [f"std({name}) = √(({squares}) / {len(values) - 1}) = {std:.6f}"] * s.divide_by_std
        for own, value in zip(parts, values, strict=True):
            part = f"({value:.4f} − {mean:.4f})" + f" / {max(std, 1e-6):.6f}" * s.divide_by_std
            own.append(f"{weight:g} × {part}" if s.normalise_terms else part)
    for c, (own, tokens) in enumerate(zip(parts, step.tokens, strict=True), 1):
        rows.append([f"C{c}", f"{tokens.advantage:+.4f}"])
        working.append(f"A(C{c}) = {' + '.join(own)} = {tokens.advantage:+.4f}")
    formula = "by each term, and not by R: A = Σ weight × (term" if s.normalise_terms else "by its reward: A = (R"
    lead = f"The advantage compares a caption with its own group, {formula} − mean){' / std' * s.divide_by_std}. "
    lead += "So advantages sum to 0, and are all 0 if the captions score the same. The std counts as at least 0.000001."
    function = "grpo.decoupled_advantages" if s.normalise_terms else "grpo.group_advantages"
    return Stage("Compare within the group", function, lead, rows, working)


def _token_rows(step: Step, c: int, s: grpo.Settings) -> list[list[str]]:
    own = step.tokens[c]
    columns = {"log π_old": own.old_logp, "log π": own.logp, "ρ": (own.logp - own.old_logp).exp()}
    columns |= {"KL": own.kl} if s.beta else {}
    rows = [["token", *columns, "loss", "clipped"]]
    for t, text in enumerate(own.texts):
        figures = _shown(column[t].item() for column in columns.values())
        rows.append([repr(text), *figures, f"{own.loss[t]:+.6f}", "clipped" if own.clipped[t] else ""])
    return rows


def _one_caption(step: Step, s: grpo.Settings) -> Stage:
    c, own = max(enumerate(step.tokens), key=lambda pair: (bool(pair[1].clipped.any()), pair[1].advantage))
    clip = f"{1 - s.epsilon:g}, {1 + (s.epsilon if s.epsilon_high is None else s.epsilon_high):g}"
    (header, *rows), a, working = _token_rows(step, c, s), f"{own.advantage:.4f}", []
    for row in {row[-1]: row for row in reversed(rows)}.values():  # the first clipped token, and the first other one
        cell = dict(zip(header, row, strict=True))
        token, old, new, ratio = cell["token"], cell["log π_old"], cell["log π"], cell["ρ"]
        working.append(f"ρ({token}) = exp({new} − ({old})) = {ratio}")
        if s.beta:
            working.append(f"KL({token}) = exp({old} − ({new})) − ({old} − ({new})) − 1 = {cell['KL']}")
        gain = f"min({ratio} × {a}, clip({ratio}, {clip}) × {a})"
        formula = f"{own.weight:.6f} × ({s.beta:g} × {cell.get('KL', 0)} − {gain})"
        working.append(f"loss({token}) = {formula} = {cell['loss']}")
    lengths = " + ".join(str(len(each.texts)) for each in step.tokens)
    share, divisor = {
        "caption": ("the caption's tokens × G", f"{len(rows)} × {s.group_size}"),
        "token": ("all captions' tokens", lengths),
        "constant": ("--max-new-tokens × G", f"{s.max_new_tokens} × {s.group_size}"),
    }[s.loss_norm]
    lead = (
        f"All its tokens share A = {a}. π_old wrote the captions, and the first image's update has since moved π away "
        "from it, so the ratio ρ isn't 1. π_ref is the untrained policy, which in this first step is π_old. A token is "
        "clipped if ρ has already left the clip's range in the direction that A wants. A then gives it no gradient."
    )
    block = f"weight = 1 / ({share})\nρ = π / π_old\nKL = exp(d) − d − 1, with d = log π_ref − log π\n"
    block += f"loss = weight × (β × KL − min(ρ × A, clip(ρ, {clip}) × A)), with β = {s.beta:g}"
    working.insert(0, f"weight = 1 / ({divisor}) = {own.weight:.6f}")
    return Stage(f"Follow C{c + 1} token by token", "grpo.grpo_loss", lead, [header, *rows], working, block)


def _loss(step: Step, s: grpo.Settings) -> Stage:
    rows, parts = [["caption", "weight", "clipped tokens", "loss"]], [f"{own.loss.sum():+.6f}" for own in step.tokens]
    for c, own in enumerate(step.tokens):
        rows.append([f"C{c + 1}", f"{own.weight:.6f}", f"{own.clipped.sum()} of {len(own.texts)}", parts[c]])
    more = {f"C{c + 1} token by token": _token_rows(step, c, s) for c in range(len(parts))}
    lead = "A caption's loss is the sum of its tokens'. The captions' losses may cancel, but their gradients don't."
    working = [f"loss = {' '.join(parts)} = {step.loss:+.6f}"]
    return Stage("Add up the loss", "grpo.update", lead, rows, working, more=more)


def _moves(step: Step, s: grpo.Settings) -> Stage:
    rows, moves = [["caption", *s.term_weights, "R", "A", "log π before", "log π after", "change"]], []
    for c, (own, score) in enumerate(zip(step.tokens, step.group.scores, strict=True), 1):
        before, after = own.logp.sum(), own.logp_after.sum()
        scores = [*_shown([*(score.terms[name] for name in s.term_weights), score.reward]), f"{own.advantage:+.4f}"]
        rows.append([f"C{c}", *scores, f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"])
        moves.append(list(zip(own.texts, (own.logp_after - own.logp).tolist(), own.clipped.tolist(), strict=True)))
    lead = (
        "The update pushes up each caption whose advantage A is positive, and the others down. It pushes on the whole "
        "caption, and is never told which words earned the reward. A token or a caption may still move the other way, "
        "as all share one network, and AdamW's momentum carries the first image's update."
    )
    return Stage("See what the update did", "grpo.update, grpo.plain_logprobs", lead, rows, moves=moves)


def _next_chances(step: Step, s: grpo.Settings) -> Stage:
    c, rows, working = step.contributions_after, [["query", "c before", "c after", "next chance"]], []
    chances = inclusion_probabilities(c, s.queries_per_image)
    for q, figures in enumerate(zip(step.contributions, c, chances, strict=True), 1):
        rows.append([f"Q{q}", *_shown(figures)])
    for q, outcomes in zip(step.group.query_ids, query_outcomes(step.group.scores).T, strict=True):
        variance = f"Var({', '.join(f'{each:.{4 * s.soft_completeness}f}' for each in outcomes)})"
        working.append(f"c(Q{q + 1}) = {step.contributions[q]:g} + {s.variance_weight:g} × {variance} = {c[q]:.4f}")
    if (free := chances < 1).any():
        share = f"{s.queries_per_image - (~free).sum()} / ({' + '.join(_shown(c[free]))})"
        working.append(f"scale = {share} = {(chances / c)[free][0]:.4f}")
    lead = (
        "A drawn query's contribution c grows by λ × the population variance of its scores, so by 0 if all captions "
        "scored the same. Its chance in the next epoch is min(1, scale × c), where the scale keeps their sum at k."
    )
    return Stage("Reweigh the queries", "sampler.QuerySampler.update", lead, rows, working)

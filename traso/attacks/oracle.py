"""All that stands between a model and an attack that only asks: the access, the count, the limit and the rounding."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.task import Task
from traso.errors import InputError
from traso.functions import settings_of
from traso.models.outputs import predict
from traso.runtime import Runtime
from traso.runtime.model import Model
from traso.threats import round_to_bytes
from traso.threats.attacker import Attacker

# Calls that an attack may make in order to finish its round, once no image has a query left.
_IDLE_CALLS = 100


class _NothingLeftError(Exception):
    """Ends an attack that goes on asking when every image is broken or out of queries."""


class Oracle:
    """Answers queries about a task's images, and keeps each image's first example within the budget.

    A query about an image that is broken, or out of queries, is not sent. It is answered with the image's label.
    """

    def __init__(self, task: Task, attacker: Attacker) -> None:
        self._task, self.attacker, self._idle = task, attacker, 0
        self.used = torch.zeros_like(task.labels)
        self.left = torch.full_like(task.labels, attacker.queries or 0)
        self._broken, self._examples = torch.zeros_like(task.labels, dtype=torch.bool), task.images.clone()

    def run(self, attack: Callable[..., Tensor], settings: Mapping[str, Any]) -> Tensor:
        """Run an attack on a task whose only way to the model is this oracle."""
        task = self._task
        rows = torch.arange(len(task), device=task.images.device)
        # The attack may spoil its images, and is not shown the clean logits.
        shown = replace(task, images=task.images.clone(), judged=None, runtime=self.runtime_for(rows))
        settings = {key: value for key, value in settings.items() if key != "queries"}
        if "queries" in settings_of(attack):
            settings["queries"] = self.attacker.queries
        with suppress(_NothingLeftError):
            return attack(QueryTask(**vars(shown), oracle=self, rows=rows), **settings)
        return task.images

    def with_examples(self, found: Tensor) -> Tensor:
        """What the attack returned, but for the images that one of its queries broke."""
        return torch.where(self._broken.view(-1, 1, 1, 1), self._examples, found)

    def runtime_for(self, rows: Tensor) -> Runtime:
        runtime = copy(self._task.runtime)
        # A call must arrive whole, to tell whose queries it holds. The real runtime cuts it into batches.
        runtime.model, runtime.batch_size = _Asked(self, rows, runtime.model), sys.maxsize
        return runtime

    def ask(self, owners: Tensor, queries: Tensor) -> Tensor:
        """The logits of each query, or its label. It is counted against the image whose row is in `owners`."""
        if queries.requires_grad and torch.is_grad_enabled():
            self.refuse_gradients()
        # Most calls are far from any limit, and need no sorting.
        if not len(owners) or self.left[owners].min() >= len(owners):
            return self._send(owners, queries)
        self._idle += not self.left.any()
        if self._idle > _IDLE_CALLS:
            raise _NothingLeftError
        sent, labels = _turns(owners) < self.left[owners], self._task.labels[owners]
        answers = self._send(owners, queries) if sent.all() else self._send(owners[sent], queries[sent])
        unasked = labels if answers.ndim == 1 else F.one_hot(labels, answers.shape[1]).to(answers)
        return unasked.index_put_((sent,), answers)

    def _send(self, owners: Tensor, queries: Tensor) -> Tensor:
        task, labels = self._task, self._task.labels[owners]
        valid = self._valid(owners, queries.detach().to(task.images))
        logits = task.runtime.logits(valid)
        count = torch.zeros_like(self.used).index_add_(0, owners, torch.ones_like(owners))
        self.used, self.left = self.used + count, self.left - count
        predictions = predict(logits)
        self._keep_examples(owners, valid, logits, (predictions != labels).nonzero()[:, 0])
        if self.attacker.access == "scores":
            return logits
        # An answer of NaN is a wrong one.
        return predictions.where(predictions >= 0, (labels + 1) % logits.shape[1])

    def refuse_gradients(self) -> NoReturn:
        raise InputError(f"The attack takes gradients, and `access` is {self.attacker.access}. Use one that only asks.")

    def _valid(self, owners: Tensor, queries: Tensor) -> Tensor:
        """Make images of the queries: in [0, 1], and 8-bit if asked. Rounding takes none out of the budget."""
        budget, queries = self._task.budget, queries.nan_to_num().clamp_(0, 1)
        if not budget.quantize:
            return queries
        clean, rounded = self._task.images[owners], round_to_bytes(queries)
        if (pushed_out := budget.contains(queries, clean) & ~budget.contains(rounded, clean)).any():
            rounded[pushed_out] = budget.round(queries[pushed_out], clean[pushed_out])
        return rounded

    def _keep_examples(self, owners: Tensor, queries: Tensor, logits: Tensor, wrong: Tensor) -> None:
        task = self._task
        if len(wrong) and len(wrong := wrong[task.budget.contains(queries[wrong], task.images[owners[wrong]])]):
            wrong = wrong[task[owners[wrong]].is_adversarial(logits[wrong])]
            first = wrong[_turns(owners[wrong]) == 0]
            self._examples[owners[first]], self._broken[owners[first]] = queries[first], True
            self.left[owners[first]] = 0


@dataclass(frozen=True)
class QueryTask(Task):
    """A task whose model is an oracle. A call holds equally many queries for each image, image after image."""

    oracle: Oracle = field(kw_only=True)
    rows: Tensor = field(kw_only=True)  # its places among the oracle's images

    def __getitem__(self, rows: Tensor | slice) -> QueryTask:
        own, targets = self.rows[rows], None if self.targets is None else self.targets[rows]
        images, labels, runtime = self.images[rows], self.labels[rows], self.oracle.runtime_for(own)
        return replace(self, runtime=runtime, images=images, labels=labels, targets=targets, rows=own)

    @property
    def queries_left(self) -> Tensor:
        """For each image. One that is broken has none."""
        return self.oracle.left[self.rows]

    def open_rows(self) -> Tensor:
        return self.queries_left.nonzero()[:, 0]

    def fools(self, rows: Tensor, queries: Tensor) -> Tensor:
        """Ask whether each query gets another label than the image of its row."""
        answers = self.oracle.ask(self.rows[rows], queries)
        return (answers if answers.ndim == 1 else predict(answers)) != self.labels[rows]


class _Asked(Model):
    """The oracle as a model of some of its images."""

    def __init__(self, oracle: Oracle, rows: Tensor, real: Model) -> None:
        self._oracle, self._rows, self.access = oracle, rows, oracle.attacker.access
        self.classes, self.cost, self.device, self.batch_size = real.classes, real.cost, real.device, real.batch_size

    def answer(self, images: Tensor, *, exact: bool) -> Tensor:
        each, odd = divmod(len(images), max(1, len(self._rows)))
        if odd:
            raise InputError(
                f"Queries are counted for each image, and {len(images)} came for {len(self._rows)} images. "
                "Ask about some of them with task[rows].model(images)."
            )
        return self._oracle.ask(self._rows.repeat_interleave(each), images)

    def gradient(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._oracle.refuse_gradients()

    def module(self, *, exact: bool) -> torch.nn.Module:
        module = torch.nn.Module()
        # Not detached, so that an attack that wants gradients is told why it gets none.
        module.forward = lambda images: self.logits(images, exact=exact)
        return module


def _turns(owners: Tensor) -> Tensor:
    """For each query, how many before it have the same owner."""
    ordered, order = owners.sort(stable=True)
    turns = torch.arange(len(owners), device=owners.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(turns).index_put_((order,), turns)

"""Break what the results rest on, one line at a time in a copy of the project, and see that a test fails.

python -m benchmarks.mutants [--only PATTERN]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row

ROOT = Path(__file__).parents[1]
_TRAINING, _ATTACKS = "tests/traso/test_training_parts.py", "tests/traso/test_attack_answers.py"
_DETECTION = "tests/detect/test_thresholds.py tests/detect/test_transforms.py"
_ENSEMBLE, _MASKING = "tests/traso/test_ensemble.py", "tests/traso/test_masking.py"
_SURROGATES = "tests/traso/test_surrogates.py tests/traso/test_poor_gradients.py"
# For each file: the tests to run, and what to put in place of what.
MUTANTS = {
    "traso/training/losses.py": (
        _TRAINING,
        ("batch.cross_entropy(batch.model(batch.examples))", "batch.cross_entropy(batch.model(batch.images))"),
        ("label_smoothing=self.label_smoothing", "label_smoothing=0.0"),
        ("beta: float = 6.0", "beta: float = 5.0"),
        ("beta * kl_divergence(clean.log_softmax(1)", "beta * kl_divergence(clean.detach().log_softmax(1)"),
        ("lam * doubt *", "lam *"),
        ("- (1.0001 - rival).log()", "+ (1.0001 - rival).log()"),
        ("(1 - 2 * batch.survival)", "(2 * batch.survival - 1)"),
        ("weights / weights.mean()", "weights"),
        ("batch.labels) - bias)", "batch.labels) + bias)"),
        ("batch.done >= burn_in, weights, 1", "batch.done < burn_in, weights, 1"),
    ),
    "traso/training/batchnorm.py": (
        _TRAINING,
        ("layer.bias += slope", "layer.bias -= slope"),
        ("squares / count - (total / count) ** 2", "squares / count"),
        ("<= _TOLERANCE * before.norm()", ">= 0"),
    ),
    "traso/training/examples.py": (
        _TRAINING,
        ("(log_p - logits.log_softmax(1))", "(logits.log_softmax(1) - log_p)"),
        ("patience[state.rows] >= 0", "patience[state.rows] >= -99"),
        ("noise_size=2 * strategy.eps", "noise_size=strategy.eps"),
    ),
    "traso/attacks/losses.py": (
        _ATTACKS,
        ("without(logits, labels).logsumexp(1)", "without(logits, labels).mean(1).nan_to_num(neginf=0)"),
        ("return -log_odds(logits, targets)", "return log_odds(logits, targets)"),
        ("return rival - pick(logits, labels)", "return rival"),
        ("top[:, 2:].mean(1)", "top[:, 1:].mean(1)"),
    ),
    "traso/threats/balls.py": (
        f"{_ATTACKS} tests/traso/test_attack_contract.py",
        ("change.clamp(-eps, eps)", "change.clamp(-eps, 1.01 * eps)"),
        ("change.clamp(-eps, eps)", "change.clamp(-0.9 * eps, 0.9 * eps)"),
        ("eps * (1 - 3e-6) / size", "eps * 1.001 / size"),
        (".add_(clean).clamp_(0, 1)", ".add_(clean)"),
        (".round().clamp(low, high)", ".round()"),
    ),
    "traso/runtime/softening.py": (
        _SURROGATES,
        ("(z.detach() / (temperature * typical_size(z))).sigmoid_()", "(z.detach() > 0).to(z.dtype)"),
        ("call(centre + width) - call(centre - width)", "call(centre + width) - call(centre)"),
        ("context.mark_dirty(z)", "pass"),
        ('"max_pool2d": _max_pool,', ""),
        ('"adaptive_max_pool2d": _adaptive_max_pool,', ""),
        ('("amax", "max")', '("amax",)'),
        ("heat = 1 + temperature *", "heat = 1 + 0 *"),
    ),
    "traso/torch_internals/backward_graph.py": (
        _SURROGATES,
        ("node.register_hook(finite)", "pass"),
        ("node.register_hook(partial(soft, found[1]))", "pass"),
    ),
    "traso/runtime/surrogate.py": (_SURROGATES, ("images.clamp(_INSIDE, 1 - _INSIDE)", "images")),
    "traso/runtime/bpda.py": (
        f"{_SURROGATES} {_MASKING}",
        ('name == "set_grad_enabled"', 'name == "nothing"'),
        ("if torch.is_inference_mode_enabled():", "if False:"),
        ("with_slope(z, 1.0, exact)", "exact()"),
        ("_COMPARISONS[name] * (z - rest[0])", "z - rest[0]"),
        ("self._exported[z.shape] = z.clone()", "pass"),
        ("(self._skips or (", "(False or ("),
    ),
    "traso/runtime/masking.py": (
        f"{_SURROGATES} {_MASKING}",
        ("seen.has_cuts or seen.has_custom_backward", "seen.has_custom_backward"),
        ("seen.has_cuts or seen.has_custom_backward", "seen.has_cuts"),
        ("seen.is_squashed and _may", "False and _may"),
        ("usable = predicts or probes.beats_chance(gains)", "usable = True"),
        ("if not self.is_constant:", "if True:"),
    ),
    "traso/attacks/random_search.py": (
        _ENSEMBLE,
        ("better = value >= values[rows]", "better = value > -torch.inf"),
        ("task.step(task.images, change, eps)", "task.step(task.images, change, 0.8 * eps)"),
    ),
    "traso/attacks/efforts.py": (
        _ENSEMBLE,
        ("(4.0, 2.8, 2.0, 1.5, 1.2)", "(1.0, 1.0, 1.0, 1.0, 1.0)"),
        ("value, choice = values.max(1)", "value, choice = values.min(1)"),
    ),
    "traso/attacks/entrants.py": (
        _ENSEMBLE,
        ("self.gaps[rows].argsort(stable=True)", "self.gaps[rows].argsort(descending=True)"),
        ("_WIDENING = 1.5", "_WIDENING = 0.0"),
        ("self.gaps[leaders] >= 1", "self.gaps[leaders] > 9"),
    ),
    "traso/attacks/closing.py": (
        _ENSEMBLE,
        ("== before and not finds_out", "== before"),
        ("if int(entrants.broken.sum()) == before and not finds_out:", "if not finds_out:"),
        ("    return broken", "    return 0"),
    ),
    "traso/attacks/trial.py": (_ENSEMBLE, ("reverse=True", "reverse=False")),
    "traso/attacks/ensemble.py": (
        f"{_ENSEMBLE} {_SURROGATES} {_MASKING}",
        ("still_breaking=broken_at_last", "still_breaking=0"),
        ("unmoved=len(entrants.stuck)", "unmoved=0"),
        ("masked=masked", "masked=0"),
    ),
    "traso/attacks/methods.py": (_MASKING, ('["ensemble" if', '["pgd-10" if')),
    "detect/detectors/distance.py": (
        _DETECTION,
        ("for values in (logits, other)", "for values in (other, logits)"),
        ("values.cpu().double()", "values.cpu().float()"),
        ("log_q.exp() - p - p * d", "log_q.exp() - p"),
    ),
    "detect/calibration/thresholds.py": (
        _DETECTION,
        ("scores <= self.upper", "scores < self.upper"),
        ("(~(scores <= self.upper))", "(scores > self.upper)"),
        ("(scores < self.lower)", "(scores < -math.inf)"),
        ("self.reference[-self.upper_count]", "self.reference[-self.upper_count - 1]"),
        ("self.reference[self.lower_count - 1]", "self.reference[self.lower_count]"),
        ("lower, tail_count - lower", "lower, tail_count"),
    ),
    "detect/calibration/guarantee.py": (
        _DETECTION,
        ("CONFIDENCE = 0.95", "CONFIDENCE = 0.5"),
        ("n + 1 - tail_count", "n + 9 - tail_count"),
    ),
    "traso/data/splits.py": (
        "tests/traso/test_data.py",
        ('"calibration": (0.2, 0.5)', '"calibration": (0.1, 0.5)'),
        ('"report": (0.5, 1.0)', '"report": (0.45, 1.0)'),
        ("images[~chosen], images[chosen]", "images, images[chosen]"),
        ("order = keys % _HALF_KEY", "order = torch.arange(len(keys))"),
    ),
    "detect/evaluation/performance.py": (
        "tests/cli/test_detectors.py",
        ('in_part(keys, "report") &', '~in_part(keys, "fit") &'),
    ),
    "detect/calibration/parts.py": (
        "tests/detect/test_near_copies.py",
        ('("fit", "calibration")', '("fit", "report")'),
        ("in_part(keys, part) & taken", "in_part(images.keys, part) & taken"),
        ("& ~shared &", "&"),
    ),
}


def _first_failure(copy: Path, tests: str) -> str | None:
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", *tests.split()]
    done = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True)
    found = re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
    return found[1] if found else None


def main(only: str = "") -> None:
    """Run it on a tree whose tests pass."""
    print_header("File", "Change", "Caught by")
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(
            shutil.copytree(ROOT, f"{folder}/copy", symlinks=True, ignore=shutil.ignore_patterns(".*", "*.pyc"))
        )
        for name, (tests, *changes) in MUTANTS.items():
            original = (ROOT / name).read_text(encoding="utf-8")
            for old, new in (change for change in changes if re.search(only, f"{name} {change[0]}")):
                assert old in original, old
                (copy / name).write_text(original.replace(old, new), encoding="utf-8")
                caught = _first_failure(copy, tests)
                print_row([name, f"`{old}` to `{new}`", caught or "**nothing**"])
                survivors += not caught
            (copy / name).write_text(original, encoding="utf-8")
    raise typer.Exit(bool(survivors))


if __name__ == "__main__":
    typer.run(main)

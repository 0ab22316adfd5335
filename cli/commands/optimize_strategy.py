"""`traso optimize-strategy`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table
from traso.errors import InputError, check_choice

if TYPE_CHECKING:
    from traso.cli.step import Step


@step_command("optimize-strategy", writes="strategy", takes=("model", "data"), shared=True)
def optimize_strategy(
    step: "Step",
    population: Annotated[int, Option(help="Strategies in a generation.")] = 30,
    generations: Annotated[int, Option(help="Generations after the first, at most.")] = 20,
    probe_size: Annotated[int, Option(help="Training images that each strategy is scored on.")] = 200,
    lr: Annotated[float, options.number_option("The rate of the trial step.")] = 0.1,
    preset: Annotated[str | None, Option(help="paper: run every generation, and take the fittest.")] = None,
    engine: options.Engine = "pymoo",
    fitness_weights: options.FitnessWeights = None,
    eps_floor: options.EpsFloor = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
) -> Outcome | None:
    """Search for the PGD attack that would train this model best.

    Example: traso optimize-strategy --model model.h5 --data cifar10 --generations 5
    """
    from traso.search import optimize
    from traso.search.fitness import Fitness
    from traso.search.rules import PAPER, SINGLE, SearchSize
    from traso.store.strategy import write_strategy
    from traso.training.validation import training_images

    known = PAPER if preset and check_choice(preset, ["paper"], "preset") else SINGLE
    rules = known.told(options.numbers(fitness_weights), eps_floor, engine)
    if lr <= 0:
        raise InputError(f"--lr must be above 0, got {lr:g}.")
    size = SearchSize(population, generations, probe_size)
    (budget,) = step.inputs.budgets([] if eps is None else [eps], norm)
    images = training_images(step.inputs.model, step.inputs.dataset)[0].sample(step.limit, step.seed)
    probe = images.sample(probe_size, step.seed)
    runtime = step.runtime(probe)
    fitness = Fitness(runtime, runtime.trainable(), probe, budget, lr, rules, step.seed)
    search = optimize.optimize_strategy(fitness, size, seed=step.seed, progress=step.progress)
    if not step.team.leads:
        return None
    with step.output("strategy") as writer:
        write_strategy(writer, [search], budget)
        writer.settings |= {**vars(size), "engine": engine, "rules": vars(rules)}
    for generation, scores in enumerate(search.fitness):
        step.tracker.log_metrics({"search/best": scores[0], "search/mean": scores.mean()}, generation)
    rows: list[list[object]] = [
        ["strategy", search.best],
        ["fitness", f"{search.best_fitness:.5f}"],
        ["noise", f"{search.noise:.5f}" if rules.noise else None],
        ["scored", search.evaluations],
    ]
    return Outcome(writer.results, [Table(f"Best strategy at {budget}", ["", ""], rows)])

"""`traso optimize-strategy`."""

from typing import Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.cli.output.terminal import Table


@step_command("optimize-strategy", writes="strategy", takes=("model", "data"), shared=True)
def command(
    step: Step,
    population: Annotated[int, option("Strategies in a generation.", options.SEARCH)] = 30,
    generations: Annotated[int, option("Generations after the first, at most.", options.SEARCH)] = 20,
    probe_size: Annotated[int, option("Training images that each strategy is scored on.", options.SEARCH)] = 200,
    lr: Annotated[float, number_option("The rate of the trial step.", options.SEARCH)] = 0.1,
    preset: Annotated[str | None, option("paper: run every generation, and take the fittest.", options.SEARCH)] = None,
    engine: options.Engine = "pymoo",
    fitness_weights: options.FitnessWeights = None,
    eps_floor: options.EpsFloor = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
) -> Outcome | None:
    """Search for the PGD attack that would train this model best.

    Example: traso optimize-strategy --model model.h5 --data cifar10 --generations 5
    """
    from traso.search.rules import SearchSize, single_search_rules
    from traso.steps.optimize_strategy import optimize_strategy
    from traso.steps.request import Budgets
    from traso.store.kinds.strategy import write_strategy

    rules = single_search_rules(preset).told(options.numbers(fitness_weights), eps_floor, engine)
    size = SearchSize(population, generations, probe_size)
    budget = Budgets([] if eps is None else [eps], norm).one(step.inputs.model)
    search = optimize_strategy(step.inputs.model, step.inputs.dataset, budget, size, rules, lr, step)
    if not step.team.is_main_process:
        return None
    with step.output("strategy") as writer:
        write_strategy(writer, [search], budget)
        writer.settings |= {**vars(size), "engine": engine, "rules": vars(rules)}
    rows: list[list[object]] = [
        ["strategy", search.best],
        ["fitness", f"{search.best_fitness:.5f}"],
        ["noise", f"{search.noise:.5f}" if rules.to_noise else None],
        ["scored", search.evaluations],
    ]
    return Outcome(writer.results, [Table(f"Best strategy at {budget}", ["", ""], rows)])

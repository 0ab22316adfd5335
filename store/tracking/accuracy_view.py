"""A saved view of MLflow's interface that compares models' accuracies."""

import json

_KEY = "traso-accuracy"
# The form in which MLflow keeps a view that a user saved.
TAG = f"mlflow.sharedViewState.{_KEY}"
_PARAMETERS = ("training_method", "architecture", "training_seed")
_CHARTED = ("clean_accuracy", "robust_accuracy")
_METRICS = (*_CHARTED, "eps", "n", "reliable", "query_limit")
_NAME, _DATE = "attributes.`Run Name`", "runDateAndNestInfo"
_SECTION = "accuracy"


def saved_view() -> str:
    """Describe the view: finished evaluations, the most robust first, with a bar chart of each accuracy."""
    columns = [*(f"metrics.`{key}`" for key in _METRICS), *(f"params.`{key}`" for key in _PARAMETERS)]
    chart = {"type": "BAR", "metricSectionId": _SECTION, "deleted": False, "isGenerated": False}
    state = {
        "searchFilter": "tags.`traso.command` = 'evaluate' AND attributes.status = 'FINISHED'",
        "orderByKey": "metrics.`robust_accuracy`",
        "orderByAsc": False,
        "selectedColumns": columns,
        "columnOrder": [_NAME, _DATE, *columns],
        "columnWidths": {_NAME: 380} | {column: 135 if "_" in column else 95 for column in columns},
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [{"uuid": _SECTION, "name": "Accuracy", "display": True, "isReordered": True}],
        "compareRunCharts": [chart | {"uuid": key, "metricKey": key} for key in _CHARTED],
        "isAccordionReordered": True,
    }
    return json.dumps({"name": "Accuracy", "createdAt": 0, "state": json.dumps(state)})


def page_of(experiment_id: str, *, with_view: bool) -> str:
    """Give the address of an experiment's runs, from the `#` on. Without the workflow it is for language models."""
    page = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    return f"{page}&viewStateShareKey={_KEY}" if with_view else page

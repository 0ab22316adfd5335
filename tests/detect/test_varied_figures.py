"""A detector's figures under harmless changes."""

import traso
from traso.data.splits import in_part
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.rates import Rate


def test_they_are_the_guards_verdicts_on_changed_report_images(digits_model, digits_test):
    guard = traso.calibrate(digits_model, digits_test.read(), method="margin")
    images, labels, report = (
        digits_test[:120].read(),
        digits_test.labels[:120],
        in_part(digits_test.keys[:120], "report"),
    )
    made = traso.attack(digits_model, images, labels, "fgsm", eps=0.15)
    found = traso.evaluate_guard(guard, images, labels, "none", adversarial=made, seed=3)
    assert found.detector.varied_fpr == {k: Rate.of(guard(vary(images[report], k, 3)).flagged) for k in VARIATIONS}
    rows = report & made["success"]
    resized = guard(vary(made["images"][rows], "resize", 3))
    still, varied = resized.prediction != labels[rows], found.detector.attacks["fgsm"].varied
    assert 0 < still.sum() < len(still)
    assert (varied["resize"].success, varied["resize"].tpr) == (Rate.of(still), Rate.of(resized.flagged[still]))
    assert list(varied) == ["jpeg", "webp", "resize"]
    assert found.metrics()["varied_tpr/resize/fgsm"] == varied["resize"].tpr.value

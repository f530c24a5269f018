"""Several texts in one call, pairs, and several targets, with functions as the models."""

import time

import numpy as np
import pandas as pd
import pytest
import shap
from truth import brute_force

import shapband
from shapband import explain_text

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
TEXTS = ["Good, not bad.", "bad film", "a very long and rather GOOD story that is not at all bad to read", "good"]


class Mood:
    def __init__(self):
        self.batches = []

    def __call__(self, texts):
        self.batches.append(len(texts))
        texts = [text.lower() for text in texts]
        return [text.count("good") + ("bad" in text) * (1.0 if "not" in text else -2.0) for text in texts]


def test_each_text_gets_what_it_would_alone_from_shared_calls():
    results = explain_text(together := Mood(), TEXTS * 9, budget=100)
    alone = Mood()
    for at, text in enumerate(TEXTS):
        one = explain_text(alone, text, budget=100)
        for result in results[at::4]:
            np.testing.assert_array_equal(result.confidence_interval(), one.confidence_interval())
            assert (result.text, result.n_evals, result.stop_reason) == (text, one.n_evals, one.stop_reason)
    assert sum(together.batches) == sum(result.n_evals for result in results)
    assert len(together.batches) < 9 * len(alone.batches) / 4


def test_workers_share_a_data_set():
    results = explain_text(lambda texts: [text.count("o") for text in texts], ["so good", "no", "to be too"], workers=2)
    assert np.concatenate([result.values for result in results]) == pytest.approx([1, 2, 1, 1, 0, 2])


def test_importance_folds_case_and_punctuation():
    frame = explain_text(Mood(), TEXTS, method="exact").importance().set_index("feature")
    assert frame.loc["good", ["importance", "count", "standard_error"]].tolist() == pytest.approx([1, 3, 0])
    # "bad" is worth -2 alone, and -0.5 beside "not".
    assert frame.loc["bad", ["importance", "mean_value", "count"]].tolist() == pytest.approx([1, -1, 3])
    assert frame.index[0] == "not"
    assert set(explain_text(Mood(), TEXTS[:2]).importance(min_count=2).feature) == {"bad"}


def test_a_series_keeps_its_labels_through_frames_and_files(tmp_path):
    results = explain_text(Mood(), pd.Series(TEXTS[:2], ["a", "b"]))
    assert results.to_frame().row.tolist() == ["a", "a", "a", "b", "b"]
    results.save(tmp_path / "saved")
    loaded = shapband.load(tmp_path / "saved")
    assert loaded.to_frame().equals(results.to_frame()) and loaded[1].spans == [(0, 3), (4, 8)]
    assert str(loaded) == str(results) and "for 2 texts" in str(loaded)


def test_an_archive_serves_a_text_whichever_data_set_it_is_in(tmp_path):
    explain_text(Mood(), TEXTS[:2], archive=tmp_path / "archive", noisy=False)
    explain_text(model := Mood(), [TEXTS[0], "good film"], archive=tmp_path / "archive", noisy=False)
    assert sum(model.batches) == 3 + 4


def test_a_data_set_has_one_deadline_and_one_warning():
    def slow(texts):
        time.sleep(0.002 * len(texts))
        return np.outer(list(map(len, texts)), [1, 2, 3])

    with pytest.warns(shapband.GoalMissed, match="deadline passed for .* of 900") as warned:
        results = explain_text(slow, ["a bb"] * 900, deadline=1.5, noisy=False)
    assert len(warned) == 1 and results[0].stop_reason == "exact"
    assert np.isnan(results[-1].values).all() and results[-1].values.shape == (2, 3)
    assert results.importance().importance.tolist() == pytest.approx([7.5, 5, 4.5, 3, 2.5, 1.5])


def test_ctrl_c_returns_what_is_known():
    def interrupted(texts):
        if "stop" in texts:
            raise KeyboardInterrupt
        return list(map(len, texts))

    with pytest.warns(shapband.GoalMissed, match="interrupted"):
        results = explain_text(interrupted, ["go"] * 32 + ["stop"] + ["go"] * 40)
    assert [result.stop_reason for result in results] == ["exact"] * 32 + ["interrupted"] * 41


def test_a_tuple_is_a_pair(tmp_path):
    def overlap(pairs):
        assert all(isinstance(pair, tuple) for pair in pairs)
        return [len(set(query.split()) & set(passage.split())) ** 2 for query, passage in pairs]

    words = np.array(["red", "fox", "fox", "is", "red"])
    truth = brute_force(
        lambda masks: overlap([(" ".join(words[:2][m[:2]]), " ".join(words[2:][m[2:]])) for m in masks]), 5
    )
    for _ in range(2):
        result = explain_text(overlap, pair := ("red fox", "fox is red"), archive=tmp_path / "archive")
        np.testing.assert_allclose(result.values, truth, atol=1e-12)
    assert explain_text(overlap, [pair], roles="second")[0].values == pytest.approx([2, 0, 2])


def test_several_targets_and_a_contrast_share_the_answers():
    def shared(reference, answer):
        return len(set(reference.split()) & set(answer.split()))

    settings = {"model": list, "text": "one two three", "score": shared, "noisy": False, "unanswered": 0}
    both = explain_text(target=["one two", "two three"], **settings)
    assert (both.output_names, both.n_evals) == (["one two", "two three"], 8)
    np.testing.assert_allclose(both.values, [[1, 0], [1, 1], [0, 1]], atol=1e-12)
    assert explain_text(target="one two", contrast="two three", **settings).values == pytest.approx([1, 0, -1])
    assert explain_text(contrast="three", **settings).values == pytest.approx([1, 1, 0])


def test_shap_draws_a_text():
    result = explain_text(Mood(), "Bad, so not good", unit=["good", "Bad"])
    converted = result.to_shap()
    assert (converted.data.tolist(), converted.values.tolist()) == (["Bad, so not ", "good"], [1, 1])
    assert "so not" in shap.plots.text(converted, display=False)
    several = explain_text(lambda texts: np.outer(list(map(len, texts)), [1, 2, 3]), "so good")
    assert "good" in shap.plots.text(several.to_shap(), display=False)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (["good", " "], {}, "In text 1 of the data set: text has no players"),
        (["good", None], {}, "In text 1 of the data set: text must be"),
        ([], {}, "empty"),
        (("a", "b", "c"), {}, "a tuple of two"),
        (pd.DataFrame({"text": ["good"]}), {}, "column of texts"),
        (["good", TEXTS[2]], {"budget": 5}, "least budget"),
        ("good", {"answer_unit": "word", "score": "tfidf"}, "needs score='logprob'"),
        ("good", {"answer_unit": "letter"}, "answer_unit='letter'"),
        ("good", {"answer_unit": "word", "target": ["a", "b"]}, "one answer"),
        ("good", {"target": []}, r"target=\[\]"),
        ("good", {"contrast": " "}, "contrast=' '"),
    ],
)
def test_bad_input_is_refused_before_any_call(text, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explain_text(model := Mood(), text, **settings)
    assert not model.batches


def test_a_report_of_texts_that_were_never_reached(tmp_path):
    with pytest.warns(shapband.GoalMissed):
        results = shapband.explain_text(lambda texts: list(map(len, texts)), ["a b c", "d e"], deadline=1e-9)
    results.to_html(tmp_path / "texts.html")
    assert (tmp_path / "texts.html").read_text("utf-8").count("This text was not reached.") == 2
